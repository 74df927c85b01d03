"""Rollouts without training. Store, proxy and engine run in this process and the agent in another, without Ray."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from agl_ray.config import Config
from agl_ray.llm_proxy.hosted import HostedModels, HostedSettings, ModelConfig
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_recorder, policy_resource
from agl_ray.runner import LitAgentRunner
from agl_ray.runner.handles import SpawnedWorker
from agl_ray.runner.pool import WorkerPool, WorkerSpec
from agl_ray.runs.console import RunConsole
from agl_ray.store import LightningStore, LightningStoreClient, lifecycle
from agl_ray.store.routes import store_app
from agl_ray.tracer import AgentOpsTracer
from agl_ray.training.batches import rules_of
from agl_ray.types import RolloutMode
from agl_ray.types.training import Group
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import HttpServer

if TYPE_CHECKING:
    from agl_ray.llm_proxy.recorder import Recorder

TRIAL = "trial"  # its run id


class Trial:
    def __init__(
        self,
        config: Config,
        store: LightningStore,
        console: RunConsole,
        hosted: ModelConfig | None = None,
        weights: str | None = None,
    ) -> None:
        """`hosted`, or the folder `weights`, answers in place of the config's model."""
        self._config, self._store, self._console = config, store, console
        self._hosted, self._weights = hosted, weights

    async def play(
        self, agent: Any, trained_agents: str | None, tasks: Sequence[Any], tries: int, mode: RolloutMode
    ) -> list[Group]:
        """`agent` is its `AgentName`, or a `CommandAgent`."""
        config, store, batch = self._config, self._store, (TRIAL, 1, mode)
        concurrency = max(1, config.rollout.workers) * config.rollout.concurrency
        worker_spec = WorkerSpec(agent, LitAgentRunner(AgentOpsTracer(), concurrency=concurrency))
        self._console.activity("loading the model")
        with self._worker(worker_spec) as supervisor, self._endpoint() as url:
            llm = policy_resource(config, url)
            llm.model = self._hosted["model_name"] if self._hosted else llm.model
            await store.update_resources(TRIAL, {"main_llm": llm})
            retries, seed, agent_match = rules_of(config)
            await store.open_batch(*batch, tasks, tries, retries, seed, agent_match or trained_agents)
            while not supervisor.failed.is_set():
                finished, total = lifecycle.progress(await store.count_batch(*batch))
                if finished == total:
                    break
                self._console.activity(f"{finished}/{total} rollouts")
                await asyncio.sleep(0.2)
        for notice in await store.get_notices(*batch):
            self._console.warn_once(notice.code, f"{notice.message} (In {notice.count} calls.)")
        return await store.get_groups(*batch)

    @contextmanager
    def _worker(self, worker_spec: WorkerSpec) -> Iterator[WorkerPool]:
        token = access.token() or secrets.token_hex(24)
        server = HttpServer(store_app(self._store, run_token=token), LOOPBACK, 0, "store")
        try:
            client = LightningStoreClient(server.url)._showing(token)
            with WorkerPool(lambda _: SpawnedWorker(worker_spec, client, None), self._store).running(
                1, 0
            ) as supervisor:
                yield supervisor
        finally:
            server.stop()

    @contextmanager
    def _endpoint(self) -> Iterator[str]:
        from agl_ray.llm_proxy.endpoint import Endpoint
        from agl_ray.llm_proxy.routes import proxy_app

        config, settings = self._config, ProxySettings().with_models_of(self._config).hosted
        if self._hosted:
            settings = _in_place_of_policy(settings, self._hosted, config)
        hosted = HostedModels(self._store, settings) if settings.model_list else None
        with ExitStack() as stack:
            own = None if self._hosted and not config.has_frozen_model else self._recorder(stack)
            server = HttpServer(proxy_app(Endpoint(own, hosted), config.sampler.max_calls), LOOPBACK, 0, "proxy")
            stack.callback(server.stop)
            yield server.url

    def _recorder(self, stack: ExitStack) -> "Recorder":
        from agl_ray.algorithm.weight_training import read_model
        from agl_ray.model.loading import pick_device
        from agl_ray.training.sampler import EngineSettings, start_replica

        model, sampler = self._config.model, self._config.sampler
        sampler.check_engine()
        settings = EngineSettings(
            sampler.engine_on(gpus=pick_device().type == "cuda"),
            self._weights or model.name,
            model.precision,
            read_model(model.name, sampler.max_context).max_context,
            sampler.gpu_memory,
            shares_gpu=False,
            tensor_parallel=sampler.tensor_parallel,
            frozen_model=model.name if self._config.has_frozen_model else None,
        )
        replica = start_replica(settings)
        for engine in replica.engines:
            stack.callback(engine.close)

        async def generate(prompt: Any, sampling: Any, weights: Any, group: str | None) -> Any:
            return await replica.generate(prompt, sampling, weights)

        return policy_recorder(self._config, self._store, TRIAL, generate)


def _in_place_of_policy(others: HostedSettings, model: ModelConfig, config: Config) -> HostedSettings:
    """It gets the policy's names, and the settings that the config gives the policy's validation."""
    wanted = {"temperature": config.sampler.val_temperature, "max_tokens": config.sampler.max_tokens}
    overrides = {field: value for field, value in wanted.items() if value is not None}
    roles = {model["model_name"]: "policy"} | config.roles
    as_policy = {name: overrides if role == "policy" else {} for name, role in roles.items() if role != "frozen"}
    entries: list[ModelConfig] = [{"model_name": name, "litellm_params": model["litellm_params"]} for name in as_policy]
    return HostedSettings(
        [*others.model_list, *entries], {"num_retries": 2}, ask_for_token_ids=False, as_policy=as_policy
    )
