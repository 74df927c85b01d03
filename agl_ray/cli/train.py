"""`agl train`."""

import signal
from collections.abc import Sequence
from pathlib import Path

from agl_ray.algorithm import GRPO, SFT, VERL
from agl_ray.algorithm.verl.translate import is_verl_shaped
from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config.load import load_config, read_tree, search_folders
from agl_ray.config.tasks import load_tasks
from agl_ray.execution import ClientServerExecutionStrategy
from agl_ray.litagent.imports import AgentName
from agl_ray.trainer import Trainer
from agl_ray.types import InputError


def train_from_file(file: Path, overrides: Sequence[str]) -> None:
    algorithm = _algorithm(file, overrides)
    config = algorithm.config
    if config.data is None:
        key = "data.train_files" if isinstance(algorithm, VERL) else "data.train"
        raise InputError(f"{key}: missing. Name the file of training tasks.")
    tasks = load_tasks("data.train", config.data.train)
    val_tasks = load_tasks("data.val", config.data.val) if config.data.val else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` ends a run as Ctrl-C does
    agent = AgentName(config.agent, tuple(search_folders(file))) if config.agent else None
    Trainer(algorithm=algorithm, strategy=ClientServerExecutionStrategy("both")).fit(
        agent, tasks, val_dataset=val_tasks
    )


def _algorithm(file: Path, overrides: Sequence[str]) -> WeightTraining:
    if is_verl_shaped(read_tree(file, overrides)):
        return VERL(file, overrides=overrides)
    config = load_config(file, overrides)
    return SFT(config) if config.algorithm.name == "sft" else GRPO(config)
