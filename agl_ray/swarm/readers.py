"""Reads a client's tasks from a JSON-lines file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agl_ray.config.task_files.text_tasks import read_json_lines
from agl_ray.config.tasks import refuse_lfs_pointer
from agl_ray.swarm.records import Task
from agl_ray.types import InputError
from agl_ray.types.tasks import encode_task


@dataclass
class JsonlTrainingFp:
    """The path of one task file."""

    file_path: str | os.PathLike[str] = ""


@dataclass
class JsonlDatasetFile:
    """The files of training tasks and of validation tasks."""

    training: JsonlTrainingFp = field(default_factory=JsonlTrainingFp)
    validation: JsonlTrainingFp = field(default_factory=JsonlTrainingFp)


@dataclass
class AjetTaskReader:
    """The config of a `RouterTaskReader`."""

    jsonl_dataset_file: JsonlDatasetFile = field(default_factory=JsonlDatasetFile)


class RouterTaskReader:
    """Reads tasks. A line is a `Task`, with unknown fields in its `metadata`, or a string: its `main_query`."""

    def __init__(self, reader_type: str, reader_config: AjetTaskReader) -> None:
        if reader_type != "jsonl_dataset_file":
            raise InputError(f"reader_type: there is no {reader_type!r}. Write the tasks to a 'jsonl_dataset_file'.")
        self._files = reader_config.jsonl_dataset_file

    def get_training_tasks(self) -> list[Task]:
        if not self._files.training.file_path:
            raise InputError("jsonl_dataset_file.training.file_path: missing. Name the file of training tasks.")
        return _read(Path(self._files.training.file_path))

    def get_validation_tasks(self) -> list[Task]:
        """Returns an empty list if no validation file is named."""
        return _read(Path(self._files.validation.file_path)) if self._files.validation.file_path else []

    def generate_training_tasks(self) -> Iterator[Task]:
        yield from self.get_training_tasks()


def _read(path: Path) -> list[Task]:
    refuse_lfs_pointer(path.expanduser())
    rows, tasks = read_json_lines(path.expanduser()), []
    for number in range(1, len(rows) + 1):
        row = rows[number - 1]
        try:
            encode_task(row)
            tasks.append(_task(row))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{path}, task {number}: {problem['loc'][0]}: {problem['msg']}.") from None
        except ValueError as error:
            raise InputError(f"{path}, task {number}: {error}.") from None
    if not tasks:
        raise InputError(f"{path} has no tasks in it. Add at least one.")
    return tasks


def _task(row: Any) -> Task:
    if isinstance(row, str):
        return Task(main_query=row)
    if not isinstance(row, dict):
        raise ValueError('it must be a string, or an object such as {"main_query": "...", "task_id": "1"}')
    task = Task(**{name: value for name, value in row.items() if name in Task.model_fields and value is not None})
    task.metadata = {name: value for name, value in row.items() if name not in Task.model_fields} | task.metadata
    return task
