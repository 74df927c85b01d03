"""Compares two validations, task by task."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agl_ray.runs import scores
from agl_ray.runs.intervals import Difference, paired_difference, task_weights
from agl_ray.store import LightningStore
from agl_ray.types import RolloutMode
from agl_ray.types.rollouts import STEP_KEYS
from agl_ray.types.training import Group, Metrics, Outcome

Batch = list[tuple[Any, Group]]  # each group after its task


@dataclass(frozen=True)
class Pair:
    """The measured tries at one task, on both sides."""

    task: Any
    source: str | None
    a: list[Outcome]
    b: list[Outcome]


@dataclass(frozen=True)
class Means:
    """Two means over the same tasks, and B less A."""

    a: float
    b: float
    tasks: int
    difference: Difference

    @classmethod
    def of(cls, values: Sequence[tuple[float, float]], weights: Sequence[float] | None = None) -> "Means":
        a, b = zip(*values, strict=True)
        means = (statistics.fmean(side, weights) for side in (a, b))
        return cls(next(means), next(means), len(values), paired_difference(a, b, weights))


@dataclass(frozen=True)
class Comparison:
    """B against A, on the tasks that both have a score for."""

    pairs: list[Pair]
    floor: scores.Floor  # what a failure counts as, on both sides
    source_weights: Mapping[str, float]
    only_in_a: int
    only_in_b: int

    def rewards(self, pair: Pair) -> tuple[float, float]:
        a, b = (statistics.fmean(scores.rewards_of(tries, self.floor)) for tries in (pair.a, pair.b))
        return a, b

    def overall(self) -> Means:
        weights = task_weights([pair.source for pair in self.pairs], self.source_weights)
        return Means.of(list(map(self.rewards, self.pairs)), weights)

    def by_source(self) -> dict[str, Means]:
        names = sorted({pair.source for pair in self.pairs if pair.source})
        return {name: Means.of([self.rewards(pair) for pair in self.pairs if pair.source == name]) for name in names}

    def by_part(self) -> dict[str, Means]:
        """Each over the tasks for which both sides report that part."""
        values = defaultdict(list)
        for pair in self.pairs:
            a, b = _part_means(pair.a), _part_means(pair.b)
            for name in a.keys() & b.keys():
                values[name].append((a[name], b[name]))
        return {name: Means.of(values[name]) for name in sorted(values)}

    def as_metrics(self, mode: str) -> Metrics:
        named = {mode: self.overall()} | {f"{mode}/sources/{name}": each for name, each in self.by_source().items()}
        metrics: Metrics = {}
        for prefix, means in named.items():
            metrics |= scores.with_interval(f"{prefix}/change", means.difference.mean, means.difference.interval)
        return metrics


async def read_batch(store: LightningStore, run_id: str, step: int, mode: RolloutMode) -> Batch:
    groups, tasks = await store.get_groups(run_id, step, mode), await store.get_batch_tasks(run_id, step, mode)
    return [(tasks[group.group_id], group) for group in groups if group.group_id in tasks]


def one_group_per_task(batch: Batch) -> list[Group]:
    """A swarm's evaluation has a group for each episode."""
    groups: dict[object, Group] = {}
    for task, group in batch:
        groups.setdefault(_key(task, group, set()), replace(group, outcomes=[])).outcomes.extend(group.outcomes)
    return list(groups.values())


def compare_batches(a: Batch, b: Batch, floor: scores.Floor, source_weights: Mapping[str, float]) -> Comparison | None:
    """None if they have no task in common. Tasks pair by their content, and by source if both sides have the same."""
    sources_a, sources_b = ({group.source for _, group in batch} for batch in (a, b))
    shared = sources_a & sources_b
    tries_a, tries_b = _tries_by_task(a, shared), _tries_by_task(b, shared)
    sources = {_key(task, group, shared): group.source for task, group in (*a, *b) if group.source}
    tasks = {_key(task, group, shared): task for task, group in b}
    pairs = [Pair(tasks[key], sources.get(key), tries_a[key], tries_b[key]) for key in tries_b if key in tries_a]
    only_in = len(tries_a) - len(pairs), len(tries_b) - len(pairs)
    return Comparison(pairs, floor, source_weights, *only_in) if pairs else None


def _tries_by_task(batch: Batch, shared_sources: set[str | None]) -> dict[tuple[str | None, str], list[Outcome]]:
    """A task that is there twice counts as one, with the tries of both."""
    tries = defaultdict(list)
    for task, group in batch:
        for outcome in filter(scores.is_measured, group.outcomes):
            tries[_key(task, group, shared_sources)].append(outcome)
    return dict(tries)


def _key(task: Any, group: Group, shared_sources: set[str | None]) -> tuple[str | None, str]:
    own = {key: each for key, each in task.items() if not _is_added(key, each)} if isinstance(task, dict) else task
    return group.source if group.source in shared_sources else None, json.dumps(own or task, sort_keys=True)


def _is_added(key: str, value: Any) -> bool:
    """An algorithm may add the step to a task, and VERL adds its place."""
    return key in STEP_KEYS or (key == "data_id" and bool(re.fullmatch(r"val-\d+", str(value))))


def _part_means(tries: Sequence[Outcome]) -> dict[str, float]:
    names = {name for each in tries for name in each.parts}
    return {name: statistics.fmean(each.parts[name] for each in tries if name in each.parts) for name in names}
