"""Lays calls out for forward passes, as prefix trees or padded rows, and splits those packs among the ranks."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from agl_ray.types.calls import Call, Ids, shared_length
from agl_ray.types.training import Credit, Trajectory

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Sample:
    """A call to train on. An array has an entry for each of its output tokens."""

    rollout_id: str
    call: Call
    advantage: float | Floats
    weight: float
    old_logprobs: Floats | None = None  # what the ratio is taken against, if not the sampler's
    old_values: float | Floats = 0.0
    returns: float | Floats = 0.0

    @cached_property
    def inputs(self) -> Ids:
        """The tokens to compute. The last one predicts nothing, so it is only a target."""
        return np.concatenate([self.call.prompt_ids, self.call.output_ids[:-1]])


@dataclass(frozen=True, eq=False)
class Targets:
    """Arrays with one entry for each trained token. Two samples that share a node each have their own entry."""

    sources: Indices  # the node that predicts the token, counted along the pack's rows
    ids: Indices
    sampled_logprobs: Floats
    temperatures: Floats
    advantages: Floats
    weights: Floats
    old_logprobs: Floats
    old_values: Floats
    returns: Floats
    owners: Indices  # the token's place in `samples`
    samples: Sequence[Sample]


@dataclass(frozen=True, eq=False)
class Pack:
    """One forward pass's input. A tree is one depth-first row, where node q sees k if k <= q < subtree_end[k]."""

    tokens: Indices  # [rows, width]
    positions: Indices  # [rows, width]; a node's depth
    subtree_end: Indices | None  # [width]; None for plain causal rows
    targets: Targets
    nodes: int  # tokens that are not padding


def samples_of(trajectories: Mapping[str, Trajectory], credits: Mapping[str, Credit]) -> list[Sample]:
    samples = []
    for name, credit in credits.items():
        calls = trajectories[name].calls
        each = credit.advantage if isinstance(credit.advantage, tuple) else [credit.advantage] * len(calls)
        samples += [Sample(name, call, advantage, credit.weight) for call, advantage in zip(calls, each, strict=True)]
    return samples


def tree_order(samples: Sequence[Sample]) -> list[Sample]:
    """Sorts samples by their tokens, which makes them the leaves of their prefix tree from left to right."""
    return sorted(samples, key=lambda sample: sample.inputs.astype(">u4").tobytes())


def tree_pack(samples: Sequence[Sample]) -> Pack:
    samples = tree_order(samples)
    tokens, positions, paths = [], [], []
    subtree_end = np.zeros(sum(len(sample.inputs) for sample in samples), np.int64)
    previous, path, count = np.empty(0, np.int32), np.empty(0, np.int64), 0
    for sample in samples:
        shared = shared_length(previous, sample.inputs)
        added = len(sample.inputs) - shared
        path = np.concatenate([path[:shared], np.arange(count, count + added)])
        count += added
        subtree_end[path] = count
        tokens.append(sample.inputs[shared:])
        positions.append(np.arange(shared, shared + added))
        paths.append(path)
        previous = sample.inputs
    row = np.concatenate(tokens).astype(np.int64)
    return Pack(row[None], np.concatenate(positions)[None], subtree_end[:count], _targets(samples, paths), count)


def extends(last: Sample, sample: Sample) -> bool:
    return last.rollout_id == sample.rollout_id and shared_length(last.inputs, sample.inputs) == len(last.inputs)


def merge_turns(samples: Sequence[Sample], follows: Callable[[Sample, Sample], bool] = extends) -> list[list[Sample]]:
    """Groups samples into rows for flat packs. A row's samples are of one rollout, and each extends the one before."""
    rows: list[list[Sample]] = []
    for sample in sorted(tree_order(samples), key=lambda sample: sample.rollout_id):
        if rows and follows(rows[-1][-1], sample):
            rows[-1].append(sample)
        else:
            rows.append([sample])
    return rows


def flat_pack(rows: Sequence[Sequence[Sample]]) -> Pack:
    """Packs rows with padding on the right, where no causal model can see it."""
    lengths = [len(row[-1].inputs) for row in rows]
    width = max(lengths)
    tokens = np.stack([np.pad(row[-1].inputs, (0, width - len(row[-1].inputs))) for row in rows]).astype(np.int64)
    samples = [sample for row in rows for sample in row]
    paths = [index * width + np.arange(len(sample.inputs)) for index, row in enumerate(rows) for sample in row]
    return Pack(tokens, np.tile(np.arange(width), (len(rows), 1)), None, _targets(samples, paths), sum(lengths))


def _targets(samples: Sequence[Sample], paths: Sequence[Indices]) -> Targets:
    calls = [sample.call for sample in samples]
    lengths = [len(call.output_ids) for call in calls]

    def each_token(read: Callable[[Sample], float | Floats]) -> Floats:
        spread = [np.broadcast_to(read(sample), length) for sample, length in zip(samples, lengths, strict=True)]
        return np.concatenate(spread).astype(np.float32)

    return Targets(
        sources=np.concatenate([path[len(call.prompt_ids) - 1 :] for call, path in zip(calls, paths, strict=True)]),
        ids=np.concatenate([call.output_ids for call in calls]).astype(np.int64),
        sampled_logprobs=np.concatenate([call.logprobs for call in calls]),
        temperatures=each_token(lambda sample: sample.call.temperature or 1.0),  # greedy logprobs are taken at 1
        advantages=each_token(attrgetter("advantage")),
        weights=each_token(attrgetter("weight")),
        old_logprobs=each_token(lambda each: each.call.logprobs if each.old_logprobs is None else each.old_logprobs),
        old_values=each_token(attrgetter("old_values")),
        returns=each_token(attrgetter("returns")),
        owners=np.repeat(np.arange(len(samples)), lengths),
        samples=samples,
    )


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


def _filler(tree: bool) -> Pack:
    """A pack that runs the whole forward and backward pass, and adds nothing."""
    zeros = np.zeros(2, np.int32)
    sample = Sample("", Call(zeros, zeros[:1], np.zeros(1, np.float32), 1.0, 0, "stop"), 0.0, 0.0)
    return replace(tree_pack([sample]) if tree else flat_pack([[sample]]), nodes=0)
