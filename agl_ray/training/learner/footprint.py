"""The memory that one rank of the learner needs, calculated from its models' shapes. They need no weights for that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from agl_ray.training.learner.policy import LOGITS_PER_CHUNK, Policy

if TYPE_CHECKING:
    from agl_ray.config.schema import LearnerConfig

_FP32 = 4
_STATE_BYTES = 4 * _FP32  # of a trained weight: itself, its gradient and AdamW's two moments


class Footprint:
    """In bytes. The first of `policies` is the policy. `fused` says whether our CPU kernels compute its layers."""

    def __init__(
        self, policies: Sequence[Policy], config: LearnerConfig, ranks: int, dtype: torch.dtype, fused: bool = False
    ) -> None:
        self._size, self._split, self._offloads = dtype.itemsize, config.sequence_parallel, config.offload_activations
        self._count_weights(policies, ranks, config.offload_optimizer)
        policy, model = policies[0], policies[0].config
        self.layers, self._vocabulary = max(1, len(policy.blocks)), model.vocab_size
        width, heads = model.hidden_size, getattr(model, "num_attention_heads", 0)
        inner = getattr(model, "moe_intermediate_size", None) or getattr(model, "intermediate_size", None)
        inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(model, "num_experts_per_tok", None) or 1)
        queries = max(width, heads * (getattr(model, "head_dim", None) or 0))
        trained = sum(any(each.requires_grad for each in one.parameters()) for one in policies)
        # What the backward pass keeps: norms in fp32, attention's inputs and output, and the gated feed-forward.
        per_block = 8 * width + (4 * width + 4 * queries + 4 * inner) * self._size
        if fused:  # our kernels keep only their inputs
            per_block = 2 * width + (3 * width + 3 * queries + 3 * inner) * self._size
        self._block = trained * per_block  # for each token
        self._input = trained * width * self._size  # all that a recomputed block keeps
        self._backward = (2 * inner + 2 * width) * self._size  # the gradients within the one block that is at work
        # Eager attention keeps a score and a weight for each pair of tokens.
        self._pair = trained * heads * (_FP32 + 2 * self._size) if policy.attention == "eager" else 0
        # Logits that are scaled or capped are kept in fp32, before and after.
        self._logit = 2 * _FP32 if policy.alters_logits else self._size

    def _count_weights(self, policies: Sequence[Policy], ranks: int, offloads: bool) -> None:
        trained, frozen = _count(each for policy in policies for each in policy.parameters())
        state = trained * _STATE_BYTES / ranks
        weights: float
        if ranks == 1:
            has_copy = offloads or self._size != _FP32
            weights, moved = (frozen + trained * has_copy) * self._size, state if offloads else 0
        else:
            weights = frozen * self._size / ranks
            moved = state + weights if offloads else 0
        self.offloaded = moved  # always in host memory
        self.resident = state + weights - moved  # always on the device
        self.gradients = 0 if offloads else trained * _FP32 / ranks  # the part of that which an update frees
        self.gathered = max(self._gathered(policy, ranks) for policy in policies)

    def _gathered(self, policy: Policy, ranks: int) -> float:
        """Whole weights and gradients that exist only during a pass."""
        if ranks == 1:
            return max(each.numel() * each.requires_grad for each in policy.parameters()) * self._size
        in_blocks = {each for block in policy.blocks for each in block.parameters()}
        outer_trained, outer_frozen = _count(set(policy.parameters()) - in_blocks)
        trained, frozen = max((_count(block.parameters()) for block in policy.blocks), key=sum, default=(0, 0))
        # FSDP keeps the embedding and head gathered. It gathers a block while it works on another, each through a
        # buffer, and reduces a gradient through one in fp32.
        outer = (outer_frozen + 2 * outer_trained) * self._size
        in_block = 3 * (trained + frozen) * self._size + trained * (self._size + _FP32)
        return outer + max(in_block, (outer_trained + trained) * _FP32)

    @property
    def token_bytes(self) -> float:
        """Of a trained token, if nothing is recomputed."""
        return (self.layers * self._block + self._vocabulary * self._logit) / self._split

    @property
    def least_token_bytes(self) -> float:
        """Of a token, if every block is recomputed."""
        return (self._block + self._backward + self.layers * self._input * (not self._offloads)) / self._split

    def block_bytes(self, tokens: int, width: int) -> float:
        """What one block keeps of a pack, whose rows are `width` long."""
        return tokens * (self._block + width * self._pair) / self._split

    def logit_bytes(self, targets: int, recomputes: bool) -> float:
        """Only one chunk of them is kept if anything is recomputed."""
        logits = targets * self._vocabulary / self._split
        return (min(logits, LOGITS_PER_CHUNK) if recomputes else logits) * self._logit

    def activations(self, tokens: int, targets: int, recomputed: int) -> float:
        """At their peak, for a tree. That is either as the backward pass begins at the head, or in its first block."""
        block, inputs = self.block_bytes(tokens, tokens), tokens * self._input / self._split
        kept = (self.layers - recomputed) * block + recomputed * inputs * (not self._offloads)
        at_head = self.logit_bytes(targets, recomputed > 0) + self.logit_bytes(targets, recomputes=True)
        in_block = block * (recomputed == self.layers) + tokens * self._backward / self._split
        return kept + max(at_head, in_block)

    def offloaded_activations(self, tokens: int) -> float:
        return self._offloads * self.layers * tokens * self._input / self._split


def _count(parameters: Iterable[nn.Parameter]) -> tuple[int, int]:
    """The numbers of trained and of frozen weights."""
    sizes = [(each.numel(), each.requires_grad) for each in parameters]
    return sum(size for size, trained in sizes if trained), sum(size for size, trained in sizes if not trained)
