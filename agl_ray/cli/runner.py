"""`agl runner`: rollout workers alone, without Ray."""

import signal
from contextlib import suppress
from pathlib import Path

from agl_ray.litagent.source import AgentName, resolve_agent
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.pool import ForkedWorker, WorkerPool, WorkerSpec
from agl_ray.store import LightningStoreClient
from agl_ray.tracer import AgentOpsTracer
from agl_ray.utils.logs import setup_logging


def run_runners(agent: str, url: str, count: int, concurrency: int) -> None:
    store = LightningStoreClient(url)
    worker_spec = WorkerSpec(
        resolve_agent(AgentName(agent, (Path.cwd(),))), LitAgentRunner(AgentOpsTracer(), concurrency=concurrency)
    )
    setup_logging(color=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Running {agent} for {store.server_address}: processes {count}, rollouts in each {concurrency}.", flush=True)
    pool = WorkerPool(lambda _: ForkedWorker(worker_spec, store, None), count, store)
    with suppress(KeyboardInterrupt), pool.running(grace_s=0):
        pool.finished.wait()
