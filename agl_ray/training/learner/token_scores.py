"""Each sampled token's logprob and entropy, from the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from agl_ray.model.chat.grammar import mask_logits

CPU_LOGITS_AT_ONCE = 2**19  # they stay in the processor's cache


def _distributions(logits: Tensor, temperatures: Tensor, masks: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    count = max(1, len(logits) if logits.is_cuda else CPU_LOGITS_AT_ONCE // logits.shape[1])
    for rows in (slice(first, first + count) for first in range(0, len(logits), count)):
        scaled = logits[rows].to(torch.float32, copy=True).div_(temperatures[rows])
        yield rows, (scaled if masks is None else mask_logits(scaled, masks[rows])).log_softmax(-1)


class TokenScores(torch.autograd.Function):
    """Each sampled token's logprob and entropy, computed without keeping an fp32 copy of the logits."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, ids: Tensor, temperatures: Tensor, masks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chosen, entropies = (logits.new_empty(len(ids), dtype=torch.float32) for _ in range(2))
        for rows, logprobs in _distributions(logits, temperatures, masks):
            chosen[rows] = logprobs.gather(1, ids[rows])[:, 0]
            entropies[rows] = -logprobs.exp().mul_(logprobs).sum(-1)
        context.save_for_backward(logits, ids, temperatures, masks, entropies)
        context.set_materialize_grads(False)
        return chosen, entropies

    @staticmethod
    def backward(
        context: Any, of_chosen: Tensor | None, of_entropies: Tensor | None
    ) -> tuple[Tensor, None, None, None]:
        """With p the distribution, a logprob's gradient is onehot - p, and the entropy's is -p (log p + entropy)."""
        logits, ids, temperatures, masks, entropies = context.saved_tensors
        of_chosen = (torch.zeros_like(entropies) if of_chosen is None else of_chosen)[:, None] / temperatures
        gradient = torch.empty_like(logits)
        for rows, logprobs in _distributions(logits, temperatures, masks):
            factor = of_chosen[rows]
            if of_entropies is not None:
                factor = factor + (logprobs + entropies[rows, None]) * (of_entropies[rows, None] / temperatures[rows])
            gradient[rows] = logprobs.exp_().mul_(-factor).scatter_add_(1, ids[rows], of_chosen[rows])
        return gradient, None, None, None
