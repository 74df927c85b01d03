"""Measures a step's time and FLOPs, for its metrics."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from agl_ray.model.attention import layer_kinds
from agl_ray.training.learner.policy import Policy
from agl_ray.training.rl.samples import Sample, tree_order
from agl_ray.types.training import Metrics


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
    """The device's peak FLOPs a second: the best of ten products of square matrices, or of fewer if they are slow."""
    size = 8192 if device.type == "cuda" else 1024
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), list[float]()
    product = torch.zeros_like(matrix)
    while len(seconds) < 10 and sum(seconds) < 1:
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
    config, (nodes_by_depth, logit_rows) = policy.config, _count_nodes(samples)
    # A weight takes part in three products, or in two if it is frozen.
    weights = [each for block in policy.blocks for each in block.parameters() if each.dim() == 2]
    per_node = sum(each.numel() * (6 if each.requires_grad else 4) for each in weights)
    output = policy.model.get_output_embeddings().weight
    per_logit_row = output.numel() * (6 if output.requires_grad else 4) if head else 0
    seen = np.arange(len(nodes_by_depth)) + 1
    pairs = sum(
        nodes_by_depth @ (np.minimum(seen, config.sliding_window) if kind == "sliding_attention" else seen)
        for kind in layer_kinds(config)
        if kind.endswith("attention")
    )
    heads = getattr(config, "num_attention_heads", 0)
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
    return float(int(nodes_by_depth.sum()) * per_node + logit_rows * per_logit_row + 12 * width * int(pairs))


def _count_nodes(samples: Sequence[Sample]) -> tuple[np.ndarray, int]:
    """The nodes of the samples' tree at each depth, and how many of all its nodes predict a trained token."""
    longest, predicting = max(sample.length for sample in samples), 0
    nodes, predicts = np.zeros(longest, np.int64), np.zeros(longest, bool)  # the latter along the last leaf's path
    for place, shared in tree_order(samples):
        sample = samples[place]
        nodes[shared : sample.length] += 1
        predicts[shared : sample.length] = False
        own = predicts[sample.prompt_length - 1 : sample.length]
        predicting += len(own) - int(own.sum())
        own[:] = True
    return nodes, predicting
