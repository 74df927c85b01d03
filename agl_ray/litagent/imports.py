"""Imports the agent that a config names, and checks that it is one."""

import difflib
import importlib
import inspect
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl_ray.litagent.agent import LitAgent, overrides
from agl_ray.litagent.functional import FunctionalLitAgent
from agl_ray.types import InputError

SCRIPT_MODULE = "__agl_main__"  # the user's script, as a worker imports it


class ScriptReachedFit(BaseException):
    """Ends a worker's import of a script that has no `if __name__` round its `fit`."""


def stop_importing_script() -> None:
    if any(frame.f_globals.get("__name__") == SCRIPT_MODULE for frame, _ in traceback.walk_stack(None)):
        raise ScriptReachedFit


@dataclass(frozen=True)
class AgentName:
    """An agent that each process imports for itself, so that nothing of it has to be pickled."""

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


def import_named(key: str, name: str, folders: Sequence[Path] = ()) -> Any:
    """What `module:attribute` or `file.py:attribute` names. `key` is the config key that errors begin with."""
    module_name, _, attribute = name.rpartition(":")
    if not (module_name and attribute):
        raise InputError(f"{key}: {name!r} must have the form module:attribute, such as my_module:solve.")
    folders = folders or [Path.cwd()]
    if module_name.endswith(".py"):
        file = next((folder / module_name for folder in folders if (folder / module_name).is_file()), None)
        if file is None:
            raise InputError(f"{key}: there is no file {module_name} beside the config or in the working folder.")
        folders, module_name = [file.parent, *folders], file.stem
        loaded = getattr(sys.modules.get(module_name), "__file__", None)
        if loaded and Path(loaded).resolve() != file.resolve():
            del sys.modules[module_name]  # another file of the same name
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            places = " or ".join(dict.fromkeys(map(str, folders)))
            raise InputError(f"{key}: there is no module {module_name} in {places}. Check the name.") from None
        raise InputError(f"{key}: importing {module_name} failed. Mend this:\n{_own_traceback(error)}") from None
    if not hasattr(module, attribute):
        guesses = difflib.get_close_matches(attribute, dir(module), n=1)
        cure = f"Did you mean {guesses[0]}?" if guesses else "Check the name after the colon."
        raise InputError(f"{key}: {module_name} ({getattr(module, '__file__', None)}) has no {attribute}. {cure}")
    return getattr(module, attribute)


def _own_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack[1:] if "importlib" not in frame.filename]
    return "".join(report.format()).rstrip()
