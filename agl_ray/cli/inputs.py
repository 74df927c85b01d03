"""The algorithm, the tasks and the agent that a config file names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl_ray.algorithm import VERL
from agl_ray.algorithm.registry import algorithm_of
from agl_ray.algorithm.verl.translate import is_verl_shaped
from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config import Config
from agl_ray.config.load import check_tree, read_tree, search_folders
from agl_ray.config.tasks import load_tasks
from agl_ray.litagent.command import CommandAgent
from agl_ray.litagent.imports import AgentName
from agl_ray.types import Dataset, InputError


def read_algorithm(file: Path, overrides: Sequence[str]) -> WeightTraining:
    if is_verl_shaped(tree := read_tree(file, overrides)):
        return VERL(file, overrides=overrides)
    return algorithm_of(check_tree(tree, search_folders(file)))


def training_tasks(algorithm: WeightTraining) -> Dataset[Any]:
    if (data := algorithm.config.data) is None or data.train is None:
        key = "data.train_files" if isinstance(algorithm, VERL) else "data.train"
        raise InputError(f"{key}: missing. Name the file of training tasks.")
    return load_tasks("data.train", data.train)


def required_agent(config: Config, folders: Sequence[Path]) -> Any:
    """Whatever `resolve_agent` takes."""
    if not (agent := agent_of(config, folders)):
        raise InputError("agent: missing. Name the agent, as in agent=my_agent.py:solve.")
    return agent


def agent_of(config: Config, folders: Sequence[Path]) -> Any:
    command = config.command
    if not isinstance(config.agent, list):
        if command.verifier or command.files or command.env or command.fields:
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
    return CommandAgent(config.agent, command.verifier, files=command.files, env=command.env, fields=command.fields)
