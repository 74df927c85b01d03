"""Attention in blocks of tokens, each with its own keys. The shapes are those of `agl_attend`."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agl_ray.model.cpu.library import run_kernel

BLOCK_TOKENS = 32  # each has one bit of a key's mask
_TOKEN_BITS = np.uint32(1) << np.arange(BLOCK_TOKENS, dtype=np.uint32)[:, None]


class Block(NamedTuple):
    """Some consecutive tokens of a pass, and the keys that any of them sees."""

    slots: NDArray[np.int64]  # where each key and its value lie
    visible: NDArray[np.bool_]  # [tokens, keys]


class BlockAttention:
    """Attention for one pass, whose tokens are those of `blocks`, in order."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        token_starts, key_starts, slots, seen_by = [0], [0], [], []
        for block in blocks:
            token_starts.append(token_starts[-1] + len(block.visible))
            key_starts.append(key_starts[-1] + len(block.slots))
            slots.append(block.slots.astype(np.int32))
            seen_by.append((block.visible * _TOKEN_BITS[: len(block.visible)]).sum(0, np.uint32))
        self._count = len(slots)
        starts = np.array(token_starts, np.int64), np.array(key_starts, np.int64)
        self._arrays = *starts, np.concatenate(slots), np.concatenate(seen_by)
        self._addresses = [array.ctypes.data for array in self._arrays]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """With gradients. A key's slot is its place among the tokens."""
        query, key, value = (each.transpose(0, 1).contiguous() for each in (query, key, value))
        return _Attention.apply(query, key, value, self).transpose(0, 1)

    def over_cache(self, query: Tensor, cache: Tensor) -> Tensor:
        """Without gradients. `cache` is [slot, key or value, head, dim]."""
        output, _ = self.forward(query.transpose(0, 1).contiguous(), cache[:, 0], cache[:, 1])
        return output.transpose(0, 1)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums = torch.empty_like(query, dtype=value.dtype), query.new_empty(query.shape[:-1])
        run_kernel("attention", self.problem(query, key, value, output, log_sums))
        return output, log_sums

    def problem(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor) -> "_Problem":
        if query.dtype != torch.float32 or key.dtype != value.dtype or query.shape[-1] != key.shape[-1]:
            raise NotImplementedError("its queries, keys and values differ in type or size")
        addresses = (each.data_ptr() for each in (query, key, value, output, log_sums))
        sizes = self._count, *query.shape[1:], key.stride(0), key.dtype == torch.bfloat16
        return _Problem(*self._addresses, *addresses, *sizes)


class _Problem(ctypes.Structure):
    """`Problem` in attention.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("token_starts", "key_starts", "slots", "seen_by")),
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "output", "log_sums")),
        *((name, ctypes.c_int64) for name in ("blocks", "heads", "group", "dim", "slot_stride", "is_bf16")),
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, attention: BlockAttention) -> Tensor:
        output, log_sums = attention.forward(query, key, value)
        context.save_for_backward(query, key, value, output, log_sums)
        context.attention = attention
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, *_ = saved = context.saved_tensors
        (slots, heads, dim), threads = key.shape, torch.get_num_threads()
        parts = threads // math.gcd(threads, heads)  # so that the threads get equally many pairs of a head and a part
        of_query, of_pairs = torch.empty_like(query), query.new_zeros(parts, slots, 2, heads, dim)
        problem = context.attention.problem(*saved)
        run_kernel("attention_backward", problem, gradient.contiguous(), of_query, of_pairs, parts, slots)
        of_key, of_value = (of_pairs[:, :, half].sum(0).to(key.dtype) for half in (0, 1))
        return of_query, of_key, of_value, None
