"""Named sources of tasks. A plain data set counts as one source without a name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agl_ray.config.schema import SourceConfig
from agl_ray.config.tasks import Joined, check_tasks, load_tasks
from agl_ray.types import Dataset

FIRST_HELD_OUT_SEED = 10**9


@dataclass(frozen=True)
class TaskSet:
    """The tasks of one source."""

    name: str | None
    tasks: Dataset[Any]
    weight: float = 1.0

    def task_at(self, index: int) -> "DrawnTask":
        return DrawnTask(self.tasks[index], self.name, index)

    def key_under(self, key: str) -> str:
        return f"{key}.{self.name}" if self.name else key


@dataclass(frozen=True)
class DrawnTask:
    """A task, and the name of the source that it is from."""

    task: Any
    source: str | None
    index: int  # its place there


class Mix(Joined):
    """The tasks of several sources, as one data set."""

    def __init__(self, sources: Sequence[TaskSet]) -> None:
        self.sources = sorted(sources, key=lambda source: source.name or "")  # the config's order does not matter
        super().__init__([source.tasks for source in self.sources])


def load_data(key: str, given: str | Mapping[str, SourceConfig]) -> Dataset[Any]:
    """The tasks that the config key `key` names."""
    if isinstance(given, str):
        return load_tasks(key, given)
    return Mix([TaskSet(name, _tasks_of(f"{key}.{name}", each), each.weight or 1) for name, each in given.items()])


def _tasks_of(key: str, source: SourceConfig) -> Dataset[Any]:
    if source.seeds is None:
        return load_tasks(key, str(source.path))
    first = 0 if key.startswith("data.train.") else FIRST_HELD_OUT_SEED
    return [{"seed": seed} for seed in range(first, first + source.seeds)]


def sources_of(tasks: Dataset[Any]) -> list[TaskSet]:
    return tasks.sources if isinstance(tasks, Mix) else [TaskSet(None, tasks)]


def check_sources(key: str, tasks: Any, check_more: Callable[[Any], object] | None = None) -> None:
    for source in sources_of(tasks):
        check_tasks(source.key_under(key), source.tasks, check_more)


def every_task(tasks: Dataset[Any], limit: int | None = None) -> list[DrawnTask]:
    """`limit` applies to each source."""
    return [source.task_at(index) for source in sources_of(tasks) for index in range(len(source.tasks))[:limit]]
