"""`agl serve`."""

import functools
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from agl_ray.algorithm.hosting import Hosting
from agl_ray.algorithm.registry import algorithm_of
from agl_ray.cli.inputs import agent_of
from agl_ray.config.tasks import load_tasks
from agl_ray.litagent.imports import resolve_in_driver
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.pool import WorkerSpec
from agl_ray.swarm.server.routes import SwarmRoutes
from agl_ray.swarm.server.scheduler import RunRequest, RunScheduler
from agl_ray.swarm.server.settings import Settings
from agl_ray.tracer import AgentOpsTracer
from agl_ray.utils.http import HttpServer

_FAREWELL_S = (3.0, 30.0)  # clients may learn that the run is over until none has asked for the first, or the second


def serve_swarm(file: Path | None, overrides: Sequence[str], host: str, port: int) -> None:
    scheduler = RunScheduler(settings := Settings(file, overrides))
    config, worker_spec, val_tasks = settings.written, None, None
    if config.agent and config.data and config.data.val:
        val_tasks = load_tasks("data.val", config.data.val)
        resolve_in_driver(agent := agent_of(config, settings.folders))
        worker_spec = WorkerSpec(agent, LitAgentRunner(AgentOpsTracer()))
    routes = SwarmRoutes(scheduler)
    server = HttpServer(routes.app(), host, port, "swarm server")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(f"The swarm server is at {server.url}", flush=True)
        if config.agent or config.data:
            used = "agent and data.val serve only to validate" if worker_spec else "agent and data are not used"
            print(f"Clients bring the training tasks, so the config's {used}.", flush=True)
        if file and settings.names_model:
            scheduler.start(None)
        else:
            print("Waiting for a job.", flush=True)
        scheduler.run(functools.partial(_train, settings, worker_spec, val_tasks))
        done = time.monotonic()
        while time.monotonic() < min(max(routes.last_request, done) + _FAREWELL_S[0], done + _FAREWELL_S[1]):
            time.sleep(0.2)
    finally:
        server.stop()


def _train(settings: Settings, worker_spec: WorkerSpec | None, val_tasks: object, order: RunRequest) -> bool:
    """True if the run has done all its steps."""
    from agl_ray.training.backends.ray.session import count_gpus

    order.config = config = settings.fitted(order.job, order.fresh, count_gpus() if order.job else 0)
    hosting = Hosting(worker_spec=worker_spec, state=order.state)
    try:
        run = algorithm_of(config).train_weights(hosting, None, val_tasks)
    except Exception as error:
        if hosting.finish.is_set():  # SIGTERM was meant for the server, not only for its run
            sys.exit(f"The run failed as it was being stopped: {error}")
        raise
    return run.checkpoints.newest_step() >= config.train.steps
