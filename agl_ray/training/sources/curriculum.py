"""Draws tasks by how much the rewards of their groups still differ, since a group of equal rewards teaches nothing."""

import hashlib
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from agl_ray.config.sources import DrawnTask, TaskSet
from agl_ray.types.training import Group, differ, scored

FILE = "curriculum.json"  # in each checkpoint
# The chance that a task keeps the place that the usual order gives it.
_KEEPS_IF_NEW, _KEEPS_IF_SETTLED = 0.5, 0.1
_MOST_OFTEN = 0.3  # the share of steps in which one task may be chosen. A model learns a few tasks by heart
_SETTLED_AFTER = 2  # groups of equal rewards in a row, for a task whose rewards have differed


class Curriculum:
    """It edits the usual order, so each task still has a chance in every epoch, and each source keeps its share."""

    def __init__(self, sources: Sequence[TaskSet], seed: int, checkpoint: Path | None) -> None:
        self._sources, self._seed = {source.name or "": source for source in sources}, seed
        # By source and task: the standard deviations of its last groups. A settled task has none.
        self._spreads: dict[str, dict[int, list[float]]] = defaultdict(dict)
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
        moved = {}
        if any(self._digest(source, index) != digest for index, digest, _ in saved):  # a program shuffled its tasks
            moved = {self._digest(source, index): index for index in range(len(self._sources[source].tasks))}
        self._spreads[source] = {moved.get(digest, index): spreads for index, digest, spreads in saved}

    def _digest(self, source: str, index: int) -> str:
        if (source, index) not in self._digests:
            text = json.dumps(self._sources[source].tasks[index], sort_keys=True)
            self._digests[source, index] = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        return self._digests[source, index]

    def edit(self, usual: Sequence[DrawnTask], step: int) -> list[DrawnTask]:
        """Gives places to tasks whose rewards differ, as long as there are any that the batch lacks."""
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
        for each in usual:
            name = each.source or ""
            spreads, others = self._spreads[name].get(each.index), lively[name]
            keeps = _KEEPS_IF_NEW if spreads is None else 1.0 if spreads else _KEEPS_IF_SETTLED
            index = each.index
            if chance.random() >= keeps and others:
                (index,) = chance.choices(list(others), list(others.values()))
                del others[index]
            chosen.append(index)
        return chosen

    def learn_from(self, groups: Sequence[Group]) -> None:
        for group in groups:
            rewards = [each.reward or 0.0 for each in scored(group)]
            if group.task_index is not None and len(rewards) > 1:
                tasks, spread = self._spreads[group.source or ""], statistics.stdev(rewards) * differ(rewards)
                recent = [*tasks.get(group.task_index, []), spread][-_SETTLED_AFTER:]
                tasks[group.task_index] = recent if any(recent) else []

    def counts(self) -> dict[str, float]:
        seen = [spreads for tasks in self._spreads.values() for spreads in tasks.values()]
        return {"curriculum/differing": sum(map(bool, seen)), "curriculum/settled": sum(not each for each in seen)}

    def _lively(self, source: str) -> dict[int, float]:
        return {index: statistics.fmean(spreads) for index, spreads in sorted(self._spreads[source].items()) if spreads}
