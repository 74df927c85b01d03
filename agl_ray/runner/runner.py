"""Takes rollouts from the store, runs the agent on each, and reports how it went."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from agl_ray.litagent import LitAgent
from agl_ray.litagent.agent import copy_agent, entry_point
from agl_ray.runner.base import Runner, worker_name
from agl_ray.runner.jobs import Job, Jobs
from agl_ray.runner.leases import Leases
from agl_ray.runner.network import bypass_web_proxies, had_trouble, wait_for_proxies
from agl_ray.runner.report import Report, report_on, report_on_error
from agl_ray.store import LightningStore
from agl_ray.tracer import Tracer
from agl_ray.tracer.active import active_trace
from agl_ray.types import AttemptedRollout, ExecutionEvent, Hook, NamedResources, ProxyLLM, Rollout, RolloutMode
from agl_ray.utils import access

logger = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_S = (0.02, 0.5)  # an empty queue is asked again after the first, then less and less often
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0


class LitAgentRunner(Runner[T]):
    """`concurrency` is the rollouts in flight; above 1, each gets a copy of the agent. Unset, it is 1, or
    `rollout.concurrency` in a training run. Heartbeats always come from a thread, and carry no GPU figures.
    """

    def __init__(
        self,
        tracer: Tracer,
        max_rollouts: int | None = None,
        poll_interval: float = 5.0,
        heartbeat_interval: float = 10.0,
        interval_jitter: float = 0.5,
        heartbeat_launch_mode: str = "thread",
        heartbeat_include_gpu: bool = False,
        *,
        concurrency: int | None = None,
    ) -> None:
        if concurrency is not None and concurrency < 1:
            raise ValueError(f"concurrency must be 1 or more, not {concurrency}.")
        self.tracer, self.max_rollouts, self.concurrency = tracer, max_rollouts, concurrency
        self._poll_interval, self._heartbeat_interval = poll_interval, heartbeat_interval
        self._agent: LitAgent[T] | None = None
        self._store: LightningStore | None = None
        self._hooks: Sequence[Hook] = ()
        self.nearer_urls: dict[str, str] = {}  # proxies that stand in for others, which this machine cannot reach

    def init(self, agent: LitAgent[T], *, hooks: Sequence[Hook] | None = None, **kwargs: Any) -> None:
        self._agent, self._hooks = agent, tuple(hooks or ())
        agent.set_runner(self)
        self.tracer.init()

    def init_worker(self, worker_id: int | str, store: LightningStore, **kwargs: Any) -> None:
        self.worker_id, self._store = worker_id, store
        bypass_web_proxies()
        self.jobs = Jobs(self.concurrency or 1)
        self._leases = Leases(store, self.get_worker_id(), self._heartbeat_interval)
        self.tracer.init_worker(worker_id, store)

    def teardown_worker(self, worker_id: int | str) -> None:
        self.worker_id = self._store = None
        del self.jobs, self._leases
        self.tracer.teardown_worker(worker_id)

    def teardown(self) -> None:
        self._agent, self._hooks = None, ()
        self.tracer.teardown()

    def get_agent(self) -> LitAgent[T]:
        if self._agent is None:
            raise ValueError("The runner has no agent yet. Use it inside run_context.")
        return self._agent

    def get_store(self) -> LightningStore:
        if self._store is None:
            raise ValueError("The runner has no store yet. Use it inside run_context.")
        return self._store

    def get_worker_id(self) -> str:
        return worker_name(self.worker_id)

    async def iter(self, *, event: ExecutionEvent | None = None) -> None:
        """Takes rollouts until `event` is set or `max_rollouts` are done. It waits for a store that is down."""
        await self._work(event, None)

    async def run_queue(self, on_finished: Callable[[AttemptedRollout], None] = lambda rollout: None) -> None:
        """Works until nothing of its own is running, and the queue is empty or too many of its agents are stuck."""
        await self._work(None, on_finished)

    async def step(
        self,
        input: T,
        *,
        resources: NamedResources | None = None,
        mode: RolloutMode | None = None,
        event: ExecutionEvent | None = None,
    ) -> Rollout:
        """Runs one task without the queue, and raises what the agent raises."""
        store = self.get_store()
        resources_id = None if resources is None else (await store.add_resources(resources)).resources_id
        rollout = await store.start_rollout(input, mode, resources_id, worker_id=self.get_worker_id())
        with self._leases.beating():
            report, _ = await self._attempt(rollout)
        if report.error:
            raise report.error
        return await store.get_rollout_by_id(rollout.rollout_id) or rollout

    async def _work(self, event: ExecutionEvent | None, on_finished: Callable[[AttemptedRollout], None] | None) -> None:
        self.get_store()
        until_empty, room = on_finished is not None, self.concurrency or 1
        running: dict[asyncio.Task[tuple[Report, bool]], AttemptedRollout] = {}
        allowed = math.inf if until_empty or self.max_rollouts is None else self.max_rollouts
        pause = _POLL_S[0]
        with self._leases.beating():
            try:
                while True:
                    if (event is not None and event.is_set()) or (until_empty and running and self.jobs.stuck >= room):
                        allowed = 0
                    taken = await self._take(int(min(room - len(running), allowed)))
                    allowed -= len(taken)
                    running |= {asyncio.create_task(self._attempt(rollout)): rollout for rollout in taken}
                    pause = _POLL_S[0] if taken else min(2 * pause, _POLL_S[1], self._poll_interval)
                    if running:
                        await asyncio.wait(running, timeout=_POLL_S[1], return_when=asyncio.FIRST_COMPLETED)
                    elif until_empty or not allowed:
                        return
                    else:
                        await asyncio.sleep(pause)
                    for task in [task for task in running if task.done()]:
                        rollout = running.pop(task)
                        if not until_empty and (error := task.exception()):
                            worker = self.get_worker_id()
                            logger.error("%s could not report on %s: %r", worker, rollout.rollout_id, error)
                        elif task.result()[1] and on_finished:
                            on_finished(rollout)
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _take(self, room: int) -> list[AttemptedRollout]:
        if room <= 0:
            return []
        try:
            return await self.get_store().dequeue_many_rollouts(limit=room, worker_id=self.get_worker_id(), leased=True)
        except ConnectionError as error:
            logger.warning("%s Still trying.", error)
            return []

    async def _attempt(self, rollout: AttemptedRollout) -> tuple[Report, bool]:
        """The report, and whether it finished the rollout."""
        store, ids = self.get_store(), (rollout.rollout_id, rollout.attempt.attempt_id)
        alone = (self.concurrency or 1) == 1 and not self.jobs.stuck
        own, agent = rollout.model_copy(deep=True), self.get_agent()  # the agent may change what it is given
        began = time.monotonic()
        with self._leases.holding(rollout) as superseded:
            try:
                agent = agent if alone else copy_agent(agent)[0]
                resources = await self._resources(rollout)
                await self._tell_hooks("on_rollout_start", agent=agent, rollout=own)
                async with self.tracer.trace_context(ids[0], rollout_id=ids[0], attempt_id=ids[1]):
                    active_trace().owns_process = alone
                    await self._tell_hooks("on_trace_start", agent=agent, rollout=own, tracer=self.tracer)
                    job = self.jobs.start(entry_point(agent, own.mode), agent.is_async(), own, resources)
                    report = await self._wait_for(job, rollout, asyncio.wrap_future(superseded))
                    report = await _with_proxy_trouble(report, resources, began)
                    if report.fault == "infrastructure" and rollout.config.max_attempts > rollout.attempt.sequence_id:
                        await self._pause_before_retry(rollout, report, resources)
                    if job.ending.done() and not job.ending.result().error:
                        await self._tell_hooks("on_trace_end", agent=agent, rollout=own, tracer=self.tracer)
                if self._hooks and report.spans:  # so that the last hook sees them
                    await store.append_spans(*ids, report.spans)
                    report = replace(report, spans=[])
            except asyncio.CancelledError:
                stopped = {"error": "The runner was stopped."}
                await asyncio.wait(
                    [asyncio.ensure_future(store.finish_attempt(*ids, "unresponsive", metadata=stopped))], timeout=2
                )
                raise
            except Exception as error:
                report = report_on_error(error, "infrastructure")  # the agent's own come as its job's ending
            if self._hooks:
                await self._tell_hooks(
                    "on_rollout_end", agent=agent, rollout=own, spans=list(await store.query_spans(*ids))
                )
            if report.status != "succeeded":
                logger.warning("An attempt at %s failed.\n%s", rollout.rollout_id, report.error_text)
            return report, await store.finish_attempt(
                *ids, report.status, last_spans=report.spans, metadata=report.metadata
            )

    async def _pause_before_retry(self, rollout: AttemptedRollout, report: Report, resources: NamedResources) -> None:
        """Tried again at once, a rollout would use up its attempts while a tool or the proxy is still down."""
        attempt = rollout.attempt
        # First, since the attempt may time out meanwhile.
        await self.get_store().update_attempt(rollout.rollout_id, attempt.attempt_id, metadata=report.metadata)
        await asyncio.sleep(min(_FIRST_PAUSE_S * 2 ** (attempt.sequence_id - 1), _LONGEST_PAUSE_S))
        await wait_for_proxies(resources)

    async def _wait_for(self, job: Job, rollout: AttemptedRollout, superseded: asyncio.Future[None]) -> Report:
        limit = rollout.config.timeout_seconds
        deadline = math.inf if limit is None else time.monotonic() + limit  # by our own clock, not the store's
        ending: asyncio.Future[Any] = asyncio.wrap_future(job.ending)
        try:
            await asyncio.wait([ending, superseded], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if ending.done():
                return report_on(ending.result(), f"/attempt/{rollout.attempt.attempt_id}/")
            if time.monotonic() > deadline - 0.5:
                error = f"The agent was waiting here:\n{job.whereabouts()}It ran past rollout.timeout_s ({limit:g} s)."
                return Report("timeout", [], error)
            return Report("failed", [], "The attempt was cancelled or replaced while it ran.", "infrastructure")
        finally:
            if not job.ending.done():
                await self.jobs.abandon(job)

    async def _resources(self, rollout: AttemptedRollout) -> NamedResources:
        if rollout.resources_id is None:
            update = await self.get_store().get_latest_resources()
        elif not (update := await self.get_store().get_resources_by_id(rollout.resources_id)):
            raise ValueError(f"resources_id: the store has no resources {rollout.resources_id!r}.")
        resources = update.resources if update else {}
        for resource in resources.values():
            if isinstance(resource, ProxyLLM):  # so that calls to the bare `endpoint` are recorded too
                ids, origin = (rollout.rollout_id, rollout.attempt.attempt_id), resource.endpoint.removesuffix("/v1")
                resource.endpoint = resource.endpoint.replace(origin, self.nearer_urls.get(origin, origin))
                resource.endpoint = access.keyed_url(resource.get_base_url(*ids), *ids)
        return resources

    async def _tell_hooks(self, moment: str, **details: Any) -> None:
        for hook in self._hooks:
            try:
                if inspect.isawaitable(result := getattr(hook, moment)(runner=self, **details)):
                    await result
            except Exception:
                logger.exception("%s.%s failed.", type(hook).__name__, moment)


async def _with_proxy_trouble(report: Report, resources: NamedResources, began: float) -> Report:
    """An agent may catch our error, or be a command whose errors we cannot read."""
    if error := next(iter(active_trace().proxy_errors.values()), None):
        text = report.error_text or f"A call of the agent's got no answer from the proxy ({error})."
        return replace(report, error_text=text, fault="infrastructure")
    if report.status != "succeeded" and not report.fault and await had_trouble(resources, began):
        return replace(report, fault="infrastructure")
    return report
