"""Divides the tokens of a forward pass into attention groups. Each group's attention is one batched product."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from agl_ray.training.sampler.prefix_cache import Slots
from agl_ray.types.calls import shared_length

_PREFILL_BLOCK = 128
_GROUP_COST = 1000  # a group's calls into torch take about as long as reading this many slots


@dataclass(frozen=True, eq=False)
class AttentionGroup:
    """Queries that attend together. Each row's keys are the `shared` cache slots, followed by its `own`."""

    tokens: NDArray[np.int64]  # [rows, queries]: places in the pass
    shared: Slots
    own: Slots  # [rows, longest]; a short row repeats its last, which no position of it can see


def plan_attention_groups(sequences: Sequence[Slots], starts: Sequence[int]) -> list[AttentionGroup]:
    """Groups the tokens of a pass, which are those of each sequence from its start on, one sequence after another."""
    groups, decoding, at = [], [], 0
    for slots, start in zip(sequences, starts, strict=True):
        if len(slots) - start == 1:
            decoding.append((at, slots))
        else:
            for first in range(start, len(slots), _PREFILL_BLOCK):
                end = min(first + _PREFILL_BLOCK, len(slots))
                groups.append(AttentionGroup(np.arange(first, end)[None] + at - start, slots[:0], slots[None, :end]))
        at += len(slots) - start
    decoding.sort(key=lambda row: row[1].astype(">u4").tobytes())  # so rows that share slots are neighbours
    for rows, shared in _decoding_runs([slots for _, slots in decoding]):
        places, members = zip(*decoding[rows], strict=True)
        columns = np.arange(shared, max(map(len, members)))
        own = np.stack([slots.take(columns, mode="clip") for slots in members])
        groups.append(AttentionGroup(np.array(places)[:, None], members[0][:shared], own))
    return groups


def _decoding_runs(rows: Sequence[Slots]) -> list[tuple[slice, int]]:
    """The cheapest way to cut the rows into runs, each with the length of the prefix that it reads only once."""
    lengths = np.array([len(row) for row in rows])
    links = np.array([shared_length(a, b) for a, b in pairwise(rows)], np.int64)
    costs = np.zeros(len(rows) + 1)
    choices = []
    for end in range(1, len(rows) + 1):  # over the runs of 1, 2, ... rows that end here
        longest = np.maximum.accumulate(lengths[:end][::-1])
        shared = np.append(0, np.minimum.accumulate(links[: end - 1][::-1]))
        counts = np.arange(1, end + 1)
        shared[(counts - 1) * shared < _GROUP_COST] = 0
        options = costs[:end][::-1] + _GROUP_COST + shared + counts * (longest - shared)
        best = int(options.argmin())
        costs[end] = options[best]
        choices.append((slice(end - 1 - best, end), int(shared[best])))
    runs, end = [], len(rows)
    while end:
        runs.append(choices[end - 1])
        end = runs[-1][0].start
    return runs
