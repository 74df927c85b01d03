"""Decides which samples go into which pack, and which packs to which rank. No token is copied for that."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from agl_ray.training.rl.packs import Pack, filler_pack, flat_pack, merge_turns, tree_pack
from agl_ray.training.rl.samples import Sample, tree_order


@dataclass(frozen=True)
class PackPlan:
    """A pack before it is built. It is small enough to send to every rank."""

    rows: list[list[int]]  # places among the samples. A tree has one row, and a filler has none
    width: int
    nodes: int  # tokens that are not padding
    targets: int
    is_tree: bool

    @property
    def size(self) -> int:
        return len(self.rows) * self.width

    def build(self, samples: Sequence[Sample]) -> Pack:
        rows = [[samples[place] for place in row] for row in self.rows]
        if not rows:
            return filler_pack(self.is_tree)
        return tree_pack(rows[0]) if self.is_tree else flat_pack(rows)


class Planner:
    """Sorts the samples once, and then cuts them into packs of any size."""

    def __init__(self, samples: Sequence[Sample], tree: bool) -> None:
        self._is_tree = tree
        if tree:
            leaves = tree_order(samples)
            self._items = [[leaf.place] for leaf in leaves]
            self._added = [samples[leaf.place].length - leaf.shared for leaf in leaves]
        else:
            self._items = sorted(merge_turns(samples), key=lambda row: -samples[row[-1]].length)
        self._lengths = [samples[item[-1]].length for item in self._items]
        self._targets = [sum(len(samples[place].call.output_ids) for place in item) for item in self._items]

    def plan(self, pack_tokens: int, ranks: int) -> list[list[PackPlan]]:
        """The packs of each rank. All ranks get equally many, because each FSDP pass is a collective.

        A tree that is split repeats its prefix. A sample longer than `pack_tokens` is never cut.
        """
        if not self._items:
            return [[] for _ in range(ranks)]
        packs = list(map(self._pack, _even_runs(self._lengths, self._growth, pack_tokens, ranks)))
        # Packs of like size run side by side, so no rank waits long for another.
        packs.sort(key=lambda pack: -pack.size)
        packs += [PackPlan([], 0, 0, 0, self._is_tree)] * (-len(packs) % ranks)
        return [packs[rank::ranks] for rank in range(ranks)]

    def _growth(self, first: int, index: int) -> int:
        return self._added[index] if self._is_tree else self._lengths[first]

    def _pack(self, run: slice) -> PackPlan:
        items, first, targets = self._items[run], self._lengths[run.start], sum(self._targets[run])
        if not self._is_tree:
            return PackPlan(items, first, sum(self._lengths[run]), targets, is_tree=False)
        nodes = first + sum(self._added[run][1:])
        return PackPlan([[place for (place,) in items]], nodes, nodes, targets, is_tree=True)


def _even_runs(sizes: list[int], growth: Callable[[int, int], int], limit: int, ranks: int) -> list[slice]:
    """Cuts the items into runs of even size: as few as `limit` allows, rounded up to a multiple of `ranks`.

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

    allowed = math.ceil(len(cut(limit)) / ranks) * ranks
    return cut(bisect.bisect_left(range(limit), True, key=lambda smaller: len(cut(smaller)) <= allowed))
