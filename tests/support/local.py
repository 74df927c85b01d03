"""The real store, proxy, runner, engine and learner in one process, without Ray."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import uvicorn

from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.litagent.source import resolve_agent
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_app, policy_resource
from agl_ray.runner import LitAgentRunner
from agl_ray.tracer import AgentOpsTracer
from agl_ray.training.backend import memory_routes
from agl_ray.training.learner.learner import Learner
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.sampler import EngineSettings, start_replica
from agl_ray.types.calls import Weights
from agl_ray.utils.http import listen


@asynccontextmanager
async def serving(app):
    """Serves on loopback, from the running event loop. Yields the URL."""
    listener = listen("127.0.0.1", 0, "test")
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


def local_replica(folder, precision="fp32", frozen=False, image_options=None):
    settings = EngineSettings("torch", str(folder), precision, 8192, 0.3, False, 1, frozen and str(folder))
    return start_replica(replace(settings, image_options=image_options or {}))


def generate_with(replica):
    async def generate(prompt, sampling, weights, group, on_tokens=None):
        return await replica.generate(prompt, sampling, weights, on_tokens)

    return generate


class LocalMemory:
    def __init__(self, spec, checkpoint):
        self.plain = spec.start(checkpoint and checkpoint / "memory.json")

    async def read(self, method, *arguments):
        return getattr(self.plain, method)(*arguments)

    update = read


class LocalBackend:
    def __init__(self, config, run, store, agent, algorithm=None):
        self.store, algorithm = store, algorithm or load_algorithm(config)
        self.memory = algorithm.memory() and LocalMemory(algorithm.memory(), run.checkpoints.newest())
        self.routes = self.memory and memory_routes(algorithm.memory(), self.memory)
        model = config.model
        self.replica = local_replica(model.name, model.precision, config.has_frozen_model, config.images.processor)
        self.learner = Learner(config, algorithm.objective(), Rank(), run.checkpoints.newest())
        self._scratch, self.run_id = run.scratch, run.id
        self._runner = LitAgentRunner(AgentOpsTracer(), concurrency=config.rollout.concurrency)
        self._runner.init(resolve_agent(agent))
        self._runner.init_worker(0, store)
        self._work = None

    async def roll_out(self):
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._runner.run_queue())
        await asyncio.wait([self._work], timeout=0.05)
        if self._work.done():
            self._work.result()

    async def stop(self):
        if self._work:
            self._work.cancel()
            await asyncio.wait([self._work])
        for engine in self.replica.engines:
            engine.close()

    async def take_times(self):
        return self.replica.take_times()

    async def learn(self, updates):
        names = list({name for update in updates for name in update})
        return self.learner.learn(await self.store.get_trajectories(names), updates)

    async def save(self, folder):
        self._saving = self.learner.start_saving(nullcontext(folder))
        if self.memory:
            (folder / "memory.json").write_text(self.memory.plain.dumps())

    async def saved(self):
        await asyncio.wrap_future(self._saving)

    async def publish(self, version):
        self.learner.version = version
        self.learner.export(folder := self._scratch / f"weights-{version}")
        await self.store.publish_weights(self.run_id, Weights(version, str(folder)))


@asynccontextmanager
async def local_backend(algorithm, run, store, agent, generate=None):
    backend = LocalBackend(config := algorithm.config, run, store, agent, algorithm)
    parts = generate or generate_with(backend.replica), backend.routes
    async with serving(policy_app(config, ProxySettings().with_models_of(config), store, run.id, *parts)) as url:
        await store.update_resources(run.id, {"main_llm": policy_resource(config, url)})
        await backend.publish(run.checkpoints.newest_step())
        try:
            yield backend
        finally:
            await backend.stop()
