"""What a step costs: estimated beforehand, to choose pack sizes and checkpointing, and measured for its metrics."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from agl_ray.model.attention import attention_in_use, layer_kinds
from agl_ray.model.loading import device_memory
from agl_ray.training.learner.policy import LOGITS_PER_CHUNK, Policy
from agl_ray.training.rl.packs import Pack, Sample, plan_packs, tree_pack
from agl_ray.types.training import Metrics

if TYPE_CHECKING:  # the GPU benchmark runs without pydantic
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
        self, config: LearnerConfig, networks: list[Network], dtype: torch.dtype, device: torch.device, oom_retries: int
    ) -> None:
        self._config, self._ranks, self._oom_retries = config, dist.get_world_size(), oom_retries
        self._is_lone_cpu = device.type == "cpu" and self._ranks == 1
        self._may_recompute = config.activation_checkpointing is not False
        model = networks[0].module.config
        self._layers = max(1, len(networks[0].module.blocks))
        width = model.hidden_size
        inner = getattr(model, "moe_intermediate_size", None) or getattr(model, "intermediate_size", None)
        inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(model, "num_experts_per_tok", None) or 1)
        trained = sum(network.optimizer is not None for network in networks)
        # What the backward pass keeps: norms in fp32, attention's inputs and output, and the gated feed-forward.
        self._block_bytes = trained * (8 * width + (8 * width + 4 * inner) * dtype.itemsize)
        all_fused = torch.tensor(int(networks[0].is_fused))
        dist.all_reduce(all_fused, dist.ReduceOp.MIN)  # a rank's node may lack a compiler
        if all_fused:  # our kernels keep only their inputs
            self._block_bytes = trained * (2 * width + (6 * width + 3 * inner) * dtype.itemsize)
        self._pair_bytes = 0
        if attention_in_use(model) == "eager":  # which keeps a score and a weight for each pair of tokens
            self._pair_bytes = trained * getattr(model, "num_attention_heads", 0) * (4 + 2 * dtype.itemsize)
        # Logits that are scaled or capped are kept in fp32, before and after.
        self._logit_bytes = 8 if networks[0].module.alters_logits else dtype.itemsize
        self._target_bytes = model.vocab_size * self._logit_bytes
        held = sum(network.bytes_held for network in networks) / self._ranks
        spare = torch.tensor(max(0.0, device_memory(device) - held) * _ACTIVATIONS_SHARE[device.type])
        dist.all_reduce(spare, dist.ReduceOp.MIN)  # every rank must arrive at the same plan
        self._budget = float(spare) / 2**oom_retries / (self._ranks if device.type == "cpu" else 1)
        self._largest = max(1, (config.pack_tokens or _LARGEST_PACK[device.type]) >> oom_retries)
        # The tokens that fit when every block is recomputed: each keeps its input, an eighth or less of the rest.
        self._most = max(1, int(self._budget / (self._block_bytes * (2 + self._layers / 8))))

    def plan(self, samples: Sequence[Sample], tree: bool, dense: bool) -> list[list[Pack]]:
        """Each rank's packs. Small ones repeat their prefix, large ones recompute. `dense` masks cost every pair."""
        longest = max((len(sample.inputs) for sample in samples), default=0)
        fitting = max(1, int(self._budget / (self._layers * self._block_bytes + self._target_bytes)))
        if self._config.pack_tokens:
            sizes = {self._largest}
        elif dense:
            sizes = {min(max(512, 2 * longest), self._largest, self._most if self._may_recompute else fitting)}
        elif not self._may_recompute:
            sizes = {min(fitting, self._largest)}
        else:
            least = min(fitting, self._largest)
            most = max(self._most, longest + (longest // 16 >> self._oom_retries))  # the longest must be held anyway
            sizes = {least, *(max(least, min(each * longest, most)) for each in (2, 4))}
        if self._is_lone_cpu and not self._config.pack_tokens:
            sizes |= {size for size in _SMALL_PACKS if longest <= size < min(sizes)}
        plans = [plan_packs(samples, tree=tree, pack_tokens=size, ranks=self._ranks) for size in sorted(sizes)]
        return min(plans, key=lambda plan: self._cost(plan[0]))

    def recomputed_blocks(self, pack: Pack) -> int:
        """How many of the model's blocks must compute their activations again for the pack to fit."""
        if self._config.activation_checkpointing != "auto":
            return self._layers if self._config.activation_checkpointing else 0
        block = pack.tokens.size * (self._block_bytes + pack.tokens.shape[1] * self._pair_bytes)
        excess, logits = self._layers * block - self._budget, len(pack.targets.ids) * self._target_bytes
        if excess + logits <= 0:
            return 0
        excess += min(logits, LOGITS_PER_CHUNK * self._logit_bytes)  # only one chunk of them is then kept
        needed = max(1, math.ceil(excess / block))
        return needed if needed < 0.8 * self._layers else self._layers  # the last few would cost much and save little

    def _cost(self, packs: list[Pack]) -> float:
        work = sum(pack.tokens.size * (1 + self.recomputed_blocks(pack) / self._layers / 3) for pack in packs)
        if not self._is_lone_cpu:
            return work + _PACK_COST * len(packs)
        return work + _LONE_PACK_COST * len(packs) + _ROOM_COST * max((pack.tokens.size for pack in packs), default=0)


class Meter:
    """Adds up the time, packs and FLOPs of one training step, for its metrics."""

    def __init__(self, device: torch.device, dtype: torch.dtype, ranks: int) -> None:
        self._device, self._dtype, self._ranks = device, dtype, ranks
        self._matmul_rate = 0.0
        self.reset()

    def reset(self) -> None:
        self.flops = 0.0
        self.recomputed_blocks: list[int] = []  # for each pack
        self._seconds = dict.fromkeys(("packing", "forward_backward", "optimizer"), 0.0)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = _now(self._device)
        yield
        self._seconds[name] += _now(self._device) - began

    def metrics(self) -> Metrics:
        metrics: Metrics = {f"time/{name}_s": seconds for name, seconds in self._seconds.items()}
        metrics["learner/bits"] = 8 * self._dtype.itemsize
        if self.recomputed_blocks:
            metrics["learner/packs"] = len(self.recomputed_blocks)
            metrics["learner/recomputed_layers"] = sum(self.recomputed_blocks) / len(self.recomputed_blocks)
        if self.flops:
            # Measured after a step, and not at start-up, when other components are using the cores.
            self._matmul_rate = self._matmul_rate or matmul_rate(self._device, self._dtype)
            metrics["learner/flops_s"] = rate = self.flops / self._seconds["forward_backward"]
            metrics["learner/matmul_share"] = rate / self._ranks / self._matmul_rate
        return metrics


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's peak FLOPs a second, as the best of ten products of square matrices."""
    size = 8192 if device.type == "cuda" else 1024
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
    product = torch.zeros_like(matrix)
    for _ in range(10):
        began = _now(device)
        torch.mm(matrix, matrix, out=product)
        seconds.append(_now(device) - began)
    return 2 * size**3 / min(seconds)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def useful_flops(policy: Policy, samples: Sequence[Sample], head: bool = True) -> float:
    """The FLOPs of a forward and backward pass over one tree of `samples`, less all masked, padded or repeated work."""
    config, whole = policy.config, tree_pack(samples)
    # A weight takes part in three products, or in two if it is frozen.
    weights = [each for block in policy.blocks for each in block.parameters() if each.dim() == 2]
    per_node = sum(each.numel() * (6 if each.requires_grad else 4) for each in weights)
    output = policy.model.get_output_embeddings().weight
    per_logit_row = output.numel() * (6 if output.requires_grad else 4)
    logit_rows = len(np.unique(whole.targets.sources)) if head else 0
    seen = whole.positions[0] + 1
    pairs = sum(
        np.minimum(seen, config.sliding_window).sum() if kind == "sliding_attention" else seen.sum()
        for kind in layer_kinds(config)
        if kind.endswith("attention")
    )
    heads = getattr(config, "num_attention_heads", 0)
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
    return float(whole.nodes * per_node + logit_rows * per_logit_row + 12 * width * int(pairs))
