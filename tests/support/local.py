"""The real store, proxy, runner, engine and learner in one process, without Ray."""

import asyncio
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn

from agl_ray.chat import ChatCodec
from agl_ray.engines import EngineSettings, Replica, start_engine
from agl_ray.learner.learner import Learner
from agl_ray.learner.sharding import Rank
from agl_ray.litagent.imports import resolve_agent
from agl_ray.llm_proxy import Recorder, proxy_app
from agl_ray.runner import Runner
from agl_ray.store import lifecycle
from agl_ray.types import ProxyLLM
from agl_ray.types.training import Weights


@asynccontextmanager
async def serving(app):
    """Serves on loopback, from the running event loop. Yields the URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


def local_replica(folder):
    return Replica(start_engine(EngineSettings("torch", str(folder), "fp32", 512, 0.3, False)), str(folder))


def generate_with(replica):
    return lambda prompt, sampling, weights, group: replica.generate(prompt, sampling, weights)


class LocalBackend:
    def __init__(self, config, run, store, agent):
        self.store = store
        self.replica = local_replica(config.model.name)
        self.learner = Learner(config, Rank(), run.checkpoints.newest())
        self._scratch = run.scratch
        self._runner = Runner(resolve_agent(agent), store, "worker", config.rollout.concurrency)

    async def run_batch(self, step, mode, on_progress):
        if (await self.store.count_batch(step, mode)).keys() & lifecycle.WAITING:
            await self._runner.run_queue()

    async def learn(self, credits):
        return self.learner.step(await self.store.get_trajectories(list(credits)), credits)

    async def save(self, folder):
        self.learner.save(folder)

    async def publish(self, version):
        self.learner.export(folder := self._scratch / f"weights-{version}")
        await self.store.publish_weights(Weights(version, str(folder)))


@asynccontextmanager
async def local_backend(config, run, store, agent):
    backend = LocalBackend(config, run, store, agent)
    codec = ChatCodec(Path(config.model.name), config.sampler.max_context)
    async with serving(proxy_app(Recorder(store, codec, generate_with(backend.replica), config.sampler))) as url:
        await store.update_resources("policy", {"main_llm": ProxyLLM(endpoint=f"{url}/v1", model="tiny")})
        await backend.publish(run.checkpoints.newest_step())
        yield backend
