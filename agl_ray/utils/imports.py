"""Imports what a config names, and keeps Python's garbage collector out of the way of large imports."""

import difflib
import gc
import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agl_ray.types import InputError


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
