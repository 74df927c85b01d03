"""Attention over the torch engine's KV cache, for one pass: with our CPU kernel, or else with batched products.

The tokens of a pass are those of each sequence from its start on, one sequence after another. A layer's cache is
[slot, key or value, head, dim]. A pass's `lookahead` says how many of the tokens after it each token sees, if any does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agl_ray.model.cpu.attention import BLOCK_TOKENS, Block, CacheAttention
from agl_ray.types.calls import shared_length

Slots = NDArray[np.int64]
Lookahead = NDArray[np.integer] | None
_PREFILL_BLOCK = 128
_GROUP_COST = 1000  # a group's calls into torch take about as long as reading this many slots


class KernelAttention:
    """Reads keys and values where they lie, and a long shared prefix only once."""

    def __init__(
        self, sequences: Sequence[Slots], starts: Sequence[int], windows: set[int | None], lookahead: Lookahead = None
    ) -> None:
        self._by_window = {window: _plan_for_kernel(sequences, starts, window, lookahead) for window in windows}

    def __call__(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        return self._by_window[window](query, cache)


def _plan_for_kernel(
    sequences: Sequence[Slots], starts: Sequence[int], window: int | None, lookahead: Lookahead
) -> CacheAttention:
    blocks, own_keys, decoding, at = list[Block](), list[Block](), [], 0
    for slots, start in zip(sequences, starts, strict=True):
        if len(slots) - start == 1 and not window:
            decoding.append((at, slots))
        else:
            blocks += _causal_blocks(at, slots, start, window or len(slots), lookahead)
        at += len(slots) - start
    for places, members, shared in _sharing_runs(decoding):
        rests = [_open_block([place], slots[shared:]) for place, slots in zip(places, members, strict=True)]
        if shared:
            firsts = range(0, len(places), BLOCK_TOKENS)
            blocks += [_open_block(places[first : first + BLOCK_TOKENS], members[0][:shared]) for first in firsts]
            own_keys += rests
        else:
            blocks += rests
    return CacheAttention(blocks, own_keys)


def _causal_blocks(at: int, slots: Slots, start: int, window: int, lookahead: Lookahead) -> Iterator[Block]:
    """For a sequence's tokens from `start` on, the first of which is at `at` in the pass."""
    for first in range(start, len(slots), BLOCK_TOKENS):
        positions = np.arange(first, min(first + BLOCK_TOKENS, len(slots)))
        places = positions - start + at
        newest = positions if lookahead is None else positions + lookahead[places]
        keys = np.arange(max(0, first + 1 - window), newest[-1] + 1)
        yield Block(places, slots[keys], (keys <= newest[:, None]) & (positions[:, None] - keys < window))


def _open_block(places: Sequence[int], slots: Slots) -> Block:
    """Every token sees every key."""
    return Block(np.array(places), slots, np.ones((len(places), len(slots)), bool))


