"""Where an agent comes from: importing the one that a config names, and a digest of its code.

The digest lets a resumed run tell that the agent has been edited. It covers the agent's own file and the user's modules
that it imports, however indirectly. Installed packages, comments and layout do not count.
"""

import ast
import functools
import hashlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agl_ray.litagent.agent import FunctionalLitAgent, LitAgent, digest_of_arguments, overrides
from agl_ray.litagent.by_source import AgentsBySource
from agl_ray.litagent.command import CommandAgent
from agl_ray.types import InputError
from agl_ray.utils.imports import import_named

SCRIPT_MODULE = "__agl_main__"  # the user's script, as a worker imports it
_LIBRARIES = (Path(__file__).resolve().parents[1], Path(ast.__file__).resolve().parent)  # ours, and Python's own
_ATTRIBUTE_DEPTH = 3  # an EnvAgent has a pool, which has the environment's class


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
    if isinstance(agent, AgentsBySource):
        return agent.mapped(resolve_in_driver)
    return None if isinstance(agent, AgentName) and agent.has_own_packages else resolve_agent(agent)


def resolve_agent(agent: Any) -> LitAgent[Any]:
    """The agent, from an `AgentName`, an instance, a subclass or a function that `@rollout` accepts."""
    if isinstance(agent, AgentsBySource):
        return agent.mapped(resolve_agent)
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


@dataclass(frozen=True)
class Source:
    """An agent's name, its file and the digest of its code, as a run records them."""

    name: str
    file: str | None  # None for an agent from a notebook or an installed package
    digest: str


def source_of(agent: Any) -> Source:
    """`agent` is an agent, or its `AgentName`."""
    if isinstance(agent, CommandAgent):
        return _of_command(agent)
    if isinstance(agent, AgentsBySource):
        return _of_several(agent)
    files: list[Path] = []
    texts, folders = [], [Path(folder) for folder in sys.path]
    if isinstance(agent, AgentName):
        module, _, name = agent.name.rpartition(":")
        folders = [*agent.folders, *folders]
        named = [Path(module)] if module.endswith(".py") else _module_files(module, folders)[-1:]
        files += filter(_is_user_file, named)
    if resolved := resolve_in_driver(agent):
        body = inspect.unwrap(resolved)  # type: ignore[arg-type]
        own = next(_definitions_in(body, 1), type(body))
        name = own.__name__
        for definition in dict.fromkeys([own, *_definitions_in(resolved, _ATTRIBUTE_DEPTH)]):
            file = _file_of(definition)
            if definition.__module__ == "__main__":
                texts.append(_used_in_script(file, definition) if file else _used_in_notebook(definition))
            if file and _is_user_file(file):
                files.append(file)
    script = _file_of(sys.modules["__main__"])
    texts += [_code_in(file) for file in _with_imports(files, folders) if file != script or not texts]
    if not isinstance(agent, AgentName):  # a named one gets its arguments from the config, or from its file
        texts.append(_arguments_of(agent))
    return Source(name, str(files[0]) if files else None, _digest(texts))


def _arguments_of(agent: Any) -> str:
    """A digest of the plain values that the agent was built from. Its attributes would change as it runs."""
    body = inspect.unwrap(agent)
    if isinstance(body, functools.partial):
        return digest_of_arguments([body.args, body.keywords])
    if inspect.isfunction(body):
        enclosed = []
        for cell in body.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                enclosed.append(cell.cell_contents)
        return digest_of_arguments([value for value in enclosed if isinstance(value, str | int | float)])
    return getattr(body, "_built_from", "")


def _of_several(several: AgentsBySource) -> Source:
    each = {name or "the others": source_of(agent) for name, agent in several.agents.items()}
    names = ", ".join(f"{source.name} for {name}" for name, source in sorted(each.items()))
    return Source(names, each[min(each)].file, _digest(name + source.digest for name, source in each.items()))


