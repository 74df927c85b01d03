"""What an actor does with its process: its log file, its share of cores and memory, and its HTTP server."""

import ctypes
import os
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray

from agl_ray.loop.run_folder import RunFolder
from agl_ray.serving import HttpServer
from agl_ray.types import RunError


def enter_run(run: RunFolder, role: str, index: int = 0) -> None:
    """Sends this process's output to the run's logs, and lists it for `agl status`."""
    if not run.scratch.is_dir():
        raise RunError(
            f"The {role} on {socket.gethostname()} cannot see {run.path}. Put run.dir on a disk that all nodes share."
        )
    with (run.logs / f"{role}-{index}.log").open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    run.register(role, index, run.url_of(role))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # with huge pages torch spends a tenth less of a step on faults


def take_cores(sharers: int) -> None:
    """Ray gives a fractional CPU one thread. Sampler and learner take turns, so each may use the whole node."""
    import torch

    here = ray.get_runtime_context().get_node_id()
    cpus = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    cores = min(int(cpus), psutil.cpu_count(logical=False) or 1)
    torch.set_num_threads(max(1, cores // sharers))


def return_free_memory() -> None:
    """glibc keeps what a process has freed. The parts take turns, so each hands it back as its turn ends."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def serve_http(run: RunFolder, role: str, app: Any, host: str, port: int) -> None:
    """Serves `app` from a thread. After a restart it takes the port that it had."""
    run.register(role, 0, HttpServer(app, host, urlsplit(run.url_of(role) or "").port or port, role).url)
