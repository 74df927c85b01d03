"""Compiles the kernels for this processor, once, and calls them."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fPIC", "-fvisibility=protected")
_TO_C: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_float, NoneType: ctypes.c_void_p}


@functools.cache
def why_no_kernels() -> str | None:
    try:
        _library()
    except subprocess.CalledProcessError as error:
        complaints = [line for line in error.stderr.splitlines() if "error" in line]
        return complaints[0] if complaints else f"{error.cmd[0]} ended with status {error.returncode}"
    except OSError as error:
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return None


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and not why_no_kernels()


def kernel_notices(device: torch.device) -> list[str]:
    if device.type != "cpu" or has_kernels(device):
        return []
    return [
        f"The model runs on torch alone, which is slower, because our CPU kernels could not be built: "
        f"{why_no_kernels()}. They need a C++ compiler, as `c++` or in CXX, and a writable {_cache_folder()}."
    ]


def multiplies_bf16() -> bool:
    """Whether the linear layer takes bf16 on this processor."""
    return bool(_library().multiplies_bf16())


def run_kernel(name: str, *arguments: Any) -> None:
    """A kernel sees only where a tensor starts, so each must be contiguous and of the type that the kernel takes."""
    getattr(_library(), name)(*[_TO_C.get(type(argument), _address)(argument) for argument in arguments])


def _address(holder: Tensor | ctypes.Structure) -> ctypes.c_void_p:
    return ctypes.c_void_p(holder.data_ptr() if isinstance(holder, Tensor) else ctypes.addressof(holder))


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agl-ray")


@functools.cache
def _library() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    # The macros name the compiler's version and the processor's features, so unlike machines can share a home folder.
    macros = sorted(_run(*compiler, "-x", "c++", "-dM", "-E", os.devnull).splitlines())
    sources = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")])
    recipe = repr([compiler, macros, torch.__version__, [source.read_text() for source in sources]])
    file = _cache_folder() / f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not file.exists():
        _compile(compiler, file)
    return ctypes.CDLL(str(file))


def _compile(compiler: list[str], file: Path) -> None:
    """Of several processes, one compiles and the others wait. The file appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    linking = "-shared", "-L", Path(torch.__file__).with_name("lib"), "-ltorch_cpu"
    with FileLock(file.with_suffix(".lock")):
        if file.exists():
            return
        draft = file.with_suffix(".draft")
        _run(*compiler, *sorted(_SOURCES.glob("*.cpp")), *linking, "-o", draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(file)


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout
