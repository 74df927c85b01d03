"""Imports the agent that a config names, and checks that it is one."""

import inspect
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl_ray.litagent.agent import LitAgent, overrides
from agl_ray.litagent.functional import FunctionalLitAgent
from agl_ray.types import InputError
from agl_ray.utils.imports import import_named

SCRIPT_MODULE = "__agl_main__"  # the user's script, as a worker imports it


class ScriptReachedFit(BaseException):
    """Stops a worker's import of a script that calls `fit` outside `if __name__ == "__main__"`."""


def stop_importing_script() -> None:
    if any(frame.f_globals.get("__name__") == SCRIPT_MODULE for frame, _ in traceback.walk_stack(None)):
        raise ScriptReachedFit


@dataclass(frozen=True)
class AgentName:
    """Names an agent that each process imports for itself, so that nothing of it has to be pickled."""

    name: str  # module:attribute or file.py:attribute
    folders: tuple[Path, ...]
    config: dict[str, Any] | None = None  # for a class
    has_own_packages: bool = False  # then only the workers can import it


def resolve_in_driver(agent: Any) -> LitAgent[Any] | None:
    return None if isinstance(agent, AgentName) and agent.has_own_packages else resolve_agent(agent)


def resolve_agent(agent: Any) -> LitAgent[Any]:
    """The agent, from an `AgentName`, an instance, a subclass or a function that `@rollout` accepts."""
    label = f"agent: {agent.name}" if isinstance(agent, AgentName) else "agent:"
    arguments = []
    if isinstance(agent, AgentName):
        arguments = [] if agent.config is None else [agent.config]
        agent = import_named("agent", agent.name, agent.folders)
        if arguments and not isinstance(agent, type):
            raise InputError(f"agent_config: only a class takes it, and {label} is none. Leave it out.")
    try:
        if inspect.isfunction(agent):
            agent = FunctionalLitAgent(agent)
        elif isinstance(agent, type) and issubclass(agent, LitAgent):
            agent = agent(*arguments)
    except Exception as error:
        raise InputError(f"{label} cannot be made into an agent: {error}") from None
    if not isinstance(agent, LitAgent):
        raise InputError(f"{label} {agent!r:.80} is no agent. Give a function under @agl.rollout, or a LitAgent.")
    suffix = "_async" if agent.is_async() else ""
    if not (overrides(agent, f"rollout{suffix}") or overrides(agent, f"training_rollout{suffix}")):
        raise InputError(f"{label} {type(agent).__name__} must override rollout or rollout_async.")
    if inspect.iscoroutinefunction(agent.rollout):
        raise InputError(f"{label} {type(agent).__name__}.rollout is async. Rename it to rollout_async.")
    return agent
