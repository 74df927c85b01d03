"""Settings from environment variables, under Agent Lightning's names.

Each `resolve_*` function returns `override` unless that is None, else the variable if it is set, else `fallback`.
"""

import os
from enum import Enum

from agl_ray.types import InputError

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class LightningEnvVar(Enum):
    """The variables that configure an execution strategy. `AGL_EMITTER_DEBUG` has no effect here."""

    AGL_EMITTER_DEBUG = "AGL_EMITTER_DEBUG"
    AGL_MANAGED_STORE = "AGL_MANAGED_STORE"
    AGL_CURRENT_ROLE = "AGL_CURRENT_ROLE"
    AGL_SERVER_HOST = "AGL_SERVER_HOST"
    AGL_SERVER_PORT = "AGL_SERVER_PORT"


def resolve_str_env_var(
    env_var: LightningEnvVar, override: str | None = None, fallback: str | None = None
) -> str | None:
    return os.environ.get(env_var.value, fallback) if override is None else override


def resolve_int_env_var(
    env_var: LightningEnvVar, override: int | None = None, fallback: int | None = None
) -> int | None:
    if override is not None:
        return override
    text = os.environ.get(env_var.value)
    try:
        return fallback if text is None else int(text)
    except ValueError:
        raise InputError(f"{env_var.value}: {text!r} is not a whole number.") from None


def resolve_bool_env_var(
    env_var: LightningEnvVar, override: bool | None = None, fallback: bool | None = None
) -> bool | None:
    if override is not None:
        return override
    text = os.environ.get(env_var.value)
    try:
        return fallback if text is None else _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise InputError(f"{env_var.value}: {text!r} is not one of {', '.join(_BOOLEANS)}.") from None
