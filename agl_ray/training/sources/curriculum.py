"""Draws tasks by how much the rewards of their groups still differ, since a group of equal rewards teaches nothing."""

import hashlib
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from agl_ray.config.sources import DrawnTask, TaskSet
from agl_ray.training.sources.resemblance import Resemblance
from agl_ray.types.training import Group, differ, scored

FILE = "curriculum.json"  # in each checkpoint
# The chance that a task keeps the place that the usual order gives it.
_KEEPS_IF_NEW, _KEEPS_IF_SETTLED = 0.25, 0.1
_MOST_OFTEN = 0.3  # the share of steps in which one task may be chosen. A model learns a few tasks by heart
_LOOKS = 16  # the tasks that are drawn to find one promising untried task
CLEAR_PROMISE = 4.0  # in standard deviations. Among hundreds of words, some reach 3 by chance
_SETTLED_AFTER = 2  # groups of equal rewards in a row, for a task whose rewards have differed


class Curriculum:
    """It edits the usual order, so each task still has a chance in every epoch, and each source keeps its share."""

    def __init__(self, sources: Sequence[TaskSet], seed: int, checkpoint: Path | None) -> None:
        self._sources, self._seed = {source.name or "": source for source in sources}, seed
        # By source and task: the standard deviations of its last groups. A settled task has none.
        self._spreads: dict[str, dict[int, list[float]]] = defaultdict(dict)
        self._resemblance: dict[str, Resemblance] = defaultdict(Resemblance)
        self._digests: dict[tuple[str, int], str] = {}
        self._chosen: dict[int, list[int]] = {}  # by step, so that a stale group's task is drawn again
        if checkpoint and (checkpoint / FILE).exists():
            for name, tasks in json.loads((checkpoint / FILE).read_text()).items():
                self._load(name, tasks)

    def dumps(self) -> str:
        """By source, a list with each task's index, digest and standard deviations."""
        saved = {
            name: [(index, self._digest(name, index), spreads) for index, spreads in tasks.items()]
            for name, tasks in self._spreads.items()
        }
        return json.dumps(saved)

    def _load(self, source: str, saved: list[tuple[int, str, list[float]]]) -> None:
        count = len(self._sources[source].tasks)
        if any(index >= count or self._digest(source, index) != digest for index, digest, _ in saved):
            places = {self._digest(source, index): index for index in range(count)}  # a program shuffled its tasks
            saved = [(places[digest], digest, spreads) for _, digest, spreads in saved if digest in places]
        for index, _, spreads in saved:
            self._record(source, index, spreads)

    def _record(self, source: str, index: int, spreads: list[float]) -> None:
        self._spreads[source][index] = spreads
        self._resemblance[source].record(index, self._sources[source].tasks[index], bool(spreads))

    def _digest(self, source: str, index: int) -> str:
        if (source, index) not in self._digests:
            text = json.dumps(self._sources[source].tasks[index], sort_keys=True)
            self._digests[source, index] = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        return self._digests[source, index]

    def edit(self, usual: Sequence[DrawnTask], step: int) -> list[DrawnTask]:
        """Gives places to tasks whose rewards differ, and to untried tasks that resemble those."""
        if step not in self._chosen:
            self._chosen[step] = self._choose(usual, step)
        pairs = zip(usual, self._chosen[step], strict=True)
        return [self._sources[each.source or ""].task_at(index) for each, index in pairs]

    def _choose(self, usual: Sequence[DrawnTask], step: int) -> list[int]:
        chance, chosen = random.Random(f"curriculum/{self._seed}/{step}"), []
        lively = {name: self._lively(name) for name in self._sources}
        for each in usual:
            lively[each.source or ""].pop(each.index, None)
        for tasks in lively.values():
            for index in [index for index in tasks if chance.random() >= _MOST_OFTEN]:
                del tasks[index]
        taken = {(each.source or "", each.index) for each in usual}
        for each in usual:
            name = each.source or ""
            spreads, others = self._spreads[name].get(each.index), lively[name]
            keeps = _KEEPS_IF_NEW if spreads is None else 1.0 if spreads else _KEEPS_IF_SETTLED
            index = each.index
            if chance.random() >= keeps:
                index, promise = self._most_promising(name, each.index, taken, chance)
                if others and promise < CLEAR_PROMISE:
                    (index,) = chance.choices(list(others), list(others.values()))
                    del others[index]
                taken.add((name, index))
            chosen.append(index)
        return chosen

    def _most_promising(
        self, source: str, usual: int, taken: set[tuple[str, int]], chance: random.Random
    ) -> tuple[int, float]:
        """Of the usual task and a few others, an untried one. The usual task wins a tie, and stays if all are tried."""
        tasks, tried = self._sources[source].tasks, self._spreads[source]
        drawn = [index for index in chance.choices(range(len(tasks)), k=_LOOKS) if (source, index) not in taken]
        untried = [index for index in (usual, *drawn) if index not in tried]
        promises = [(index, self._resemblance[source].promise(tasks[index])) for index in untried]
        return max(promises, key=lambda each: each[1], default=(usual, 0.0))

    def learn_from(self, groups: Sequence[Group]) -> None:
        for group in groups:
            rewards = [each.reward or 0.0 for each in scored(group)]
            if group.task_index is not None and len(rewards) > 1:
                source, spread = group.source or "", statistics.stdev(rewards) * differ(rewards)
                recent = [*self._spreads[source].get(group.task_index, []), spread][-_SETTLED_AFTER:]
                self._record(source, group.task_index, recent if any(recent) else [])

    def counts(self) -> dict[str, float]:
        seen = [spreads for tasks in self._spreads.values() for spreads in tasks.values()]
        return {"curriculum/differing": sum(map(bool, seen)), "curriculum/settled": sum(not each for each in seen)}

    def _lively(self, source: str) -> dict[int, float]:
        return {index: statistics.fmean(spreads) for index, spreads in sorted(self._spreads[source].items()) if spreads}
