"""The agents that a config names, and their own checks of the tasks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from agl_ray.config import Config
from agl_ray.config.sources import sources_of
from agl_ray.config.tasks import check_tasks
from agl_ray.litagent.by_source import AgentsBySource, agent_for
from agl_ray.litagent.command import CommandAgent
from agl_ray.litagent.source import AgentName
from agl_ray.types import Dataset, InputError


def agent_of(config: Config, folders: Sequence[Path], source: str | None = None) -> Any:
    """The agent at the top of the config, or None. With `source`, that source's own."""
    keys = config.sources_with_agents[source] if source else config
    command, place = keys.command, f" of the source {source}" if source else ""
    if not isinstance(keys.agent, list):
        if command.verifier or command.files or command.env or command.fields:
            raise InputError(
                f"command{place}: its keys apply only if `agent` is a list of arguments. "
                "Write it as one, or leave them out."
            )
        if keys.agent is None:
            return None
        return AgentName(keys.agent, tuple(folders), keys.agent_config, bool(config.rollout.runtime_env))
    if command.verifier is None:
        raise InputError(
            f"command.verifier{place}: missing. Name the command that prints the reward, such as [python, check.py]."
        )
    return CommandAgent(keys.agent, command.verifier, files=command.files, env=command.env, fields=command.fields)


def with_agents_of_sources(
    agent: Any, config: Config, folders: Sequence[Path], datasets: Mapping[str, Dataset[Any]]
) -> Any:
    """`agent`, joined by those that the sources in `datasets` name. `datasets` maps config keys to their tasks."""
    used = {source.key_under(key): source.name for key, tasks in datasets.items() for source in sources_of(tasks)}
    own: dict[str | None, Any] = {
        name: agent_of(config, folders, name) for name in used.values() if name in config.sources_with_agents
    }
    if not own:
        return agent
    if not (others := [key for key, name in used.items() if name not in own]):
        return AgentsBySource(own)
    if agent is None:
        raise InputError(
            f"{others[0]}: no agent runs these tasks. Name one in the source, or at the top as `agent`. "
            "A validation source that has the name of a training source gets that one's agent."
        )
    return AgentsBySource({None: agent} | own)


def check_for_agent(agent: Any, datasets: Mapping[str, Dataset[Any]]) -> None:
    """Runs each agent's own check of its tasks, if it has one."""
    checks: dict[int, Callable[[Any], object]] = {}  # by agent, since opening one may start a JVM
    with ExitStack() as stack:
        for key, tasks in datasets.items():
            for source in sources_of(tasks):
                if checker := getattr(own := agent_for(agent, source.name), "task_checker", None):
                    if id(own) not in checks:
                        checks[id(own)] = stack.enter_context(checker())
                    check_tasks(source.key_under(key), source.tasks, checks[id(own)])
