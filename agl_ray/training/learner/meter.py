"""Where a step's time goes in the learner, and how much of the device's speed it puts to use."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from agl_ray.model.attention import layer_kinds
from agl_ray.training.learner.policy import Policy
from agl_ray.training.rl.packs import Sample, tree_pack
from agl_ray.types.training import Metrics


class Meter:
    """Adds up the time, packs and FLOPs of one training step, for its metrics."""

    def __init__(self, device: torch.device, dtype: torch.dtype, ranks: int) -> None:
        self._device, self._dtype, self._ranks = device, dtype, ranks
        self._matmul_rate = 0.0
        self.reset()

    def reset(self) -> None:
        self.flops = 0.0
        self._recomputed_blocks: list[int] = []
        self._seconds = dict.fromkeys(("packing", "forward_backward", "optimizer"), 0.0)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = _now(self._device)
        yield
        self._seconds[name] += _now(self._device) - began

    def count_packs(self, recomputed_blocks: Sequence[int]) -> None:
        self._recomputed_blocks += recomputed_blocks

    def metrics(self) -> Metrics:
        metrics: Metrics = {f"time/{name}_s": seconds for name, seconds in self._seconds.items()}
        metrics["learner/bits"] = 8 * self._dtype.itemsize
        if self._recomputed_blocks:
            metrics["learner/packs"] = len(self._recomputed_blocks)
            metrics["learner/recomputed_layers"] = sum(self._recomputed_blocks) / len(self._recomputed_blocks)
        if self.flops:
            # Measured after a step, and not at start-up, when other components are using the cores.
            self._matmul_rate = self._matmul_rate or matmul_rate(self._device, self._dtype)
            metrics["learner/flops_s"] = rate = self.flops / self._seconds["forward_backward"]
            metrics["learner/matmul_share"] = rate / self._ranks / self._matmul_rate
        return metrics


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's peak FLOPs a second, as the best of five products of square matrices."""
    size = 8192 if device.type == "cuda" else 1024
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(5):
        began = _now(device)
        torch.mm(matrix, matrix)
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
