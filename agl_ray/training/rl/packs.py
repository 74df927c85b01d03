"""Lays calls out for forward passes, as prefix trees or padded rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from agl_ray.training.rl.samples import Floats, Sample, tree_order
from agl_ray.types.calls import Call

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Targets:
    """Arrays with one entry for each trained token. Two samples that share a node each have their own entry."""

    sources: Indices  # the node that predicts the token, counted along the pack's rows
    ids: Indices
    sampled_logprobs: Floats
    versions: NDArray[np.int32]  # of the weights that sampled it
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


def tree_pack(samples: Sequence[Sample]) -> Pack:
    leaves = [(samples[place], shared) for place, shared in tree_order(samples)]
    tokens, positions, sources = [], [], []
    subtree_end = np.zeros(sum(sample.length - shared for sample, shared in leaves), np.int64)
    path = np.zeros(max(sample.length for sample in samples), np.int64)  # the last leaf's nodes, up to `depth`
    depth = count = 0
    for sample, shared in leaves:
        subtree_end[path[shared:depth]] = count  # no later leaf is below these
        depth = sample.length
        path[shared:depth] = np.arange(count, count + depth - shared)
        count += depth - shared
        tokens.append(sample.inputs(shared))
        positions.append(np.arange(shared, depth))
        sources.append(path[sample.prompt_length - 1 : depth].copy())
    subtree_end[path[:depth]] = count
    row, targets = np.concatenate(tokens).astype(np.int64), _targets([sample for sample, _ in leaves], sources)
    return Pack(row[None], np.concatenate(positions)[None], subtree_end, targets, count)


def merge_turns(
    samples: Sequence[Sample], may_follow: Callable[[Sample, Sample], bool] = lambda *_: True
) -> list[list[int]]:
    """Groups the samples' places into rows. A row's samples are of one rollout, and each extends the one before."""
    rollouts = defaultdict(list)
    for place, sample in enumerate(samples):
        rollouts[sample.rollout_id].append(place)
    rows: list[list[int]] = []
    for _, places in sorted(rollouts.items()):
        last = None
        for leaf in tree_order([samples[place] for place in places]):
            sample = samples[places[leaf.place]]
            if not (last and leaf.shared == last.length and may_follow(last, sample)):
                rows.append([])
            rows[-1].append(places[leaf.place])
            last = sample
    return rows


def holds_whole_reply(before: Sample, sample: Sample) -> bool:
    """Whether two calls can share a row that has one target a position: the prompt must hold the reply before.

    Without this, a row would also join a repeated call, or one whose prompt dropped the end token.
    """
    return sample.prompt_length > before.length and sample.inputs(before.length)[0] == before.call.output_ids[-1]


def flat_pack(rows: Sequence[Sequence[Sample]]) -> Pack:
    """Packs rows with padding on the right, where no causal model can see it."""
    lengths = [row[-1].length for row in rows]
    width = max(lengths)
    tokens = np.stack([np.pad(row[-1].inputs(), (0, width - row[-1].length)) for row in rows]).astype(np.int64)
    samples = [sample for row in rows for sample in row]
    sources = [
        index * width + np.arange(sample.prompt_length - 1, sample.length)
        for index, row in enumerate(rows)
        for sample in row
    ]
    return Pack(tokens, np.tile(np.arange(width), (len(rows), 1)), None, _targets(samples, sources), sum(lengths))


def filler_pack(tree: bool) -> Pack:
    """A pack that runs the whole forward and backward pass, and adds nothing."""
    zeros = np.zeros(2, np.int32)
    sample = Sample("", Call(zeros, zeros[:1], np.zeros(1, np.float32), 1.0, 0, "stop"), 0.0, 0.0)
    return replace(tree_pack([sample]) if tree else flat_pack([[sample]]), nodes=0)


def pad_tree(pack: Pack, multiple: int) -> Pack:
    """Adds lone nodes, until the tree's size is a multiple of `multiple`."""
    assert pack.subtree_end is not None
    size = len(pack.subtree_end)
    padding = -size % multiple
    return replace(
        pack,
        tokens=np.pad(pack.tokens, ((0, 0), (0, padding))),
        positions=np.pad(pack.positions, ((0, 0), (0, padding))),
        subtree_end=np.concatenate([pack.subtree_end, np.arange(size, size + padding) + 1]),
    )


def _targets(samples: Sequence[Sample], sources: Sequence[Indices]) -> Targets:
    calls = [sample.call for sample in samples]
    lengths = [len(call.output_ids) for call in calls]

    def each_token(read: Callable[[Sample], float | Floats]) -> Floats:
        spread = [np.broadcast_to(read(sample), length) for sample, length in zip(samples, lengths, strict=True)]
        return np.concatenate(spread).astype(np.float32)

    return Targets(
        sources=np.concatenate(sources),
        ids=np.concatenate([call.output_ids for call in calls]).astype(np.int64),
        sampled_logprobs=np.concatenate([call.logprobs for call in calls]),
        versions=np.concatenate([call.versions for call in calls]),
        temperatures=each_token(lambda sample: sample.call.temperature or 1.0),  # greedy logprobs are taken at 1
        advantages=each_token(attrgetter("advantage")),
        weights=each_token(attrgetter("weight")),
        old_logprobs=each_token(lambda each: each.call.logprobs if each.old_logprobs is None else each.old_logprobs),
        old_values=each_token(attrgetter("old_values")),
        returns=each_token(attrgetter("returns")),
        owners=np.repeat(np.arange(len(samples)), lengths),
        samples=samples,
    )
