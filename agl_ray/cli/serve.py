"""`agl serve`."""

import functools
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from agl_ray.algorithm.weight_training import algorithm_of_tree
from agl_ray.cli.inputs import worker_of
from agl_ray.config.sources import load_data
from agl_ray.litagent.configured import agent_of
from agl_ray.litagent.source import resolve_in_driver
from agl_ray.runner.pool import WorkerSpec
from agl_ray.swarm.server.routes import SwarmRoutes
from agl_ray.swarm.server.scheduler import RunRequest, RunScheduler, Settings
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.utils.http import HttpServer

# The server outlives its run so that clients learn that it is over: until they fall silent, and for a limited time.
_SILENCE_S, _LONGEST_S = 3.0, 30.0


def serve_swarm(file: Path | None, overrides: Sequence[str], host: str, port: int) -> None:
    scheduler = RunScheduler(settings := Settings(file, overrides))
    config, worker, val_tasks = settings.written, None, None
    if (config.agent or config.sources_with_agents) and config.data and config.data.val:
        val_tasks, worker = load_data("data.val", config.data.val), worker_of(agent_of(config, settings.folders))
        if config.agent:
            resolve_in_driver(worker.agent)
    routes = SwarmRoutes(scheduler)
    server = HttpServer(routes.app(), host, port, "swarm server")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(f"The swarm server is at {server.url}", flush=True)
        if config.agent or config.data:
            used = "agent and data.val serve only to validate" if worker else "agent and data are not used"
            print(f"Clients bring the training tasks, so the config's {used}.", flush=True)
        if file and settings.names_model:
            scheduler.start(None)
        else:
            print("Waiting for a job.", flush=True)
        scheduler.run(functools.partial(_train, settings, worker, val_tasks))
        done = time.monotonic()
        while time.monotonic() < min(max(routes.last_request, done) + _SILENCE_S, done + _LONGEST_S):
            time.sleep(0.2)
    finally:
        server.stop()


def _train(settings: Settings, worker: WorkerSpec | None, val_tasks: object, request: RunRequest) -> bool:
    """True if the run has done all its steps."""
    from agl_ray.training.backends.ray.session import count_gpus

    request.config = config = settings.fitted(request.job, request.fresh, count_gpus() if request.job else 0)
    spec, controls = RunSpec(config, val_tasks=val_tasks, worker=worker, swarm=request.state), RunControls()
    try:
        run = algorithm_of_tree(config.model_dump(), settings.folders).launch(spec, controls)
    except Exception as error:
        if controls.finish.is_set():  # SIGTERM was meant for the server, not only for its run
            sys.exit(f"The run failed as it was being stopped: {error}")
        raise
    return run.checkpoints.newest_step() >= run.last_step(config.train)
