"""The local backend: store, proxy and sampler run in this process, and the agent in others. It needs no Ray."""

import asyncio
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from agl_ray.config import Config
from agl_ray.llm_proxy.hosted import HostedSettings, ModelConfig
from agl_ray.llm_proxy.policy_endpoint import policy_app, policy_resource
from agl_ray.runner.pool import ForkedWorker, RunnerBundle, SpawnedWorker, WorkerPool
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore, LightningStoreClient
from agl_ray.training.backend import MemoryHandle
from agl_ray.training.sampler import Replica, start_replica
from agl_ray.training.spec import RunSpec
from agl_ray.types.calls import Ids, OnTokens, Reply, Sampling, Weights
from agl_ray.utils import access
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import HttpServer

_POLL_S = 0.1
LOCAL_RUN = "local"  # the id of a run that has no folder


class LocalBackend:
    """It has no learner, so by itself it serves `agl dev` and `agl eval`. `TinkerBackend` adds a remote one."""

    memory: MemoryHandle | None = None

    def __init__(self, spec: RunSpec, run: RunFolder | None = None) -> None:
        self._spec, self._config, self._run = spec, spec.config, run

    @property
    def run_id(self) -> str:
        return self._run.id if self._run else LOCAL_RUN

    @contextmanager
    def started(self, console: RunConsole) -> Iterator[None]:
        self._console = console
        with ExitStack() as stack:
            self.store = self._open_store(stack)
            # The workers come first, so that a fork does not copy the sampler's threads.
            self._pool = stack.enter_context(self._workers(self._client_for_workers(stack)))
            self._serve_proxy(stack, self._start_sampler(stack))
            yield

    async def roll_out(self) -> None:
        if self._pool.error:
            raise self._pool.error
        await asyncio.sleep(_POLL_S)

    def _open_store(self, stack: ExitStack) -> LightningStore:
        assert self._spec.store
        return self._spec.store

    def _client_for_workers(self, stack: ExitStack) -> LightningStore:
        if isinstance(self.store, LightningStoreClient):
            return self.store
        from agl_ray.store.routes import store_app

        port = self._config.store.port if self._run else None
        own_token = self._run.own_token() if self._run else secrets.token_hex(24)
        token = access.token() or (None if port else own_token)  # a port that the user chose is for others
        server = HttpServer(store_app(self.store, run_token=token), self._spec.store_host, port or 0, "store")
        stack.callback(server.stop)
        if self._run:
            self._run.register("store", 0, server.url)
            if token and token == own_token:
                access.leave_run_token(server.url, self._run.token_file)
        client = LightningStoreClient(server.url)
        client.token = token
        return client

    def _workers(self, store: LightningStore) -> AbstractContextManager[WorkerPool]:
        """One process does the work of all, so that its output and its breakpoints are the user's."""
        assert self._spec.worker
        worker = self._spec.worker.with_concurrency(
            max(1, self._config.rollout.workers) * self._config.rollout.concurrency
        )
        return WorkerPool(lambda _: SpawnedWorker(worker, store, None), 1, self.store).running(grace_s=0)

    def _start_sampler(self, stack: ExitStack) -> Replica | None:
        """None if a hosted model answers every call."""
        spec, config = self._spec, self._config
        if spec.hosted_policy and not config.has_frozen_model:
            return None
        self._console.activity("loading the model")
        from agl_ray.model.loading import pick_device

        config.sampler.check_engine()
        spec.check_images()
        settings = spec.engine_settings(config.sampler.engine_on(gpus=pick_device().type == "cuda"), shares_gpu=False)
        replica = start_replica(settings)
        for engine in replica.engines:
            stack.callback(engine.close)
        return replica

    def _serve_proxy(self, stack: ExitStack, replica: Replica | None) -> None:
        spec, config, settings = self._spec, self._config, self._spec.proxy
        if spec.hosted_policy:
            settings = replace(settings, hosted=_in_place_of_policy(settings.hosted, spec.hosted_policy, config))

        async def generate(
            prompt: Ids, sampling: Sampling, at_least: Weights, which: int | None, on_tokens: OnTokens | None = None
        ) -> tuple[Reply, int]:
            assert replica
            return await replica.generate(prompt, sampling, at_least, on_tokens)

        app = policy_app(config, settings, self.store, self.run_id, generate if replica else None)
        server = HttpServer(app, settings.host, settings.port, "proxy")
        stack.callback(server.stop)
        if self._run:
            self._run.register("proxy", 0, server.url)
        llm = policy_resource(config, server.url)
        if spec.hosted_policy:
            llm.model = spec.hosted_policy["model_name"]
        run_coroutine(self.store.update_resources(self.run_id, {"main_llm": llm} | spec.resources))


@contextmanager
def worker_processes(
    work: RunnerBundle, store: LightningStore, count: int, shared: bool, grace_s: float
) -> Iterator[WorkerPool]:
    """Forks, or actors if Ray is running. On a `shared` store they take ids that another program's will not have."""

    def worker_id(index: int) -> int:
        return secrets.randbelow(10**9) if shared else index

    has_ray = os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    with ExitStack() as stack:
        if count and has_ray:
            from agl_ray.training.backends.ray.session import ray_session
            from agl_ray.training.backends.ray.user_code import PickledWorkerSpec
            from agl_ray.training.backends.ray.workers import ActorWorker

            pickled = PickledWorkerSpec.of(work)
            stack.enter_context(ray_session())
            pool = WorkerPool(lambda index: ActorWorker(pickled, store, worker_id(index)), count, store)
        else:
            pool = WorkerPool(lambda index: ForkedWorker(work, store, worker_id(index)), count, store)
        yield stack.enter_context(pool.running(grace_s))


def _in_place_of_policy(others: HostedSettings, model: ModelConfig, config: Config) -> HostedSettings:
    """The hosted model gets the policy's names, and the settings that the config gives the policy's validation."""
    wanted = {"temperature": config.sampler.val_temperature, "max_tokens": config.sampler.max_tokens}
    overrides = {field: value for field, value in wanted.items() if value is not None}
    roles = {model["model_name"]: "policy"} | config.roles
    as_policy = {name: overrides if role == "policy" else {} for name, role in roles.items() if role != "frozen"}
    entries: list[ModelConfig] = [{"model_name": name, "litellm_params": model["litellm_params"]} for name in as_policy]
    return HostedSettings(
        [*others.model_list, *entries], {"num_retries": 2}, ask_for_token_ids=False, as_policy=as_policy
    )
