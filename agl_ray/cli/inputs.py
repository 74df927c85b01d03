"""The algorithm, the tasks and the agent that a config file names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl_ray.algorithm import VERL
from agl_ray.algorithm.verl.translate import is_verl_shaped
from agl_ray.algorithm.weight_training import WeightTraining, load_algorithm
from agl_ray.config import Config
from agl_ray.config.load import read_tree
from agl_ray.config.sources import DrawnTask, load_data
from agl_ray.litagent.by_source import agent_for
from agl_ray.litagent.configured import agent_of, check_for_agent, with_agents_of_sources
from agl_ray.litagent.source import resolve_agent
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
    return load_data("data.train", data.train)


def worker_of(agent: Any) -> WorkerSpec:
    return WorkerSpec(agent, LitAgentRunner(AgentOpsTracer()))


def spec_without_training(
    config: Config, folders: Sequence[Path], tasks: list[DrawnTask], datasets: Mapping[str, Dataset[Any]]
) -> RunSpec:
    """For `agl dev` and `agl eval`. The agents are first asked whether they can use the `datasets`."""
    agent = with_agents_of_sources(agent_of(config, folders), config, folders, datasets)
    if not agent:
        raise InputError(
            "agent: missing. Name the agent, as in agent=my_agent.py:solve. "
            'For SFT without an agent, each task must be {"messages": [...]}, and end with the assistant.'
        )
    built = resolve_agent(agent)
    check_for_agent(built, datasets)
    overrides = {} if config.algorithm.agent_match else {"algorithm.agent_match": agent_for(built, None).trained_agents}
    return RunSpec(config, tasks, worker=worker_of(agent), overrides=overrides, store=InMemoryLightningStore())
