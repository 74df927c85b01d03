"""Loads, shards, updates and saves the learner's models: the policy, the reference and the critic."""

import math
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from agl_ray.config import Config
from agl_ray.model.cpu.layers import fuse_layers
from agl_ray.model.cpu.library import has_kernels
from agl_ray.model.files import model_folder
from agl_ray.model.loading import load_model, pick_device, pick_dtype, save_model
from agl_ray.training.learner.lone_rank import WholeWeights
from agl_ray.training.learner.lora import Lora
from agl_ray.training.learner.policy import Policy, check_head, skip_empty_blocks, why_no_trees
from agl_ray.training.learner.rounding import add_dither, add_remainder, own_shard, remainder_of
from agl_ray.training.learner.sharding import ShardedWeights, gather_weights
from agl_ray.training.rl.packs import Pack

Role = Literal["policy", "critic", "reference"]


class Network:
    """A model with its optimiser: the policy, a separate critic, or the frozen reference."""

    def __init__(self, config: Config, role: Role, tree: bool, checkpoint: Path | None = None) -> None:
        device, adapted = pick_device(), role != "reference" and config.model.lora_rank > 0
        folder = checkpoint / "model" if checkpoint and not adapted else model_folder(config.model.name)
        # For a GPU, the file's own precision spares host memory; the master weights are widened later.
        self.module = module = Policy(load_model(folder, "auto" if device.type == "cuda" else torch.float32))
        module.requires_grad_(role != "reference")
        if role == "critic":  # it has no use for the output layer, unless that is also its embedding
            module.model.get_output_embeddings().requires_grad_(False)
            module.model.get_input_embeddings().requires_grad_(True)
        self.why_no_trees = None
        if role == "policy":
            check_head(module)
            self.why_no_trees = why_no_trees(module) if tree else None
        self.lora = None
        if adapted:
            saved = checkpoint / "adapter" if checkpoint else None
            self.lora = Lora(module.model, config.model, config.run.seed, saved)
        self.is_fused = has_kernels(device) and fuse_layers(module)
        if tree and not self.why_no_trees:
            skip_empty_blocks(module, device)
        self.dtype = pick_dtype(config.model.precision, device)
        self._weights = (WholeWeights if dist.get_world_size() == 1 else ShardedWeights)(module, device, self.dtype)
        # Adapters start at random or at zero, and so lose nothing to rounding.
        self._is_rounded = self.dtype == torch.bfloat16 and role != "reference" and not adapted
        if self._is_rounded:
            self._start_master_weights(checkpoint)
            self._weights.follow_masters()
        self.optimizer = None
        if role != "reference":
            lr = config.critic.lr if role == "critic" else config.train.lr
            self.optimizer = Optimizer(self.trained(), lr, config, checkpoint / "optimizer" if checkpoint else None)

    @torch.no_grad()
    def _start_master_weights(self, checkpoint: Path | None) -> None:
        trained = self.trained()
        if checkpoint and (checkpoint / "remainders").is_dir():
            remainders = self._remainders()
            dcp.load(remainders, checkpoint_id=checkpoint / "remainders")
            for name, weights in trained.items():
                add_remainder(weights, remainders[name])
            return
        for name, weights in trained.items():
            add_dither(name, weights)

    def _remainders(self) -> dict[str, Tensor]:
        return {name: remainder_of(weights) for name, weights in self.trained().items()}

    @property
    def bytes_held(self) -> int:
        """The memory on all ranks together. A trained weight has a gradient, two moments and a copy to compute with."""
        return sum(each.numel() * (18 if each.requires_grad else 6) for each in self.module.parameters())

    def trained(self) -> dict[str, Tensor]:
        """The master weights, in fp32, which also hold the gradient."""
        return self._weights.masters()

    def some_weights(self) -> Tensor:
        """Copies the same few trained weights each time: the start of this rank's shard of several matrices."""
        matrices = [each.detach() for each in self.trained().values() if each.dim() == 2][1:]  # less the embedding
        return torch.cat([own_shard(each).flatten()[:1024] for each in matrices[:: len(matrices) // 16 + 1]])

    def update(self) -> float:
        assert self.optimizer
        norm = self.optimizer.update()
        self._weights.follow_masters()
        return norm

    def save(self, folder: Path) -> None:
        """Writes `model/` as it is sampled or `adapter/`, and what else training needs, for any number of ranks."""
        assert self.optimizer
        if self.lora is None:
            self.write_model(folder / "model")
        elif adapters := gather_weights(self.trained(), torch.float32):
            self.lora.write(adapters, folder / "adapter", self.dtype)
        if self._is_rounded:
            _write(self._remainders(), folder / "remainders")
        _write(self.optimizer.state(), folder / "optimizer")

    def write_model(self, folder: Path) -> None:
        """Writes the weights that the learner computes with. They are sampled, validated and exported as they are."""
        if state := gather_weights(self._weights.state(), self.dtype):
            save_model(self.module.model, self.lora.merged(state) if self.lora else state, self.dtype, folder)
        dist.barrier()

    def move(self, device: torch.device) -> None:
        self._weights.move(device)
        for state in self.optimizer.state().values() if self.optimizer else ():
            state.update({name: tensor.to(device) for name, tensor in state.items()})


class Optimizer:
    """AdamW with gradient clipping."""

    def __init__(self, parameters: dict[str, Tensor], lr: float, config: Config, saved: Path | None) -> None:
        self._parameters, self._max_norm = parameters, config.train.max_grad_norm
        betas, decay = (0.9, config.train.adam_beta2), config.train.weight_decay
        self._adam = torch.optim.AdamW(parameters.values(), lr, betas, weight_decay=decay, fused=True)
        for parameter in parameters.values():  # made now, so that every checkpoint has the same shape
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        if saved:
            dcp.load(self.state(), checkpoint_id=saved)

    def update(self) -> float:
        """Takes a step unless the gradient's norm, which it returns, is not finite. All ranks see the same norm."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if norm.isfinite():
            self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: self._adam.state[parameter] for name, parameter in self._parameters.items()}


class Critic:
    """PPO's value function: a linear head on the policy's last hidden state, or on that of a model of its own.

    The head is small, so every rank holds all of it. It starts at zero.
    """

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
        _write(self._head_state(), folder / "head")

    def _head_state(self) -> dict[str, object]:
        return {"weights": self.head.state_dict(), "optimizer": self._optimizer.state()}


def _write(state: dict[str, Any], folder: Path) -> None:
    """It does not wait for the disk: the driver flushes a checkpoint before it counts, while the run goes on."""
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
