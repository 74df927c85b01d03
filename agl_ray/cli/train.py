"""`agl train`."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl_ray.algorithm import VERL
from agl_ray.algorithm.by_name import algorithm_of
from agl_ray.algorithm.verl.translate import is_verl_shaped
from agl_ray.config import Config
from agl_ray.config.load import load_config, read_tree, search_folders
from agl_ray.config.tasks import load_tasks
from agl_ray.execution import ClientServerExecutionStrategy
from agl_ray.litagent.command import CommandAgent
from agl_ray.litagent.imports import AgentName
from agl_ray.trainer import Trainer
from agl_ray.types import InputError


def train_from_file(file: Path, overrides: Sequence[str]) -> None:
    verl_shaped = is_verl_shaped(read_tree(file, overrides))
    algorithm = VERL(file, overrides=overrides) if verl_shaped else algorithm_of(load_config(file, overrides))
    config = algorithm.config
    if config.data is None:
        raise InputError(
            f"{'data.train_files' if verl_shaped else 'data.train'}: missing. Name the file of training tasks."
        )
    tasks = load_tasks("data.train", config.data.train)
    val_tasks = load_tasks("data.val", config.data.val) if config.data.val else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` ends a run as Ctrl-C does
    Trainer(algorithm=algorithm, strategy=ClientServerExecutionStrategy("both")).fit(
        agent_of(config, search_folders(file)), tasks, val_dataset=val_tasks
    )


def agent_of(config: Config, folders: Sequence[Path]) -> Any:
    command = config.command
    if not isinstance(config.agent, list):
        if command.verifier or command.files or command.env:
            raise InputError(
                "command: its keys apply only if `agent` is a list of arguments. Write it as one, or leave them out."
            )
        return config.agent and AgentName(
            config.agent, tuple(folders), config.agent_config, bool(config.rollout.runtime_env)
        )
    if command.verifier is None:
        raise InputError(
            "command.verifier: missing. Name the command that prints the reward, such as [python, check.py]."
        )
    return CommandAgent(config.agent, command.verifier, files=command.files, env=command.env)
