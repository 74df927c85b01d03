"""Attention in blocks of tokens, each with its own keys. The shapes are those of `agl_attend`."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agl_ray.model.cpu.library import run_kernel

BLOCK_TOKENS = 32  # each has one bit of a key's mask
_TOKEN_BITS = np.uint32(1) << np.arange(BLOCK_TOKENS, dtype=np.uint32)[:, None]


class Block(NamedTuple):
    """Some tokens of a pass, and the keys that any of them sees."""

    tokens: NDArray[np.int64]
    slots: NDArray[np.int64]  # where each key and its value lie
    visible: NDArray[np.bool_]  # [tokens, keys]


class BlockAttention:
    """Attention for one pass, each token of which is in one of `blocks`."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._plan = _Plan(blocks)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """With gradients. A key's slot is its place among the tokens."""
        query, key, value = (each.transpose(0, 1).contiguous() for each in (query, key, value))
        return _Attention.apply(query, key, value, self._plan).transpose(0, 1)


class CacheAttention:
    """The same over a KV cache, without gradients. Each of `more` is one token, with further keys of its own."""

    def __init__(self, blocks: Iterable[Block], more: Sequence[Block]) -> None:
        self._plans = [_Plan(blocks), _Plan(more, continues=True)] if more else [_Plan(blocks)]

    def __call__(self, query: Tensor, cache: Tensor) -> Tensor:
        """`cache` is [slot, key or value, head, dim]."""
        query, (key, value) = query.transpose(0, 1).contiguous(), cache.unbind(1)
        output, log_sums = _results(query, value)
        for plan in self._plans:
            run_kernel("attention", plan.problem(query, key, value, output, log_sums))
        return output.transpose(0, 1)


def _results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query, dtype=value.dtype), query.new_empty(query.shape[:-1])


class _Plan:
    """Blocks as the kernel reads them. All layers of a pass share it."""

    def __init__(self, blocks: Iterable[Block], continues: bool = False) -> None:
        tokens, slots, seen_by = [], [], []
        for block in blocks:
            tokens.append(block.tokens.astype(np.int32))
            slots.append(block.slots.astype(np.int32))
            seen_by.append((block.visible * _TOKEN_BITS[: len(block.tokens)]).sum(0, np.uint32))
        token_starts, key_starts = (np.cumsum([0, *map(len, each)], dtype=np.int64) for each in (tokens, slots))
        self._arrays = token_starts, np.concatenate(tokens), key_starts, np.concatenate(slots), np.concatenate(seen_by)
        self._addresses = [array.ctypes.data for array in self._arrays]
        self._count, self._continues = len(tokens), continues

    def problem(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor) -> "_Problem":
        if key.dtype != value.dtype or (query.shape[1], query.shape[3]) != key.shape[1:]:
            raise NotImplementedError("its queries, keys and values differ in type or size")
        addresses = (each.data_ptr() for each in (query, key, value, output, log_sums))
        sizes = self._count, *query.shape[1:], key.stride(0), key.dtype == torch.bfloat16
        return _Problem(*self._addresses, *addresses, *sizes, self._continues)


class _Problem(ctypes.Structure):
    """`Problem` in attention.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("token_starts", "tokens", "key_starts", "slots", "seen_by")),
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "output", "log_sums")),
        *(
            (name, ctypes.c_int64)
            for name in ("blocks", "heads", "group", "dim", "slot_stride", "is_bf16", "continues")
        ),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, plan: _Plan) -> Tensor:
        output, log_sums = _results(query, value)
        run_kernel("attention", plan.problem(query, key, value, output, log_sums))
        context.save_for_backward(query, key, value, output, log_sums)
        context.plan = plan
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, *_ = saved = context.saved_tensors
        (slots, heads, dim), threads = key.shape, torch.get_num_threads()
        parts = threads // math.gcd(threads, heads)  # so that the threads get equally many pairs of a head and a part
        of_query, of_pairs = torch.empty_like(query), query.new_zeros(parts, slots, 2, heads, dim)
        problem = context.plan.problem(*saved)
        run_kernel("attention_backward", problem, gradient.contiguous(), of_query, of_pairs, parts, slots)
        of_key, of_value = (of_pairs[:, :, half].sum(0).to(key.dtype) for half in (0, 1))
        return of_query, of_key, of_value, None
