"""Gets users' code to the actors: the agent, an algorithm's losses, and the files of `rollout.runtime_env`."""

import asyncio
import copy
import importlib.util
import io
import os
import pickle
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle
from ray.runtime_env import RuntimeEnv

from agl_ray.config.secrets import concealed, is_secret_name
from agl_ray.litagent import LitAgent
from agl_ray.litagent.by_source import AgentsBySource
from agl_ray.litagent.source import SCRIPT_MODULE, AgentName, ScriptReachedFit
from agl_ray.runner.pool import RunnerBundle, WorkerSpec
from agl_ray.training.backends.ray import private_api
from agl_ray.types import Hook, InputError

_PIN_S = 600
_READ_AT_THE_START = ("PATH", "PYTHON", "LD_", "PIP_", "UV_", "CONDA_", "RAY_")


@dataclass(frozen=True)
class PickledWorkerSpec:
    """A worker's spec, with the script, import path and working folder that the driver had."""

    pickled: bytes
    script: str | None  # the file to take the definitions of `__main__` from
    import_path: list[Path]
    working_folder: Path
    arguments: list[str]
    sent_folder: Path | None  # the one that `rollout.runtime_env` sends as its working_dir

    @classmethod
    def of(cls, worker_spec: RunnerBundle, sent_folder: Path = Path()) -> "PickledWorkerSpec":
        """By value if that works, since it also carries what the script set up after its imports. Else by name."""
        script = getattr(sys.modules["__main__"], "__file__", None)
        by_name: list[tuple[type, ...]] = [(), (type, FunctionType), (type, FunctionType, LitAgent, Hook)]
        for kinds in by_name if script else by_name[:1]:
            try:
                _Pickler(data := io.BytesIO(), kinds).dump(worker_spec)
            except Exception as error:
                failure = error
                continue
            paths = [path for entry in sys.path if not _is_installed(path := Path(entry).absolute())]
            source = str(Path(script).resolve()) if script and kinds else None
            sent = sent_folder if sent_folder.is_absolute() else None
            return cls(data.getvalue(), source, paths, Path.cwd(), sys.argv, sent)
        raise InputError(
            f"agent: it cannot be sent to the workers ({failure}). Create clients and locks inside the rollout, "
            "or define the agent at the top level of a file."
        )

    def unpack(self) -> WorkerSpec:
        """A path in the folder that Ray has sent is looked for in its copy, where the worker starts."""
        start = Path.cwd()
        sent = self.sent_folder or (None if self.working_folder.is_dir() else self.working_folder)

        def here(path: Path) -> Path:
            return start / path.relative_to(sent) if sent and path.is_relative_to(sent) else path

        if here(self.working_folder).is_dir():
            os.chdir(here(self.working_folder))
        own = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if "runtime_resources" in entry]
        sys.path[:] = dict.fromkeys([*own, *(str(here(path)) for path in self.import_path), *sys.path])
        sys.argv = self.arguments
        script = _import_script(str(here(Path(self.script)))) if self.script else None
        worker_spec = _Unpickler(io.BytesIO(self.pickled), script).load()
        is_spec = isinstance(worker_spec, WorkerSpec)  # or it is a strategy's own function
        return replace(worker_spec, agent=_moved(worker_spec.agent, here)) if is_spec else worker_spec


def _moved(agent: Any, here: Callable[[Path], Path]) -> Any:
    if isinstance(agent, AgentsBySource):
        return agent.mapped(lambda each: _moved(each, here))
    if not isinstance(agent, AgentName):
        return agent
    file, _, attribute = agent.name.rpartition(":")
    name = f"{here(Path(file))}:{attribute}" if file.endswith(".py") else agent.name
    return replace(agent, name=name, folders=tuple(map(here, agent.folders)))


def _is_installed(path: Path) -> bool:
    """Such folders stay behind: a worker may have other packages, and another Python."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.is_relative_to(library) for library in libraries)


class _Pickler(cloudpickle.CloudPickler):
    """Writes only the name of a global of `__main__` that is of one of `kinds`."""

    def __init__(self, file: io.BytesIO, kinds: tuple[type, ...]) -> None:
        super().__init__(file)
        self._names = {
            id(value): name
            for name, value in vars(sys.modules["__main__"]).items()
            if isinstance(value, kinds)
            and (getattr(value, "__module__", None) == "__main__" or not isinstance(value, type | FunctionType))
        }

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, script: ModuleType | None) -> None:
        super().__init__(file)
        self._script = script

    def persistent_load(self, name: str) -> Any:
        if not hasattr(self._script, name):
            raise InputError(
                f"agent: a worker that imports your script finds no {name}. Define it outside `if __name__`."
            )
        return getattr(self._script, name)


def _import_script(path: str) -> ModuleType:
    specification = importlib.util.spec_from_file_location(SCRIPT_MODULE, path)
    assert specification and specification.loader
    sys.modules[SCRIPT_MODULE] = module = importlib.util.module_from_spec(specification)
    with suppress(ScriptReachedFit):
        specification.loader.exec_module(module)
    return module


class PickledByValue:
    """Arrives in an actor as `value` itself. The code of a user's algorithm travels with it, and need not be there."""

    def __init__(self, value: Any, modules: Sequence[str]) -> None:
        own = [sys.modules[name] for name in modules if name in sys.modules]
        try:
            for module in own:
                cloudpickle.register_pickle_by_value(module)
            self._pickled = cloudpickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"algorithm: its losses and its memory must be sent to other processes, and cannot: {error}"
            ) from None
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)

    def __reduce__(self) -> Any:
        return pickle.loads, (self._pickled,)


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