def _of_command(agent: CommandAgent) -> Source:
    named = (Path(part) for part in (*agent.command, *agent.verifier) if part.startswith("/"))
    scripts = [file for file in named if file.is_file() and _is_user_file(file)]
    given = [file for file in Path(agent.files).rglob("*") if file.is_file()] if agent.files else []
    files = _with_imports([*scripts, *(file for file in given if "__pycache__" not in file.parts)], [])
    return Source("a command", str(scripts[0]) if scripts else None, _digest(map(_code_in, files)))


def _definitions_in(value: Any, depth: int) -> Iterator[Any]:
    """The functions and classes that an object is made of."""
    if isinstance(value, functools.partial):
        value = value.func
    if inspect.isfunction(value) or inspect.isclass(value):
        yield value
    elif depth and hasattr(value, "__dict__") and not inspect.ismodule(value):
        yield type(value)
        for attribute in list(vars(value).values()):
            yield from _definitions_in(attribute, depth - 1)


def _file_of(definition: Any) -> Path | None:
    with suppress(TypeError, OSError):
        if (file := Path(inspect.getfile(definition))).is_file():
            return file.resolve()
    return None


def _is_user_file(file: Path) -> bool:
    file = file.resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return file.is_file() and not is_installed and not any(map(file.is_relative_to, _LIBRARIES))


def _with_imports(files: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            waiting += filter(_is_user_file, _imported_by(file, folders))
    return found


def _imported_by(file: Path, folders: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(_parse(file) or ast.Pass()):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, [file.parent, *folders])
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents[node.level - 1 : node.level]) if node.level else [file.parent, *folders]
            for alias in node.names:  # it may name a module, or something in one
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), places)


def _module_files(name: str, folders: Sequence[Path]) -> list[Path]:
    """The files of a dotted module name and of the packages above it, in the first folder that has any."""
    parts = name.split(".")
    for folder in folders:
        stems = (folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1))
        candidates = (file for stem in stems for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))
        if files := [file for file in candidates if file.is_file()]:
            return files
    return []


def _parse(file: Path) -> ast.Module | None:
    with suppress(SyntaxError, ValueError):
        return ast.parse(file.read_bytes()) if file.suffix == ".py" else None
    return None


def _code_in(file: Path) -> str:
    if tree := _parse(file):
        return ast.unparse(tree)
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _used_in_script(file: Path, definition: Any) -> str:
    """The statements of a script that the agent uses. An edit to the config or to `fit` does not change the agent."""
    tree = _parse(file)
    *functions, name = (part.partition(".")[0] for part in definition.__qualname__.split(".<locals>."))
    statements = list(_statements_in(tree or ast.Pass(), functions))
    wanted, used = {name}, []
    while more := [each for each in statements if each not in used and wanted & _names_set_by(each)]:
        used += more
        wanted |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    return "\n".join(map(ast.unparse, used)) or _code_in(file)  # a lambda has no name to look for


def _statements_in(block: ast.AST, functions: Sequence[str]) -> Iterator[ast.stmt]:
    """The statements that set names, also under `if`, `with` and the like, and inside the named functions."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.stmt) and (names := _names_set_by(node)) and names.isdisjoint(functions):
            yield node
        else:
            yield from _statements_in(node, functions)


def _names_set_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()


def _used_in_notebook(definition: Any) -> str:
    """The definition's source, with the functions, classes and constants of other cells that it names."""
    texts, seen, waiting = [], [], [definition]
    while waiting:
        if (each := waiting.pop()) in seen:
            continue
        seen.append(each)
        if inspect.isclass(each):
            waiting += filter(inspect.isfunction, vars(each).values())
            continue
        with suppress(OSError):
            texts.append(inspect.getsource(each))
        for value in (each.__globals__.get(name) for name in _names_in(each.__code__)):
            if isinstance(value, str | int | float):
                texts.append(repr(value))
            elif (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == "__main__":
                waiting.append(value)
    return "\n".join(texts)


def _names_in(code: Any) -> list[str]:
    return [*code.co_names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _names_in(inner))]


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(set(texts))).encode(errors="replace")).hexdigest()[:16]