class GroupedAttention:
    """Gathers keys and values for groups of queries, and a shared prefix only once."""

    def __init__(
        self,
        sequences: Sequence[Slots],
        starts: Sequence[int],
        positions: Tensor,
        kv: Tensor,
        lookahead: Lookahead = None,
    ) -> None:
        newest = positions if lookahead is None else positions + torch.from_numpy(lookahead).to(positions)
        groups = plan_attention_groups(sequences, starts, lookahead)
        self._readers = [_Reader(group, positions, newest, kv) for group in groups]

    def __call__(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        output = cache.new_empty(query.shape)
        for reader in self._readers:
            output.index_copy_(1, reader.tokens, reader.attend(query, cache, window))
        return output


@dataclass(frozen=True, eq=False)
class AttentionGroup:
    """Queries that attend in one batched product. Each row's keys are the `shared` slots, followed by its `own`."""

    tokens: NDArray[np.int64]  # [rows, queries]: places in the pass
    shared: Slots
    own: Slots  # [rows, longest]; a short row repeats its last, which no position of it can see


class _Reader:
    """Computes one attention group's output from the cache. It keeps the indices and masks that all layers share."""

    def __init__(self, group: AttentionGroup, positions: Tensor, newest: Tensor, kv: Tensor) -> None:
        heads, device = kv.shape[3], kv.device
        places = torch.from_numpy(group.tokens).to(device)
        self.tokens, self._positions, self._newest = places.flatten(), positions[places], newest[places]
        self._shared_length = len(group.shared)
        # The rows to gather from a layer's cache, in the order [key or value, head, slot].
        offsets = torch.arange(2 * heads, device=device)[:, None]
        self._shared, self._own = (
            (torch.tensor(slots, device=device).flatten() * 2 * heads + offsets).flatten()
            for slots in (group.shared, group.own)
        )
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """Query heads that share a KV head are treated as extra queries of it, so that each key is read once."""
        (heads, _, group, dim), (rows, queries) = query.shape, self._positions.shape
        query, cache = query.index_select(1, self.tokens), cache.view(-1, dim)
        keys, values = cache.index_select(0, self._own).view(2, heads * rows, -1, dim)
        scores = torch.bmm(query.view(heads * rows, -1, dim), keys.float().mT).view(heads, rows * queries * group, -1)
        if split := self._shared_length:
            shared_keys, shared_values = cache.index_select(0, self._shared).view(2, heads, -1, dim)
            scores = torch.cat([torch.bmm(query.view(heads, -1, dim), shared_keys.float().mT), scores], -1)
        if window not in self._masks:
            first = 0 if window else int(self._positions.min())  # every query sees the keys before it
            seen = torch.arange(first, scores.shape[-1], device=query.device)
            is_too_old = self._positions.view(-1, 1, 1) - seen >= (window or scores.shape[-1])
            hidden = (seen > self._newest.view(-1, 1, 1)) | is_too_old
            self._masks[window] = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
        mask = self._masks[window]
        scores.view(heads, rows * queries, group, -1)[..., -mask.shape[-1] :].add_(mask)
        weights = scores.softmax(-1).to(values.dtype)
        output = torch.bmm(weights[..., split:].reshape(heads * rows, queries * group, -1), values).view(heads, -1, dim)
        if split:
            output += torch.bmm(weights[..., :split], shared_values)
        return output.view_as(query)


def plan_attention_groups(
    sequences: Sequence[Slots], starts: Sequence[int], lookahead: Lookahead = None
) -> list[AttentionGroup]:
    groups, decoding, at = [], [], 0
    for slots, start in zip(sequences, starts, strict=True):
        if len(slots) - start == 1:
            decoding.append((at, slots))
        else:
            for first in range(start, len(slots), _PREFILL_BLOCK):
                end = min(first + _PREFILL_BLOCK, len(slots))
                tokens = np.arange(first, end) + at - start
                seen = end if lookahead is None else end + lookahead[tokens[-1]]
                groups.append(AttentionGroup(tokens[None], slots[:0], slots[None, :seen]))
        at += len(slots) - start
    for places, members, shared in _sharing_runs(decoding):
        columns = np.arange(shared, max(map(len, members)))
        own = np.stack([slots.take(columns, mode="clip") for slots in members])
        groups.append(AttentionGroup(np.array(places)[:, None], members[0][:shared], own))
    return groups


def _sharing_runs(decoding: list[tuple[int, Slots]]) -> Iterator[tuple[Sequence[int], Sequence[Slots], int]]:
    """The places and slots of each run of decoding rows, and how many leading slots they share."""
    decoding = sorted(decoding, key=lambda row: row[1].astype(">u4").tobytes())  # so rows that share are neighbours
    for rows, shared in _decoding_runs([slots for _, slots in decoding]):
        places, members = zip(*decoding[rows], strict=True)
        yield places, members, shared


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
