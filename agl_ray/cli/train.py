"""`agl train`."""

import signal
from collections.abc import Sequence
from pathlib import Path

from agl_ray.algorithm import GRPO
from agl_ray.config.load import load_config, search_folders
from agl_ray.config.tasks import load_tasks
from agl_ray.litagent.imports import AgentName
from agl_ray.trainer import Trainer
from agl_ray.types import InputError


def train_from_file(file: Path, overrides: Sequence[str]) -> None:
    config = load_config(file, overrides)
    if config.agent is None:
        raise InputError("agent: missing. Name the agent as module:attribute, such as my_agent:solve.")
    if config.data is None:
        raise InputError("data.train: missing. Name the file of training tasks.")
    tasks = load_tasks("data.train", config.data.train)
    val_tasks = load_tasks("data.val", config.data.val) if config.data.val else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` ends a run as Ctrl-C does
    agent = AgentName(config.agent, tuple(search_folders(file)))
    Trainer(algorithm=GRPO(config)).fit(agent, tasks, val_dataset=val_tasks)
