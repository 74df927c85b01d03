"""What a step would cost, to choose the size of its packs and how much of each to recompute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from agl_ray.model.loading import device_memory
from agl_ray.training.learner.footprint import Footprint
from agl_ray.training.rl.planning import PackPlan, Planner
from agl_ray.training.rl.samples import Sample
from agl_ray.types import InputError

if TYPE_CHECKING:  # the learner runs without pydantic
    from agl_ray.config.schema import LearnerConfig
    from agl_ray.training.learner.network import Network

_ACTIVATIONS_SHARE = {"cpu": 0.15, "cuda": 0.6}  # of what the weights leave; a CPU also holds the sampler and Ray
_LARGEST_PACK = {"cpu": 4096, "cuda": 32768}  # larger ones are no quicker
_SMALL_PACKS = (512, 1024, 2048)  # a CPU's matrix products are at full speed from the first of these
# Costs, counted in the time of one token.
_PACK_COST = 256  # of gathering weights and adding up gradients
_LONE_PACK_COST = 16  # a lone rank on a CPU does neither
_ROOM_COST = 0.25  # of memory for one more token in a CPU's largest pack, whose pages are faulted in at every step


class Costs:
    """The learner's cost model. `oom_retries` counts out-of-memory errors; each halves the memory for activations."""

    def __init__(
        self, config: LearnerConfig, footprint: Footprint, ranks: int, device: str, memory: float, oom_retries: int = 0
    ) -> None:
        self._config, self._footprint, self._oom_retries = config, footprint, oom_retries
        self._teams, self._is_lone_cpu = ranks // config.sequence_parallel, device == "cpu" and ranks == 1
        self._may_recompute = config.activation_checkpointing is not False or config.offload_activations
        self._spare = max(0.0, memory - footprint.resident - footprint.gathered)
        self._budget = self._spare * _ACTIVATIONS_SHARE[device] / 2**oom_retries / (ranks if device == "cpu" else 1)
        self._largest = max(1, (config.pack_tokens or _LARGEST_PACK[device] * config.sequence_parallel) >> oom_retries)
        self._most = max(1, int(self._budget / footprint.least_token_bytes))

    def plan(self, samples: Sequence[Sample], tree: bool, dense: bool) -> list[list[PackPlan]]:
        """Each team's packs. Small ones repeat their prefix, large ones recompute. `dense` masks cost every pair."""
        planner, longest = Planner(samples, tree), max((sample.length for sample in samples), default=0)
        plans = [planner.plan(size, self._teams) for size in self.pack_sizes(longest, dense)]
        return min(plans, key=lambda plan: self._cost(plan[0]))

    def pack_sizes(self, longest: int, dense: bool = False) -> list[int]:
        """Those that are worth trying, in rising order."""
        fitting = max(1, int(self._budget / self._footprint.token_bytes))
        if self._config.pack_tokens:
            return [self._largest]
        if dense:
            sizes = {min(max(512, 2 * longest), self._largest, self._most if self._may_recompute else fitting)}
        elif not self._may_recompute:
            sizes = {min(fitting, self._largest)}
        else:
            least = min(fitting, self._largest)
            most = max(self._most, longest + (longest // 16 >> self._oom_retries))  # the longest must be held anyway
            sizes = {least, *(max(least, min(each * longest, most)) for each in (2, 4))}
        if self._is_lone_cpu:
            sizes |= {size for size in _SMALL_PACKS if longest <= size < min(sizes)}
        return sorted(sizes)

    def recomputed_blocks(self, pack: PackPlan) -> int:
        """How many of the model's blocks must compute their activations again for the pack to fit."""
        footprint, layers = self._footprint, self._footprint.layers
        if self._config.offload_activations or self._config.activation_checkpointing != "auto":
            return layers if self._may_recompute else 0
        block = footprint.block_bytes(pack.size, pack.width)
        excess = layers * block - self._budget
        if excess + footprint.logit_bytes(pack.targets, recomputes=False) <= 0:
            return 0
        needed = max(1, math.ceil((excess + footprint.logit_bytes(pack.targets, recomputes=True)) / block))
        return needed if needed < 0.8 * layers else layers  # the last few would cost much and save little

    def refuse_if_too_long(self, longest: int) -> None:
        """Only once memory has really run out, since this is an estimate. Smaller packs would then not help."""
        needed = longest * self._footprint.least_token_bytes
        if self._oom_retries and needed > self._spare:
            raise InputError(
                f"sampler.max_context: a call of {longest:,} tokens needs {needed / 1e9:.0f} GB for its activations, "
                f"and the learner has {self._spare / 1e9:.0f}. Lower that key, raise learner.sequence_parallel, or set "
                "learner.offload_activations=true. `agl plan` shows what fits."
            )

    def _cost(self, packs: list[PackPlan]) -> float:
        work = sum(pack.size * (1 + self.recomputed_blocks(pack) / self._footprint.layers / 3) for pack in packs)
        if not self._is_lone_cpu:
            return work + _PACK_COST * len(packs)
        return work + _LONE_PACK_COST * len(packs) + _ROOM_COST * max((pack.size for pack in packs), default=0)


def costs_on_all_ranks(config: LearnerConfig, networks: list[Network], device: torch.device, oom_retries: int) -> Costs:
    """Those of the weakest rank. Its node may have less memory, or no compiler."""
    least = torch.tensor([device_memory(device), networks[0].is_fused])
    dist.all_reduce(least, dist.ReduceOp.MIN)
    ranks, policies = dist.get_world_size(), [network.module for network in networks]
    footprint = Footprint(policies, config, ranks, networks[0].dtype, fused=bool(least[1]))
    return Costs(config, footprint, ranks, device.type, float(least[0]), oom_retries)
