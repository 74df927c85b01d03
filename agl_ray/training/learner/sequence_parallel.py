"""Splits each pack's tokens over several ranks, so that an episode may be longer than one rank has room for.

Only attention needs the other tokens. For it the ranks trade, and each gets all tokens of some heads (Ulysses). So the
tree's mask stays as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_HEADS, _TOKENS = 1, 2  # dimensions of queries, keys and values


class SequenceGroup:
    """This rank and the others that compute the same packs. They are neighbours, and so usually on one node."""

    def __init__(self, size: int) -> None:
        self.size, self.index = size, dist.get_rank() % size
        self._group, _ = dist.new_subgroups(size)

    def own_part(self, row: Tensor) -> Tensor:
        """Of a tensor [..., tokens]."""
        return row.chunk(self.size, -1)[self.index]

    def attend(
        self, kernel: Callable[..., Tensor], module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """An `agl_kernel` for this rank's tokens, from one for the whole pack."""
        copies = self.size // math.gcd(self.size, key.shape[_HEADS])  # so that every rank gets whole heads
        key, value = (each.repeat_interleave(copies, _HEADS) for each in (key, value))
        query, key, value = (_Trade.apply(each, _HEADS, _TOKENS, self._group) for each in (query, key, value))
        if options.get("s_aux") is not None:  # an attention sink for each head
            options["s_aux"] = options["s_aux"].chunk(self.size)[self.index]
        output = kernel(module, query, key, value, **options).transpose(_HEADS, _TOKENS)
        return _Trade.apply(output, _TOKENS, _HEADS, self._group).transpose(_HEADS, _TOKENS).contiguous()

    def join(self, values: Tensor, own: Tensor) -> Tensor:
        """Every rank's values for its `own` targets, put together. So each can compute a loss over whole calls."""
        return _Join.apply(values, own, self._group)


@functools.cache
def sequence_group(size: int) -> SequenceGroup:
    return SequenceGroup(size)


def _trade(tensor: Tensor, split: int, joined: int, group: Any) -> Tensor:
    sent = torch.stack(tensor.chunk(group.size(), split))
    received = torch.empty_like(sent := sent.contiguous())
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), joined)


class _Trade(torch.autograd.Function):
    """Gives each rank one part of the dimension `split`, and all ranks' parts of the dimension `joined`."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, split: int, joined: int, group: Any) -> Tensor:
        context.reverse = joined, split, group
        return _trade(tensor, split, joined, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _trade(gradient, *context.reverse), None, None, None


class _Join(torch.autograd.Function):
    """All ranks go on to compute the same loss, so each takes back only the gradient of its own part."""

    @staticmethod
    def forward(context: Any, values: Tensor, own: Tensor, group: Any) -> Tensor:
        context.save_for_backward(own)
        joined = values.new_zeros(len(own), *values.shape[1:])
        joined[own] = values
        dist.all_reduce(joined, group=group)
        return joined

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (own,) = context.saved_tensors
        return gradient[own], None, None
