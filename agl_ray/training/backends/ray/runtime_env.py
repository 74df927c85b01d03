"""`rollout.runtime_env`: the workers' own packages, files and variables."""

import asyncio
import copy
import tempfile
from typing import Any

from ray.runtime_env import RuntimeEnv

from agl_ray.config.secrets import concealed, is_secret_name
from agl_ray.training.backends.ray import private_api
from agl_ray.types import InputError

_PIN_S = 600
_READ_AT_THE_START = ("PATH", "PYTHON", "LD_", "PIP_", "UV_", "CONDA_", "RAY_")


def check_runtime_env(given: dict[str, Any]) -> None:
    if unknown := sorted(set(given) - RuntimeEnv.known_fields):
        known = ", ".join(sorted(name for name in RuntimeEnv.known_fields if name[0] != "_"))
        raise InputError(f"rollout.runtime_env: Ray has no {', '.join(unknown)}. It has {known}.")
    try:
        RuntimeEnv(**given)
    except (TypeError, ValueError) as error:
        raise InputError(f"rollout.runtime_env: {error}") from None


def without_secrets(environment: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The rest of it, and its secret variables. A worker sets those itself: Ray would put them on a command line."""
    variables = environment.get("env_vars") or {}
    secret = {
        name: value
        for name, value in variables.items()
        if (is_secret_name(name) or concealed(value) != value) and not name.startswith(_READ_AT_THE_START)
    }
    others = {name: value for name, value in variables.items() if name not in secret}
    return environment | {"env_vars": others} if secret else environment, secret


def uploaded(given: dict[str, Any] | None) -> dict[str, Any]:
    """The runtime environment with its local folders uploaded to the cluster."""
    environment = copy.deepcopy(given or {})
    with tempfile.TemporaryDirectory() as scratch:
        try:
            environment = private_api.upload_local_folders(environment, scratch)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"rollout.runtime_env: {error}") from None
    environment.pop("excludes", None)
    return environment


async def keep_uploaded(environment: dict[str, Any]) -> None:
    """Ray deletes an upload after ten minutes unless a job holds it, and a worker may be replaced at any time."""
    named = [environment.get("working_dir", ""), *environment.get("py_modules", ())]
    while uploads := [uri for uri in named if uri.startswith("gcs://")]:
        for uri in uploads:
            await asyncio.to_thread(private_api.pin_upload, uri, _PIN_S)
        await asyncio.sleep(_PIN_S / 4)
