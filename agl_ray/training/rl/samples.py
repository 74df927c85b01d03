"""The calls to train on, and their order in a prefix tree. Time and memory are linear in distinct tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agl_ray.types.calls import Call, Ids, shared_length
from agl_ray.types.images import ImagesById
from agl_ray.types.training import Credit, Trajectory

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first `length` tokens of an earlier call's prompt and output. That call may have a prefix of its own."""

    call: Call
    before: "Prefix | None"
    length: int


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
    prefix: Prefix | None = None  # what comes before `call.prompt_ids`
    images: ImagesById = field(default_factory=dict)  # those of its rollout

    @property
    def prompt_length(self) -> int:
        return (self.prefix.length if self.prefix else 0) + len(self.call.prompt_ids)

    @property
    def length(self) -> int:
        """Of the tokens to compute. The last one predicts nothing, so it is only a target."""
        return self.prompt_length + len(self.call.output_ids) - 1

    def inputs(self, start: int = 0) -> Ids:
        """The tokens to compute, from `start` on."""
        pieces, end = [np.empty(0, np.int32)], self.length
        part: Prefix | None = Prefix(self.call, self.prefix, end)
        while part and end > start:
            offset = part.before.length if part.before else 0
            if end > offset:
                own = np.concatenate([part.call.prompt_ids, part.call.output_ids])
                pieces.append(own[max(0, start - offset) : end - offset])
            part, end = part.before, min(end, offset)
        return np.concatenate(pieces[::-1])


def samples_of(trajectories: Mapping[str, Trajectory], credits: Mapping[str, Credit]) -> list[Sample]:
    samples = []
    for name, credit in credits.items():
        trajectory, own = trajectories[name], list[Sample]()
        each = credit.advantage if isinstance(credit.advantage, tuple) else [credit.advantage] * len(trajectory.calls)
        for place, (call, advantage) in enumerate(zip(trajectory.calls, each, strict=True)):
            earlier, length = trajectory.prefixes.get(place, (0, 0))
            prefix = Prefix(own[earlier].call, own[earlier].prefix, length) if length else None
            own.append(Sample(name, call, advantage, credit.weight, prefix=prefix, images=trajectory.images))
        samples += own
    return samples


class Leaf(NamedTuple):
    """A sample in tree order."""

    place: int  # among the samples
    shared: int  # how many of its tokens the leaf before it has too


def tree_order(samples: Sequence[Sample]) -> list[Leaf]:
    """The samples sorted by their tokens, which makes them the leaves of their prefix tree from left to right."""
    tree = _Tree()
    for place, sample in enumerate(samples):
        tree.end_of(sample.call, sample.prefix).at_depth(sample.length).places.append(place)
    return list(tree.leaves())


@dataclass(eq=False, slots=True)
class _Branch:
    """A run of tokens that has no fork."""

    parent: "_Branch | None"
    start: int
    tokens: Ids
    children: dict[int, "_Branch"] = field(default_factory=dict)  # by their first token
    places: list[int] = field(default_factory=list)  # of the samples that end where it ends

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def at_depth(self, depth: int) -> "_Branch":
        """The branch above this one that ends after `depth` tokens. If need be, one is cut in two there."""
        lower = self
        while lower.parent and lower.start >= depth:
            lower = lower.parent
        if lower.end == depth:
            return lower
        assert lower.parent
        upper = _Branch(lower.parent, lower.start, lower.tokens[: depth - lower.start])
        lower.parent.children[int(upper.tokens[0])] = upper
        lower.parent, lower.start, lower.tokens = upper, depth, lower.tokens[depth - lower.start :]
        upper.children[int(lower.tokens[0])] = lower
        return upper

    def extended(self, tokens: Ids) -> "_Branch":
        """The branch that ends with `tokens` after this one."""
        branch = self
        while len(tokens):
            if (child := branch.children.get(int(tokens[0]))) is None:
                child = branch.children[int(tokens[0])] = _Branch(branch, branch.end, tokens)
                return child
            shared = shared_length(child.tokens, tokens)
            branch, tokens = child.at_depth(child.start + shared), tokens[shared:]
        return branch


class _Tree:
    """A radix tree. A call is added from where its prefix ends, so shared history is never read again."""

    def __init__(self) -> None:
        self._root = _Branch(None, 0, np.empty(0, np.int32))
        self._ends: dict[Call, _Branch] = {}

    def end_of(self, call: Call, prefix: Prefix | None) -> _Branch:
        missing = [(call, prefix)]
        while (before := missing[-1][1]) and before.call not in self._ends:
            missing.append((before.call, before.before))
        for each, before in reversed(missing):
            start = self._ends[before.call].at_depth(before.length) if before else self._root
            self._ends[each] = start.extended(each.prompt_ids).extended(each.output_ids)
        return self._ends[call]

    def leaves(self) -> Iterator[Leaf]:
        pending, shared = [self._root], 0
        while pending:
            branch = pending.pop()
            shared = min(shared, branch.start)
            for place in branch.places:
                yield Leaf(place, shared)
                shared = branch.end
            pending += [branch.children[token] for token in sorted(branch.children, reverse=True)]
