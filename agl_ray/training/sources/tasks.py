"""Which tasks a step trains on. It depends only on the step and the seed, so a resume needs no cursor."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agl_ray.types import Dataset


def tasks_of_step(tasks: Dataset[Any], step: int, batch_size: int, seed: int | None) -> list[Any]:
    """Steps count from 1. Each epoch takes every task once, in a new order; a batch may span two epochs.

    Without a seed, the order is the given one.
    """
    places = (divmod(place, len(tasks)) for place in range((step - 1) * batch_size, step * batch_size))
    return [tasks[index if seed is None else int(_shuffle(len(tasks), seed, epoch)[index])] for epoch, index in places]


def refill_tasks(tasks: Dataset[Any], step: int, had: int, count: int, seed: int) -> list[Any]:
    """More tasks for a step that has had `had`. They are drawn at random, so that later steps keep theirs."""
    return [tasks[int(index)] for index in np.random.RandomState([seed, step, had]).randint(len(tasks), size=count)]


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState, because its stream is frozen across numpy releases.
    return np.random.RandomState([seed, epoch]).permutation(count)
