"""Sends an agent, its runner and its hooks to a Ray worker."""

import importlib.util
import io
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from agl_ray.litagent import LitAgent
from agl_ray.litagent.imports import SCRIPT_MODULE, ScriptReachedFit
from agl_ray.runner.crew import Crew
from agl_ray.types import Hook, InputError


@dataclass(frozen=True)
class PackedCrew:
    """With the surroundings in which the driver imported it."""

    pickled: bytes
    script: str | None  # the file to take the definitions of `__main__` from
    import_path: list[str]
    working_folder: Path
    arguments: list[str]

    @classmethod
    def of(cls, crew: Crew) -> "PackedCrew":
        """By value if that works, since it also carries what the script set up after its imports. Else by name."""
        script = getattr(sys.modules["__main__"], "__file__", None)
        by_name: list[tuple[type, ...]] = [(), (type, FunctionType), (type, FunctionType, LitAgent, Hook)]
        for kinds in by_name if script else by_name[:1]:
            try:
                _Pickler(data := io.BytesIO(), kinds).dump(crew)
            except Exception as error:
                failure = error
                continue
            paths = [str(Path(entry).absolute()) for entry in sys.path]
            return cls(
                data.getvalue(), str(Path(script).resolve()) if script and kinds else None, paths, Path.cwd(), sys.argv
            )
        raise InputError(
            f"agent: it cannot be sent to the workers ({failure}). Create clients and locks inside the rollout, "
            "or define the agent at the top level of a file."
        )

    def unpack(self) -> Crew:
        os.chdir(self.working_folder)
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        sys.argv = self.arguments
        return _Unpickler(io.BytesIO(self.pickled), _import_script(self.script) if self.script else None).load()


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
