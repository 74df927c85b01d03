"""`agl train`."""

import signal
from collections.abc import Sequence
from pathlib import Path

from agl_ray.cli.inputs import agent_of, read_algorithm, training_tasks
from agl_ray.config.load import search_folders
from agl_ray.config.tasks import load_tasks
from agl_ray.execution import ClientServerExecutionStrategy
from agl_ray.trainer import Trainer


def train_from_file(file: Path, overrides: Sequence[str]) -> None:
    algorithm = read_algorithm(file, overrides)
    config, tasks = algorithm.config, training_tasks(algorithm)
    val_tasks = load_tasks("data.val", config.data.val) if config.data and config.data.val else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` ends a run as Ctrl-C does
    Trainer(algorithm=algorithm, strategy=ClientServerExecutionStrategy("both")).fit(
        agent_of(config, search_folders(file)), tasks, val_dataset=val_tasks
    )
