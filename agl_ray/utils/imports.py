"""Imports what a config names, and makes large imports cheaper or keeps them out of this process."""

import difflib
import gc
import importlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from agl_ray.types import InputError, RunError

T = TypeVar("T")
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _answer_call; _answer_call()"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and transformers makes 400,000 lasting objects, which the collector would scan repeatedly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For the imports of an actor's process. The collector never scans what exists at the end of this, or frees it."""
    with collector_paused():
        yield
        gc.freeze()


def call_without_importing(module: str, function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a process of its own, unless this one has `module` already. Passes on its InputError."""
    if module in sys.modules:
        return function(*arguments)
    command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
    child = subprocess.run(command, input=pickle.dumps((function, arguments)), capture_output=True)
    output = child.stderr.decode(errors="replace")
    if child.returncode:
        raise RunError(f"The process for {function.__name__} ended with code {child.returncode}.\n{output}".strip())
    sys.stderr.write(output)
    if isinstance(result := pickle.loads(child.stdout), InputError):
        raise result
    return result


def _answer_call() -> None:
    gc.disable()
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # so that nothing printed gets into the answer
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(function(*arguments), answer)
        except InputError as error:
            pickle.dump(error, answer)
    sys.stdout.flush()
    os._exit(0)  # the caller is waiting, and Python would first take apart all that was imported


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
        raise InputError(f"{key}: importing {module_name} failed. Fix this:\n{_own_traceback(error)}") from None
    if not hasattr(module, attribute):
        guesses = difflib.get_close_matches(attribute, dir(module), n=1)
        hint = f"Did you mean {guesses[0]}?" if guesses else "Check the name after the colon."
        raise InputError(f"{key}: {module_name} ({getattr(module, '__file__', None)}) has no {attribute}. {hint}")
    return getattr(module, attribute)


def _own_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack[1:] if "importlib" not in frame.filename]
    return "".join(report.format()).rstrip()
