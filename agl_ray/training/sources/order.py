"""The order in which a run meets its tasks. It depends only on the seed, so a resume needs no cursor."""

import functools
import heapq
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agl_ray.config.schema import MAX_SOURCES
from agl_ray.config.sources import DrawnTask, TaskSet, sources_of
from agl_ray.types import Dataset

_HALF = Fraction(1, 2)


def tasks_of_step(tasks: Dataset[Any], step: int, batch_size: int, seed: int | None) -> list[DrawnTask]:
    """Steps count from 1. The sources take turns by their weights, and each goes through epochs of its own.

    An epoch takes every task of the source once, in a new order. Without a seed, that is the given order.
    """
    sources = sources_of(tasks)
    turns = _turns([Fraction(str(source.weight)) for source in sources], (step - 1) * batch_size)
    return [_task_at(sources[which], place, seed) for which, place in islice(turns, batch_size)]


def refill_tasks(tasks: Dataset[Any], step: int, had: int, count: int, seed: int) -> list[DrawnTask]:
    """More tasks for a step that has had `had`. They are drawn at random, so that later steps keep theirs."""
    random, sources = np.random.RandomState([seed, step, had]), sources_of(tasks)
    weights = np.array([source.weight for source in sources])
    chosen = random.choice(len(sources), count, p=weights / weights.sum()) if sources[1:] else [0] * count
    return [sources[which].task_at(int(random.randint(len(sources[which].tasks)))) for which in chosen]


def _turns(weights: Sequence[Fraction], first: int) -> Iterator[tuple[int, int]]:
    """From the turn `first` on: whose turn it is, and how many turns that source has had.

    A source's turn number k is due at the time (k + 1/2) / weight, which is Sainte-Laguë's way to share out seats.
    """
    time = max(0, first - len(weights)) / sum(weights)  # no later than the turn `first`
    counts = [math.floor(time * weight + _HALF) for weight in weights]
    due = sorted(((count + _HALF) / weights[which], which, count) for which, count in enumerate(counts))
    turn = sum(counts)
    while True:
        when, which, count = due[0]
        heapq.heapreplace(due, (when + 1 / weights[which], which, count + 1))
        if turn >= first:
            yield which, count
        turn += 1


def _task_at(source: TaskSet, place: int, seed: int | None) -> DrawnTask:
    epoch, index = divmod(place, len(source.tasks))
    if seed is not None:
        index = int(_shuffler(len(source.tasks), seed, source.name)(epoch)[index])
    return source.task_at(index)


@functools.lru_cache(maxsize=MAX_SOURCES)
def _shuffler(count: int, seed: int, source: str | None) -> Callable[[int], NDArray[np.int64]]:
    """Gives the order of each epoch, and remembers the last two."""
    name = [zlib.crc32(source.encode())] if source else []
    # RandomState, because its stream is frozen across numpy releases.
    return functools.lru_cache(2)(lambda epoch: np.random.RandomState([seed, epoch, *name]).permutation(count))
