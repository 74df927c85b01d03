"""Rollouts without training. Store, proxy, engine and agent all run in this process, so there is no Ray to wait for."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from agl_ray.config import Config
from agl_ray.litagent import LitAgent
from agl_ray.llm_proxy.hosted import HostedSettings, ModelConfig
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_app, policy_resource
from agl_ray.loop.batches import rules_of
from agl_ray.loop.terminal import Terminal
from agl_ray.runner import LitAgentRunner
from agl_ray.serving import LOOPBACK, HttpServer
from agl_ray.store import LightningStore, lifecycle
from agl_ray.tracer import AgentOpsTracer
from agl_ray.types import RolloutMode
from agl_ray.types.training import Group

TRIAL = "trial"  # its run id


class Trial:
    def __init__(self, config: Config, store: LightningStore, terminal: Terminal, hosted: ModelConfig | None) -> None:
        """`hosted` answers in place of the config's model."""
        self._config, self._store, self._terminal, self._hosted = config, store, terminal, hosted

    async def play(self, agent: LitAgent[Any], tasks: Sequence[Any], tries: int, mode: RolloutMode) -> list[Group]:
        config, store, batch = self._config, self._store, (TRIAL, 1, mode)
        runner = LitAgentRunner[Any](
            AgentOpsTracer(), concurrency=max(1, config.rollout.workers) * config.rollout.concurrency
        )
        self._terminal.activity("loading the model")
        with self._endpoint() as url, runner.run_context(agent=agent, store=store), _quiet_runner():
            llm = policy_resource(config, url)
            llm.model = self._hosted["model_name"] if self._hosted else llm.model
            await store.update_resources(TRIAL, {"main_llm": llm})
            retries, seed, agent_match = rules_of(config)
            await store.open_batch(*batch, tasks, tries, retries, seed, agent_match or agent.trained_agents)
            work = asyncio.create_task(runner.iter())
            try:
                while (done := lifecycle.progress(await store.count_batch(*batch)))[0] < done[1]:
                    self._terminal.activity("{}/{} rollouts".format(*done))
                    if (await asyncio.wait([work], timeout=0.2))[0]:
                        work.result()
            finally:
                work.cancel()
                await asyncio.wait([work])
        for notice in await store.get_notices(*batch):
            self._terminal.warn_once(notice.code, f"{notice.message} (In {notice.count} calls.)")
        return await store.get_groups(*batch)

    @contextmanager
    def _endpoint(self) -> Iterator[str]:
        with ExitStack() as stack:
            app = self._hosted_app(self._hosted) if self._hosted else self._own_app(stack)
            server = HttpServer(app, LOOPBACK, 0, "proxy")
            stack.callback(server.stop)
            yield server.url

    def _hosted_app(self, model: ModelConfig) -> Any:
        from agl_ray.llm_proxy.endpoint import Endpoint
        from agl_ray.llm_proxy.hosted import HostedModels
        from agl_ray.llm_proxy.routes import proxy_app

        settings = HostedSettings([model], {"num_retries": 2}, ask_for_token_ids=False)
        return proxy_app(Endpoint(None, HostedModels(self._store, settings)))

    def _own_app(self, stack: ExitStack) -> Any:
        from agl_ray.algorithm.weight_training import read_model
        from agl_ray.engines import EngineSettings, Replica, start_engine
        from agl_ray.model.files import model_folder
        from agl_ray.model.loading import pick_device

        model, sampler = self._config.model, self._config.sampler
        sampler.check_engine()
        context = read_model(model.name, sampler.max_context).max_context
        kind = sampler.engine_on(gpus=pick_device().type == "cuda")
        settings = EngineSettings(
            kind, model.name, model.precision, context, sampler.gpu_memory, False, sampler.tensor_parallel
        )
        engine = start_engine(settings)
        stack.callback(engine.close)
        replica = Replica(engine, str(model_folder(model.name)))

        async def generate(prompt: Any, sampling: Any, weights: Any, group: str | None) -> Any:
            return await replica.generate(prompt, sampling, weights)

        return policy_app(self._config, ProxySettings(), self._store, TRIAL, generate)


@contextmanager
def _quiet_runner() -> Iterator[None]:
    """It logs each failed attempt, and the caller reports those once."""
    logger = logging.getLogger(LitAgentRunner.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
