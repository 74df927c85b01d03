"""The algorithm, the tasks and the agent that a config file names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl_ray.algorithm import VERL
from agl_ray.algorithm.verl.translate import is_verl_shaped
from agl_ray.algorithm.weight_training import WeightTraining, load_algorithm
from agl_ray.config import Config
from agl_ray.config.load import read_tree
from agl_ray.config.tasks import check_for_agent, load_tasks
from agl_ray.litagent.command import CommandAgent
from agl_ray.litagent.source import AgentName, resolve_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.pool import WorkerSpec
from agl_ray.store import InMemoryLightningStore
from agl_ray.tracer import AgentOpsTracer
from agl_ray.training.spec import RunSpec
from agl_ray.types import Dataset, InputError


def read_algorithm(file: Path, overrides: Sequence[str]) -> WeightTraining:
    if is_verl_shaped(read_tree(file, overrides)):
        return VERL(file, overrides=overrides)
    return load_algorithm(file, overrides)


def training_tasks(algorithm: WeightTraining) -> Dataset[Any]:
    if (data := algorithm.config.data) is None or data.train is None:
        key = "data.train_files" if isinstance(algorithm, VERL) else "data.train"
        raise InputError(f"{key}: missing. Name the file of training tasks.")
    return load_tasks("data.train", data.train)


def worker_of(agent: Any) -> WorkerSpec:
    return WorkerSpec(agent, LitAgentRunner(AgentOpsTracer()))


def spec_without_training(
    config: Config, folders: Sequence[Path], tasks: list[Any], checked: Mapping[str, Any]
) -> RunSpec:
    """For `agl dev` and `agl eval`. The agent is first asked whether it can use the data sets in `checked`."""
    agent = agent_of(config, folders)
    if not agent:
        raise InputError(
            "agent: missing. Name the agent, as in agent=my_agent.py:solve. "
            'For SFT without an agent, each task must be {"messages": [...]}, and end with the assistant.'
        )
    built = resolve_agent(agent)
    check_for_agent(built, checked)
    overrides = {} if config.algorithm.agent_match else {"algorithm.agent_match": built.trained_agents}
    return RunSpec(config, tasks, worker=worker_of(agent), overrides=overrides, store=InMemoryLightningStore())


def agent_of(config: Config, folders: Sequence[Path]) -> Any:
    command = config.command
    if not isinstance(config.agent, list):
        if command.verifier or command.files or command.env or command.fields:
            raise InputError(
                "command: its keys apply only if `agent` is a list of arguments. Write it as one, or leave them out."
            )
        if config.agent is None:
            return None
        return AgentName(config.agent, tuple(folders), config.agent_config, bool(config.rollout.runtime_env))
    if command.verifier is None:
        raise InputError(
            "command.verifier: missing. Name the command that prints the reward, such as [python, check.py]."
        )
    return CommandAgent(config.agent, command.verifier, files=command.files, env=command.env, fields=command.fields)
