"""Loads and checks the tasks that `data.train` and `data.val` name."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.arrow import read_hub
from agl_ray.config.task_files.kinds import read_file, read_folder, reader_of
from agl_ray.types import Dataset, InputError
from agl_ray.types.rollouts import encode_task

_CHECKED_AT_ONCE = 32
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
_SPLITS = {"data.train": ["train"], "data.val": ["validation", "val", "test"], "--tasks": ["test", "validation"]}


def load_tasks(key: str, source: str) -> Dataset[Any]:
    """The tasks of `source`. Errors name the config key `key`."""
    path = Path(source)
    try:
        if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return read_file(path)
        if os.path.isdir(source):  # noqa: PTH112
            return read_folder(path, _SPLITS[key])
        if not reader_of(path) and (hub := _HUB_NAME.fullmatch(source)):
            return read_hub(hub["name"], hub["subset"], hub["split"], _SPLITS[key])
        raise InputError(
            f"there is no file {source}, beside the config or in the working folder. "
            "Give the path of a task file, or a hub name such as openai/gsm8k:main."
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def check_tasks(key: str, tasks: Any, check_more: Callable[[Any], None] | None = None) -> None:
    """Refuses a data set that is empty or holds a task that cannot be stored, or for which `check_more` raises."""
    unfit = isinstance(tasks, str | bytes | dict) or hasattr(tasks, "iloc")
    if unfit or not (hasattr(tasks, "__len__") and hasattr(tasks, "__getitem__")):
        raise InputError(f"{key}: expected a list of tasks or a Hugging Face data set, not {type(tasks).__name__}.")
    if len(tasks) == 0:
        raise InputError(f"{key}: there are no tasks in it. Add at least one.")
    for start in range(0, len(tasks), _CHECKED_AT_ONCE):
        some = [tasks[index] for index in range(start, min(start + _CHECKED_AT_ONCE, len(tasks)))]
        all_fit = _fit_together(some)
        for number, task in enumerate(some, start + 1):
            try:
                if not all_fit:
                    encode_task(task)
                if check_more:
                    check_more(task)
            except ValueError as error:
                raise InputError(f"{key}: task {number} cannot be used: {error}.") from None


def _fit_together(tasks: list[Any]) -> bool:
    """If a list of tasks is within the limits, so is each, and one check of the list is far quicker."""
    try:
        encode_task(tasks)
    except ValueError:
        return False
    return True


def check_for_agent(agent: Any, given: Mapping[str, Any]) -> None:
    """Runs the agent's own check of its tasks, if it has one. `given` maps config keys to data sets."""
    if checker := getattr(agent, "task_checker", None):
        with checker() as check:
            for key, tasks in given.items():
                check_tasks(key, tasks, check)


def is_conversation(task: Any) -> bool:
    messages = task.get("messages") if isinstance(task, dict) else None
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"
