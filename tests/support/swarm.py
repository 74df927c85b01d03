"""`agl serve` with all of its real parts but Ray: the loop runs on a local backend, in a thread."""

import asyncio
import threading
from contextlib import contextmanager, suppress

from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_app
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import Project
from agl_ray.swarm.server.routes import SwarmRoutes
from agl_ray.swarm.server.scheduler import RunScheduler, Settings
from agl_ray.training.context import RunContext
from agl_ray.training.launch import train_on_source
from agl_ray.training.spec import RunSpec
from agl_ray.utils.http import HttpServer
from tests.support import agents
from tests.support.fitting import opened
from tests.support.local import LocalBackend, generate_with, serving


class _Ended(BaseException):
    pass


@contextmanager
def local_swarm(folder, model, *overrides, generate=None, port=0):
    """Yields the URL. The run is in `folder`, and starts with the first job or claim."""
    tiny = ["model.precision=fp32", "sampler.max_tokens=6", "train.batch_size=2", "algorithm.group_size=2"]
    tiny.append("train.lr=1e-6")
    engine = RunScheduler(settings := Settings(None, [f"model.name={model}", f"run.dir={folder}", *tiny, *overrides]))
    leaving = threading.Event()

    async def learn(config, run, store, state):
        backend = LocalBackend(config, run, store, agents.letters)
        app = policy_app(config, ProxySettings(), store, run.id, generate or generate_with(backend.replica))
        async with serving(app) as url:
            run.register("proxy", 0, url)
            await backend.publish(run.checkpoints.newest_step())
            algorithm = load_algorithm(config)
            context = RunContext(config, algorithm.traits, run, backend, RunConsole(config.train.steps))
            await train_on_source(algorithm, RunSpec(config, swarm=state), context)

    def one_run(order):
        if leaving.is_set():
            raise _Ended
        order.config = config = settings.fitted(order.job, order.fresh, gpus=0)
        run, project = RunFolder(folder), Project.of(config, None, None, None)
        with opened(run, load_algorithm(config), project) as store:
            asyncio.run(learn(config, run, store, order.state))
        return run.checkpoints.newest_step() >= config.train.steps

    def serve():
        with suppress(_Ended):
            engine.run(one_run)

    server = HttpServer(SwarmRoutes(engine).app(), "127.0.0.1", port, "swarm server")
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield server.url
    finally:
        leaving.set()
        engine.start(None, force_restart=True)
        thread.join()
        server.stop()
