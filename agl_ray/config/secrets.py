"""Keeps values that came from the environment out of what is written down or shown."""

import os
import re
from collections.abc import Callable
from typing import Any

from agl_ray.types.errors import InputError

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SHORTEST_KEY = 8  # a shorter value would also be found inside ordinary words
_referenced: set[str] = set()


def note_references(unresolved: Any) -> None:
    """Remembers the variables that a config reads, since its resolved values no longer say where they came from."""
    _referenced.update(re.findall(r"oc\.env:[\s\\'\"]*(\w+)", str(unresolved)))


def key_in(variable: str, key: str) -> str:
    """The value of the environment variable that the config's `key` names."""
    if not (value := os.environ.get(variable)):
        raise InputError(f"{key}: the variable that it names is not set. Put the key in it.")
    _referenced.add(variable)
    return value


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_in(text: str) -> str | None:
    """The name of an environment variable that looks like a key and whose value is in `text`, if there is one."""
    return next((name for value, name in _keys().items() if value in text), None)


def concealed(tree: Any) -> Any:
    """Replaces the value of each key, and of each variable that the config reads, with `${oc.env:NAME}`."""
    variables = _keys() | {os.environ[name]: name for name in sorted(_referenced) if os.environ.get(name)}

    def conceal(text: str) -> str:
        found = sorted((value for value in variables if _has(text, value, variables[value])), key=len, reverse=True)
        pattern = "|".join(map(re.escape, found))
        return re.sub(pattern, lambda match: f"${{oc.env:{variables[match[0]]}}}", text) if found else text

    return map_texts(tree, conceal)


def revealed(tree: Any) -> Any:
    """Undoes `concealed`. Raises KeyError for a variable that is not set."""
    return map_texts(tree, lambda text: _REFERENCE.sub(lambda match: os.environ[match[1]], text))


def _keys() -> dict[str, str]:
    """Maps value to name, for the variables that look like a key. A plain word, as in SORT_KEY=question, does not."""
    named = ((value, name) for name, value in os.environ.items() if is_secret_name(name))
    return {value: name for value, name in named if len(value) >= _SHORTEST_KEY and not value.isalpha()}


def _has(text: str, value: str, name: str) -> bool:
    return value in text if len(value) >= _SHORTEST_KEY or is_secret_name(name) else value == text


def map_texts(tree: Any, change: Callable[[str], str]) -> Any:
    if isinstance(tree, dict):
        return {key: map_texts(each, change) for key, each in tree.items()}
    if isinstance(tree, list):
        return [map_texts(each, change) for each in tree]
    return change(tree) if isinstance(tree, str) else tree
