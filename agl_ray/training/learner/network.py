"""Loads, shards, updates and saves the learner's models: the policy, the reference, the critic and the teacher."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from agl_ray.model.adapters import is_adapter, name_without_adapters
from agl_ray.model.cpu.layers import fuse_layers
from agl_ray.model.cpu.library import has_kernels
from agl_ray.model.files import model_folder
from agl_ray.model.loading import pick_device, pick_dtype
from agl_ray.model.storage import Bucket, Spans, StoredModel
from agl_ray.model.vision import Vision, tower_parameters
from agl_ray.training.learner.checkpoint import Saved, Snapshot, model_snapshot, nested, state_snapshot
from agl_ray.training.learner.lone_rank import WholeWeights
from agl_ray.training.learner.lora import Lora
from agl_ray.training.learner.policy import Policy
from agl_ray.training.learner.rounding import add_dither, add_remainder, own_shard, remainder_of
from agl_ray.training.learner.sharding import ShardedWeights, gathered
from agl_ray.training.rl.objective import Role
from agl_ray.training.rl.packs import Pack
from agl_ray.training.rl.schedule import learning_rate

if TYPE_CHECKING:  # the learner runs without pydantic
    from agl_ray.config import Config


FROZEN_ROLES = ("reference", "teacher")


def folder_of(config: Config, role: Role, weights: bool = True) -> Path:
    if role == "teacher":
        return model_folder(str(config.teacher.name), weights=weights, key="teacher.name")
    return model_folder(config.model.name, weights=weights)


def empty_policy(model: torch.nn.Module, role: Role, config: Config, folder: Path) -> Policy:
    """Wraps a model that has no weights yet, and freezes what prompts never reach or the role does not train."""
    policy = Policy(model, Vision.of(folder, config.images.processor)).requires_grad_(False)
    if role not in FROZEN_ROLES:
        for parameter in tower_parameters(model) if config.images.train_tower else ():
            parameter.requires_grad_(True)
        policy.model.get_decoder().requires_grad_(True)
        policy.model.get_output_embeddings().requires_grad_(role == "policy")
        policy.model.get_input_embeddings().requires_grad_(True)  # which may be the same weight
    return policy


class Network:
    """A model with its optimiser: the policy, a separate critic, or a frozen reference or teacher."""

    def __init__(self, config: Config, role: Role, saved: Saved | None = None) -> None:
        self._device, self._offloads = pick_device(), config.learner.offload_optimizer
        self.dtype = pick_dtype(config.model.precision, self._device)
        base, is_trained = folder_of(config, role), role not in FROZEN_ROLES
        is_adapted = is_trained and config.model.lora_rank > 0
        self._stored = self._source = StoredModel(base)
        if saved and not is_adapted:
            self._source = StoredModel(base, saved.model_files())
        self.module = empty_policy(self._stored.empty_model(), role, config, base)
        self.module.offloads_activations = config.learner.offload_activations
        self._read_buffers()
        self.lora = Lora(self.module.model, config.model, config.run.seed, saved) if is_adapted else None
        self.is_fused = has_kernels(self._device) and fuse_layers(self.module)
        placement = WholeWeights if dist.get_world_size() == 1 else ShardedWeights
        self._weights = placement(self.module, self._read, self._device, self.dtype, self._offloads)
        # Adapters start at random or at zero, and so lose nothing to rounding.
        self._is_rounded = self.dtype == torch.bfloat16 and is_trained and not is_adapted
        if self._is_rounded:
            self._start_master_weights(saved)
            self._weights.follow_masters()
        self.optimizer = None
        if is_trained:
            rate = config.critic.lr if role == "critic" else learning_rate(config.train, step=1)
            self.optimizer = Optimizer(self.trained(), rate, config)
            if saved:
                saved.load_state(self.optimizer.state(), "optimizer")

    def _read_buffers(self) -> None:
        """Those that are stored, such as a router's bias. Every rank holds all of them."""
        state = self.module.model.state_dict(keep_vars=True)
        spans = {name: range(each.numel()) for name, each in state.items() if not isinstance(each, torch.nn.Parameter)}
        for name, flat in self._source.read(spans):
            state[name].view(-1).copy_(flat)

    def _read(self, spans: Spans) -> Iterator[tuple[str, Tensor]]:
        names = {name_without_adapters(name): name for name in spans if not is_adapter(name)}
        for plain, flat in self._source.read({plain: spans[name] for plain, name in names.items()}):
            yield names[plain], flat
        if self.lora:
            yield from self.lora.read({name: span for name, span in spans.items() if is_adapter(name)})

    @torch.no_grad()
    def _start_master_weights(self, saved: Saved | None) -> None:
        if saved and saved.has_state("remainders"):
            saved.load_state(remainders := self._remainders(), "remainders")
            for name, weights in self.trained().items():
                add_remainder(weights, remainders[name])
            return
        for name, weights in self.trained().items():
            add_dither(name, weights)

    def _remainders(self) -> dict[str, Tensor]:
        return {name: remainder_of(weights).to("cpu") for name, weights in self.trained().items()}

    def trained(self) -> dict[str, Tensor]:
        """The master weights, in fp32, which also hold the gradient."""
        return self._weights.masters()

    def some_weights(self) -> Tensor:
        """Copies the same few trained weights each time: the start of this rank's shard of several matrices."""
        matrices = [each.detach() for each in self.trained().values() if each.dim() == 2][1:]  # less the embedding
        return torch.cat([own_shard(each).flatten()[:1024] for each in matrices[:: len(matrices) // 16 + 1]])

    def set_learning_rate(self, lr: float) -> None:
        assert self.optimizer
        self.optimizer.set_learning_rate(lr)

    def update(self) -> float:
        assert self.optimizer
        norm = self.optimizer.update()
        self._weights.follow_masters()
        return norm

    def buckets(self, as_stored: bool) -> Iterator[Bucket]:
        """The weights that the learner computes with. Every rank must take them all, and holds one bucket at a time."""
        state = self._weights.state()
        buckets = self._stored.stored_buckets if as_stored else self._stored.buckets
        return buckets(lambda name: gathered(state[name], self.dtype, self._device))

    def policy_snapshot(self, as_stored: bool = False) -> Snapshot:
        """A Hugging Face folder, or with LoRA an adapter's. `as_stored` names an adapter's layers as vLLM does."""
        if self.lora is None:
            return model_snapshot(self._stored, self.buckets(as_stored=True), self.dtype)
        adapters = {name: gathered(each, torch.float32, self._device).cpu() for name, each in self.trained().items()}
        return self.lora.snapshot(adapters, self.dtype, self._stored if as_stored else None)

    def snapshot(self) -> Snapshot:
        """What training needs to go on, with any number of ranks."""
        assert self.optimizer
        parts = {"adapter" if self.lora else "model": self.policy_snapshot()}
        if self._is_rounded:
            parts["remainders"] = state_snapshot(self._remainders())
        return nested(parts | {"optimizer": state_snapshot(self.optimizer.state())})

    def move(self, device: torch.device) -> None:
        self._weights.move(device)
        for state in self.optimizer.state().values() if self.optimizer and not self._offloads else ():
            state.update({name: tensor.to(device) for name, tensor in state.items()})


class Optimizer:
    """AdamW with gradient clipping."""

    def __init__(self, parameters: dict[str, Tensor], lr: float, config: Config) -> None:
        self._parameters, self._max_norm = parameters, config.train.max_grad_norm
        betas, decay = (0.9, config.train.adam_beta2), config.train.weight_decay
        self._adam = torch.optim.AdamW(parameters.values(), lr, betas, weight_decay=decay, fused=True)
        for parameter in parameters.values():  # made now, so that every checkpoint has the same shape
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def set_learning_rate(self, lr: float) -> None:
        self._adam.param_groups[0]["lr"] = lr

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

    def __init__(self, config: Config, width: int, saved: Saved | None) -> None:
        self._share, self._copies = config.critic.policy_share, config.learner.sequence_parallel
        self.network = Network(config, "critic", saved) if config.critic.kind == "separate" else None
        self.head = torch.nn.Linear(width, 1, device=pick_device())
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)
        self._optimizer = Optimizer(dict(self.head.named_parameters()), config.critic.lr, config)
        if saved:
            saved.load_state(self._head_state(), "head")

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
            # FSDP averages over the ranks too. Those that split a pack have each computed all of its values.
            parameter.grad /= dist.get_world_size() * self._copies
        return math.hypot(self._optimizer.update(), self.network.update() if self.network else 0)

    def snapshot(self) -> Snapshot:
        return nested(
            {"head": state_snapshot(self._head_state())} | ({".": self.network.snapshot()} if self.network else {})
        )

    def _head_state(self) -> dict[str, object]:
        return {"weights": self.head.state_dict(), "optimizer": self._optimizer.state()}
