"""Rounding fp32 master weights to bf16 without losing small updates.

A published model's weights lie exactly on bf16's grid, so rounding to nearest would hide the first half step of every
weight at once: at a rate of 1e-6, hundreds of updates. So each master weight starts at a random place among the values
that round to it (a dither). The model is the same, but an update of a hundredth of a step now moves one weight in a
hundred by a whole step, and so has its full effect on average. It costs nothing after the start.
"""

import functools
import math
import zlib

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_HALF_STEP = 2**15  # of bf16, counted in the steps of fp32
_EXPONENT_BITS = 0x7F800000
_PERIOD = 1_048_573  # a prime, so that the dither does not line up with the rows of a matrix


@torch.no_grad()
def add_dither(name: str, weights: Tensor) -> None:
    """Moves each fp32 weight by less than half a step of bf16. How far depends only on `name` and its index."""
    first = zlib.crc32(name.encode()) + own_span(weights).start
    dither = _dither().to(weights.device).roll(-(first % _PERIOD))
    for bits in _bits(weights).view(-1).split(_PERIOD):
        is_normal = (bits & _EXPONENT_BITS) != 0  # zero has no neighbours in its own sign
        bits += dither[: len(bits)] * is_normal


@torch.no_grad()
def remainder_of(weights: Tensor) -> Tensor:
    """What rounding to bf16 takes off fp32 weights, in the steps of fp32: half as large as a second copy."""
    steps = _bits(weights) - _bits(weights.bfloat16().float())
    remainder = steps.clamp(max=_HALF_STEP - 1).to(torch.int16)
    if not isinstance(weights, DTensor):
        return remainder
    layout = weights.device_mesh, weights.placements
    return DTensor.from_local(remainder, *layout, shape=weights.shape, stride=weights.stride())


@torch.no_grad()
def add_remainder(weights: Tensor, remainder: Tensor) -> None:
    """Turns rounded weights, held in fp32, back into the master weights that they came from."""
    _bits(weights).add_(own_shard(remainder).to(own_shard(weights).device))


@functools.cache
def _dither() -> Tensor:
    # RandomState, because its stream is frozen across numpy releases.
    return torch.from_numpy(np.random.RandomState(0).randint(1 - _HALF_STEP, _HALF_STEP, _PERIOD, np.int32))


def _bits(weights: Tensor) -> Tensor:
    return own_shard(weights).detach().view(torch.int32)


def own_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_span(weights: Tensor) -> range:
    """Where this rank's shard lies in the flattened whole. FSDP splits the rows as `torch.chunk` does."""
    if not isinstance(weights, DTensor):
        return range(weights.numel())
    mesh, rows = weights.device_mesh, weights.shape[0]
    first = min(rows, mesh.get_local_rank() * math.ceil(rows / mesh.size())) * (weights.numel() // rows)
    return range(first, first + own_shard(weights).numel())
