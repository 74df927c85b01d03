"""Splits a step's samples into packs, and the packs among ranks. Every rank computes the same plan."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from agl_ray.rl.packs import Pack, Sample, flat_pack, merge_turns, tree_order, tree_pack
from agl_ray.types.training import Call, shared_length


def plan_packs(samples: Sequence[Sample], *, tree: bool, pack_tokens: int, ranks: int) -> list[list[Pack]]:
    """The packs of each rank. All ranks get equally many, because each FSDP pass is a collective.

    A tree that is split repeats its prefix. A sample longer than `pack_tokens` is never cut.
    """
    if not samples:
        return [[] for _ in range(ranks)]
    if tree:
        leaves = tree_order(samples)
        lengths = [len(leaf.inputs) for leaf in leaves]
        added = [lengths[0], *(len(b.inputs) - shared_length(a.inputs, b.inputs) for a, b in pairwise(leaves))]
        runs = _even_runs(lengths, lambda first, index: added[index], pack_tokens, ranks)
        packs = [tree_pack(leaves[run]) for run in runs]
    else:
        rows = sorted(merge_turns(samples), key=lambda row: -len(row[-1].inputs))
        widths = [len(row[-1].inputs) for row in rows]
        packs = [flat_pack(rows[run]) for run in _even_runs(widths, lambda first, _: widths[first], pack_tokens, ranks)]
    # Packs of like size run side by side, so no rank waits long for another.
    packs.sort(key=lambda pack: -pack.tokens.size)
    packs += [_filler(tree)] * (-len(packs) % ranks)
    return [packs[rank::ranks] for rank in range(ranks)]


def _even_runs(sizes: list[int], growth: Callable[[int, int], int], limit: int, ranks: int) -> list[slice]:
    """As few runs of neighbours as `limit` allows, rounded up to a multiple of `ranks`, and as even as can be.

    A run that begins at `first` has the size `sizes[first]`, and item `index` adds `growth(first, index)` to it.
    """

    def cut(limit: int) -> list[slice]:
        starts, size = [0], sizes[0]
        for index in range(1, len(sizes)):
            added = growth(starts[-1], index)
            size += added
            if added and size > max(limit, sizes[index]):  # a run of its own would be no smaller
                starts.append(index)
                size = sizes[index]
        return [slice(start, end) for start, end in pairwise([*starts, len(sizes)])]

    allowed = -(-len(cut(limit)) // ranks) * ranks
    return cut(bisect.bisect_left(range(limit), True, key=lambda smaller: len(cut(smaller)) <= allowed))


def _filler(tree: bool) -> Pack:
    """A pack that runs the whole forward and backward pass, and adds nothing."""
    zeros = np.zeros(2, np.int32)
    sample = Sample("", Call(zeros, zeros[:1], np.zeros(1, np.float32), 1.0, 0, "stop"), 0.0, 0.0)
    return replace(tree_pack([sample]) if tree else flat_pack([[sample]]), nodes=0)
