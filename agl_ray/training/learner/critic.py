"""PPO's value function: a linear head on the policy's last hidden state, or on that of a model of its own."""

import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from agl_ray.config import Config
from agl_ray.model.loading import pick_device
from agl_ray.training.learner.network import Network, Optimizer
from agl_ray.training.rl.packs import Pack


class Critic:
    """Predicts each token's return. The head is small, so every rank holds all of it. It starts at zero."""

    def __init__(self, config: Config, width: int, tree: bool, checkpoint: Path | None) -> None:
        self._share = config.critic.policy_share
        self.network = Network(config, "critic", tree, checkpoint) if config.critic.kind == "separate" else None
        self.head = torch.nn.Linear(width, 1, device=pick_device())
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)
        self._optimizer = Optimizer(dict(self.head.named_parameters()), config.critic.lr, config, None)
        if checkpoint:
            dcp.load(self._head_state(), checkpoint_id=checkpoint / "head")

    def values(self, pack: Pack, policy_hidden: Tensor | None) -> Tensor:
        """Before each of the pack's targets."""
        if self.network:
            return self.head(self.network.module(pack, only_hidden=True).hidden.float())[:, 0]
        assert policy_hidden is not None
        hidden = policy_hidden.float()
        return self.head(torch.lerp(hidden.detach(), hidden, self._share))[:, 0]

    def update(self) -> float:
        """Returns the gradient's norm."""
        for parameter in self.head.parameters():
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()  # as FSDP does
        return math.hypot(self._optimizer.update(), self.network.update() if self.network else 0)

    def save(self, folder: Path) -> None:
        if self.network:
            self.network.save(folder)
        dcp.save(self._head_state(), checkpoint_id=folder / "head")

    def _head_state(self) -> dict[str, object]:
        return {"weights": self.head.state_dict(), "optimizer": self._optimizer.state()}
