"""Takes rollouts from the store, runs the agent on each, and reports how it went."""

import asyncio
import time
from typing import Any

from agl_ray.litagent import LitAgent
from agl_ray.litagent.agent import entry_point
from agl_ray.litagent.copies import copy_agent
from agl_ray.runner.jobs import Job, Jobs
from agl_ray.runner.network import wait_until_listening
from agl_ray.runner.report import Report, report_on
from agl_ray.store import LightningStore
from agl_ray.tracer import Trace
from agl_ray.types import AttemptedRollout, NamedResources, ProxyLLM, SpanCoreFields

HEARTBEAT_S = 2.0


class Runner:
    def __init__(self, agent: LitAgent[Any], store: LightningStore, worker_id: str, concurrency: int) -> None:
        self.jobs = Jobs(concurrency)
        self._agent = agent
        self._store = store
        self._worker_id = worker_id
        self._concurrency = concurrency
        self._superseded: dict[str, asyncio.Future[None]] = {}  # by attempt id; done once the attempt counts no more

    async def run_queue(self) -> list[AttemptedRollout]:
        """Works until the queue is empty and nothing of its own is running. Returns the rollouts that it finished."""
        running: dict[asyncio.Task[bool], AttemptedRollout] = {}
        finished: list[AttemptedRollout] = []
        next_heartbeat = 0.0
        while True:
            if time.monotonic() >= next_heartbeat:
                await self._heartbeat(list(running.values()))
                next_heartbeat = time.monotonic() + HEARTBEAT_S
            if room := self._concurrency - len(running):
                taken = await self._store.dequeue_many_rollouts(limit=room, worker_id=self._worker_id)
                running |= {asyncio.create_task(self._attempt(rollout)): rollout for rollout in taken}
            if not running:
                return finished
            done, _ = await asyncio.wait(running, timeout=HEARTBEAT_S, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                rollout = running.pop(task)
                if task.result():
                    finished.append(rollout)

    async def _heartbeat(self, rollouts: list[AttemptedRollout]) -> None:
        held = [(rollout.rollout_id, rollout.attempt.attempt_id) for rollout in rollouts]
        for attempt_id in await self._store.renew_leases(self._worker_id, held):
            if superseded := self._superseded.pop(attempt_id, None):
                superseded.set_result(None)

    async def _attempt(self, rollout: AttemptedRollout) -> bool:
        attempt, limit = rollout.attempt, rollout.config.timeout_seconds
        self._superseded[attempt.attempt_id] = superseded = asyncio.get_running_loop().create_future()
        resources = await self._resources(rollout)
        job = self._start(rollout, resources)
        ending = asyncio.wrap_future(job.ending)
        timeout = None if limit is None else attempt.start_time + limit - time.time()
        await asyncio.wait([ending, superseded], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        self._superseded.pop(attempt.attempt_id, None)
        if ending.done():
            report = report_on(ending.result())
        else:
            if limit is not None and time.time() > attempt.start_time + limit - 0.1:
                error = f"The agent was waiting here:\n{job.whereabouts()}It ran past rollout.timeout_s ({limit:g} s)."
                report = Report("timeout", metadata={"error": error})
            else:
                report = Report("failed", metadata={"error": "The attempt was cancelled or replaced while it ran."})
            await self.jobs.abandon(job)
        if report.metadata.get("network_fault"):
            for resource in resources.values():
                if isinstance(resource, ProxyLLM):
                    await wait_until_listening(resource.endpoint)
        return await self._store.finish_attempt(
            rollout.rollout_id,
            attempt.attempt_id,
            report.status,
            last_spans=report.spans,
            metadata=report.metadata,
            may_retry=report.may_retry,
        )

    async def _resources(self, rollout: AttemptedRollout) -> NamedResources:
        if rollout.resources_id is None:
            update = await self._store.get_latest_resources()
        else:
            update = await self._store.get_resources_by_id(rollout.resources_id)
        resources = update.resources if update else {}
        for resource in resources.values():
            if isinstance(resource, ProxyLLM):  # so that calls to the bare `endpoint` are recorded too
                resource.endpoint = resource.get_base_url(rollout.rollout_id, rollout.attempt.attempt_id)
        return resources

    def _start(self, rollout: AttemptedRollout, resources: NamedResources) -> Job:
        loop = asyncio.get_running_loop()
        own = rollout.model_copy(deep=True)  # the agent may change what it is given

        def record(span: SpanCoreFields) -> None:
            # Waiting keeps the span in its place among the model calls.
            write = self._store.append_spans(rollout.rollout_id, rollout.attempt.attempt_id, [span])
            asyncio.run_coroutine_threadsafe(write, loop).result()

        def call() -> Any:
            agent, _ = copy_agent(self._agent)
            return entry_point(agent, own.mode)(own.input, resources=resources, rollout=own)

        def run_sync() -> Any:
            with Trace(record).activate():
                return call()

        async def run_async() -> Any:
            with Trace(record).activate():
                return await call()

        return self.jobs.start_async(run_async) if self._agent.is_async() else self.jobs.start_sync(run_sync)
