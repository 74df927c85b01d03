"""What an actor does with its process: its share of cores and memory, and its HTTP server."""

import http.client
import os
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray

from agl_ray.training.backends.ray.context import Heartbeat
from agl_ray.utils import access
from agl_ray.utils.heap import keep_freed_memory
from agl_ray.utils.http import HttpServer

# How long a waiting thread spins before it sleeps. At OpenMP's 300,000, one that shares a core with the thread that it
# waits for holds that up, and a busy neighbour makes decoding four times slower.
SPINS = "1000"


def take_cores(sharers: int) -> None:
    """Ray gives a fractional CPU one thread. The node's cores are divided among those that work at the same time."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # with huge pages torch spends a tenth less of a step on faults
    os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
    keep_freed_memory()
    import torch

    here = ray.get_runtime_context().get_node_id()
    cpus = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpus
    cores = int(min(cpus, allowed, psutil.cpu_count(logical=False) or 1))
    torch.set_num_threads(max(1, cores // sharers))


def serve_http(
    heartbeat: Heartbeat, role: str, app: Any, host: str, port: int, health: str, token: str | None = None
) -> str:
    """Serves `app` from a thread, and beats only while it answers. After a restart it takes the port that it had."""
    server = HttpServer(app, host, urlsplit(heartbeat.url or "").port or port, role)

    def probe() -> None:
        own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        with closing(http.client.HTTPConnection(own, server.port)) as connection:
            connection.request("GET", health, headers=access.bearer(token))
            connection.getresponse().read()

    heartbeat.announce(server.url)
    heartbeat.progress = probe
    return server.url
