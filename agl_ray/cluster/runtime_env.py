"""`rollout.runtime_env`: the workers' own packages, files and variables."""

import copy
import tempfile
from typing import Any

from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
from ray.runtime_env import RuntimeEnv

from agl_ray.types import InputError


def check_runtime_env(given: dict[str, Any]) -> None:
    if unknown := sorted(set(given) - RuntimeEnv.known_fields):
        known = ", ".join(sorted(name for name in RuntimeEnv.known_fields if name[0] != "_"))
        raise InputError(f"rollout.runtime_env: Ray has no {', '.join(unknown)}. It has {known}.")
    try:
        RuntimeEnv(**given)
    except (TypeError, ValueError) as error:
        raise InputError(f"rollout.runtime_env: {error}") from None


def uploaded(given: dict[str, Any] | None) -> dict[str, Any]:
    """Ray uploads local folders only for a whole job. These are the functions that it does that with."""
    environment = copy.deepcopy(given or {})
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for upload in (upload_py_modules_if_needed, upload_working_dir_if_needed):
                environment = upload(environment, include_gitignore=True, scratch_dir=scratch)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"rollout.runtime_env: {error}") from None
    environment.pop("excludes", None)
    return environment
