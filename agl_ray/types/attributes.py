"""Span attributes are flat: dotted keys, and values that are scalars or lists of one kind of scalar."""

import json
from collections.abc import Mapping
from typing import Any

Scalar = str | bool | int | float
Attributes = dict[str, Scalar | list[Scalar]]


def flatten_attributes(nested: Any, *, expand_leaf_lists: bool = False) -> dict[str, Any]:
    """`{"a": {"b": [{"c": 1}]}}` becomes `{"a.b.0.c": 1}`. Lists of one scalar type stay whole by default."""
    flat: dict[str, Any] = {}

    def put(path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, Mapping):
            for key, item in value.items():
                put((*path, str(key)), item)
        elif isinstance(value, list) and (expand_leaf_lists or not path or not _is_uniform(value)):
            for index, item in enumerate(value):
                put((*path, str(index)), item)
        else:
            flat[".".join(path)] = value

    put((), nested)
    return flat


def unflatten_attributes(flat: Mapping[str, Any]) -> Any:
    """The reverse of `flatten_attributes`. Keys that count from 0 make a list."""
    leaves: dict[str, Any] = {}
    branches: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        head, dot, rest = key.partition(".")
        leaves[head] = value
        if dot:
            branches.setdefault(head, {})[rest] = value
    tree = leaves | {head: unflatten_attributes(branch) for head, branch in branches.items()}
    indices = list(map(str, range(len(tree))))
    return [tree[index] for index in indices] if tree and set(indices) == set(tree) else tree


def filter_attributes(attributes: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if f"{key}.".startswith(f"{prefix}.")}


def filter_and_unflatten_attributes(attributes: Mapping[str, Any], prefix: str) -> Any:
    """The tree under `prefix`; an empty dict if there is none."""
    under = filter_attributes(attributes, prefix)
    return unflatten_attributes({key[len(prefix) + 1 :]: value for key, value in under.items() if key != prefix})


def sanitize_attributes(attributes: Mapping[str, Any] | None) -> Attributes:
    """Writes as JSON text each value that an attribute cannot hold."""
    return {key: _storable(value) for key, value in (attributes or {}).items()}


def as_attributes(nested: Mapping[str, Any] | None) -> Attributes:
    return sanitize_attributes(flatten_attributes(nested or {}))


def _storable(value: Any) -> Scalar | list[Scalar]:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, list | tuple) and (not value or _is_uniform(value)):
        return list(value)
    try:
        return json.dumps(value, default=str)
    except (TypeError, ValueError):  # odd keys, or a cycle
        return str(value)


def _is_uniform(values: list[Any] | tuple[Any, ...]) -> bool:
    return len(set(map(type, values))) == 1 and isinstance(values[0], Scalar)
