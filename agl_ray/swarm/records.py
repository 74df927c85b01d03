"""The records that a swarm's clients and its server exchange, and the reading of tasks from a JSON-lines file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agl_ray.config.task_files.text_tasks import read_json_lines
from agl_ray.config.tasks import refuse_lfs_pointer
from agl_ray.traces.rewards import MAX_REWARD
from agl_ray.types import InputError
from agl_ray.types.rollouts import encode_task

DEFAULT_PORT = 10086
LONGEST_WAIT_S = 20.0  # how long the server holds one request for a free slot


class Task(BaseModel):
    """A client's task. Episodes form a group if they have the same `task_id`, or, without one, equal tasks."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    main_query: str = ""
    init_messages: list[dict[str, Any]] = []
    task_id: str = ""
    env_type: str = ""
    metadata: dict[str, Any] = {}


class WorkflowOutput(BaseModel):
    """An episode's result. Numbers in `log_metrics` are averaged into the step's metrics; the rest is only stored."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    reward: Annotated[float, Field(allow_inf_nan=False, ge=-MAX_REWARD, le=MAX_REWARD)] | None = None
    is_success: bool | None = None
    metadata: dict[str, Any] = {}
    log_metrics: Annotated[dict[str, Any], Field(max_length=100)] = {}


class OpenaiBaseUrlAndApiKey(BaseModel):
    """The endpoint for one episode's model calls. Anthropic's client takes the same URL and key."""

    base_url: str
    api_key: str = Field(repr=False)
    episode_uuid: str = ""
    model: str = "agl"  # any one name will do


class SwarmStopped(RuntimeError):
    """The run has finished, failed or been stopped, so it takes no more episodes."""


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
    rows = read_json_lines(path.expanduser())
    tasks = []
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
