"""Builds a Trainer's components from the ways in which a program may name them."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from agl_ray.types import InputError

T = TypeVar("T")


def build(
    name: str, spec: Any, kind: type[T], default: Any = None, aliases: Mapping[str, type] | None = None, **offers: Any
) -> T:
    """From an instance, a class, a factory, a dotted path, or `{"type": path, **arguments}`.

    A class gets those of `offers` that it has arguments for. `default` stands in for a missing spec or type.
    """
    if isinstance(spec, kind):
        return spec
    arguments: dict[str, Any] = {}
    if isinstance(spec, Mapping):
        arguments = dict(spec)
        spec = arguments.pop("type", None) or (arguments.pop("name", None) if aliases else None)
    if isinstance(spec, str):
        spec = (aliases or {}).get(spec) or _import(name, spec)
    maker = default if spec is None else spec
    if isinstance(maker, type) and issubclass(maker, kind):
        accepted = inspect.signature(maker).parameters
        arguments = {key: value for key, value in offers.items() if key in accepted and value is not None} | arguments
    elif isinstance(maker, type) or not callable(maker):
        raise TypeError(
            f'{name}: {spec!r:.80} is no {kind.__name__}. Give an instance, a class, or a dict with a "type".'
        )
    if not isinstance(made := maker(**arguments), kind):
        raise TypeError(f"{name}: its factory gave {made!r:.80}, which is no {kind.__name__}.")
    return made


def _import(name: str, path: str) -> Any:
    module, _, attribute = path.rpartition(".")
    if module.partition(".")[0] == "agentlightning":  # in a config file that the move did not reach
        module = module.replace("agentlightning", "agl_ray", 1)
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        if module.startswith("agl_ray") and hasattr(package := importlib.import_module("agl_ray"), attribute):
            return getattr(package, attribute)
        raise InputError(f"{name}: {path!r} cannot be imported ({error}). Give it as package.module.Class.") from None
