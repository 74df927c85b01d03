"""The tasks of a Tinker program."""

import random
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import chz

from agl_ray.config.tasks import check_tasks, load_tasks
from agl_ray.types import InputError

T = TypeVar("T")


@chz.chz
class AGLDatasetBuilder(Generic[T]):
    """Says where the tasks come from, and how they are batched."""

    batch_size: int
    n_epochs: int = 1
    train_file: str | None = None
    val_file: str | None = None
    train_dataset: Sequence[Any] | None = None
    val_dataset: Sequence[Any] | None = None
    train_val_split: float = 0.7
    shuffle: bool = True
    group_size: int = 4
    seed: int = 42


def choose_tasks(builder: AGLDatasetBuilder[Any], train: Any, val: Any) -> tuple[Any, Any]:
    """A file wins over a data set, and the Trainer's data set over the builder's."""

    def choose(key: str, file: str | None, *datasets: Any) -> Any:
        return load_tasks(key, str(file)) if file else next((each for each in datasets if each is not None), None)

    train = choose("data.train", builder.train_file, train, builder.train_dataset)
    val = choose("data.val", builder.val_file, val, builder.val_dataset)
    if train is None:
        raise InputError(
            "dataset_builder: there are no tasks. Set its train_file or train_dataset, or pass them to fit."
        )
    check_tasks("data.train", train)
    if val is None:
        if not 0 < builder.train_val_split <= 1:
            raise InputError(f"train_val_split: {builder.train_val_split} is not a share above 0 and up to 1.")
        tasks = [train[index] for index in range(len(train))]
        random.Random(builder.seed).shuffle(tasks)
        cut = int(len(tasks) * builder.train_val_split)
        train, val = tasks[:cut], tasks[cut:] or None
    if len(train) < builder.batch_size:
        raise InputError(f"batch_size: {builder.batch_size} is more than the {len(train)} training tasks. Lower it.")
    return train, val
