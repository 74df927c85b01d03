"""Takes rollouts from the store, runs the agent on each, and reports how it went."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from agl_ray.litagent import LitAgent
from agl_ray.litagent.agent import copy_agent, entry_point
from agl_ray.litagent.by_source import agent_for
from agl_ray.runner.base import Runner, worker_name
from agl_ray.runner.jobs import Job, Jobs, Report, report_on, report_on_error
from agl_ray.runner.leases import Leases
from agl_ray.runner.network import bypass_web_proxies, had_trouble, wait_for_proxies
from agl_ray.store import LightningStore
from agl_ray.tracer import Tracer
from agl_ray.tracer.active import active_trace
from agl_ray.types import AttemptedRollout, ExecutionEvent, Hook, NamedResources, ProxyLLM, Rollout, RolloutMode
from agl_ray.types.rollouts import SOURCE
from agl_ray.utils import access

logger = logging.getLogger(__name__)
T = TypeVar("T")
_MIN_POLL_S, _MAX_POLL_S = 0.02, 0.5  # the pause between polls of an empty queue doubles from one to the other
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0  # before a retry
_Running = dict[asyncio.Task[tuple[Report, bool]], AttemptedRollout]


class LitAgentRunner(Runner[T]):
    """The default runner. It runs up to `concurrency` rollouts at once; above 1, each gets a copy of the agent.

    `concurrency` defaults to 1, or to `rollout.concurrency` in a training run. Heartbeats always come from a thread,
    and carry no GPU figures.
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
        self.nearer_urls: dict[str, str] = {}  # a proxy that this machine cannot reach -> the URL to use instead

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
        remaining = math.inf if self.max_rollouts is None else self.max_rollouts
        pause = _MIN_POLL_S
        async with self._attempts() as running:
            while True:
                if event is not None and event.is_set():
                    remaining = 0
                started = await self._start_attempts(running, remaining)
                remaining -= started
                pause = _MIN_POLL_S if started else min(2 * pause, _MAX_POLL_S, self._poll_interval)
                if not running and not remaining:
                    return
                if not running:
                    await asyncio.sleep(pause)
                    continue
                for task in await _wait_for_any(running):
                    rollout = running.pop(task)
                    if error := task.exception():
                        logger.error("%s could not report on %s: %r", self.get_worker_id(), rollout.rollout_id, error)

    async def run_queue(self, on_finished: Callable[[AttemptedRollout], None] = lambda rollout: None) -> None:
        """Works until nothing of its own is running, and the queue is empty or too many of its agents are stuck."""
        limit = math.inf
        async with self._attempts() as running:
            while True:
                if running and self.jobs.stuck >= (self.concurrency or 1):
                    limit = 0
                await self._start_attempts(running, limit)
                if not running:
                    return
                for task in await _wait_for_any(running):
                    rollout = running.pop(task)
                    _, is_finished = task.result()
                    if is_finished:
                        on_finished(rollout)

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
        with self._leases.heartbeats():
            report, _ = await self._attempt(rollout)
        if report.error:
            raise report.error
        return await store.get_rollout_by_id(rollout.rollout_id) or rollout

    @asynccontextmanager
    async def _attempts(self) -> AsyncIterator[_Running]:
        """Yields a table for the running attempts. Sends heartbeats meanwhile, and cancels what is left at the end."""
        self.get_store()
        running: _Running = {}
        with self._leases.heartbeats():
            try:
                yield running
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _start_attempts(self, running: _Running, limit: float) -> int:
        """Fills the free slots with at most `limit` rollouts from the queue. Returns how many it started."""
        store, room = self.get_store(), int(min((self.concurrency or 1) - len(running), limit))
        if room <= 0:
            return 0
        try:
            taken = await store.dequeue_many_rollouts(limit=room, worker_id=self.get_worker_id(), leased=True)
        except ConnectionError as error:
            logger.warning("%s Still trying.", error)
            return 0
        running.update({asyncio.create_task(self._attempt(rollout)): rollout for rollout in taken})
        return len(taken)

    async def _attempt(self, rollout: AttemptedRollout) -> tuple[Report, bool]:
        """Runs one attempt and stores how it ended. Returns its report, and whether the rollout is now finished."""
        store, ids = self.get_store(), (rollout.rollout_id, rollout.attempt.attempt_id)
        alone = (self.concurrency or 1) == 1 and not self.jobs.stuck
        given = rollout.model_copy(deep=True)  # agents and hooks may change what they get
        agent = agent_for(self.get_agent(), (rollout.metadata or {}).get(SOURCE))
        began = time.monotonic()
        with self._leases.holding(rollout) as superseded:
            try:
                agent = agent if alone else copy_agent(agent)[0]
                resources = await self._resources(rollout)
                await self._call_hooks("on_rollout_start", agent=agent, rollout=given)
                async with self.tracer.trace_context(ids[0], rollout_id=ids[0], attempt_id=ids[1]):
                    active_trace().owns_process = alone
                    report = await self._run_agent(agent, rollout, given, resources, superseded, began)
                if self._hooks and report.spans:  # so that on_rollout_end sees them
                    await store.append_spans(*ids, report.spans)
                    report = replace(report, spans=[])
            except asyncio.CancelledError:
                finish = store.finish_attempt(*ids, "unresponsive", metadata={"error": "The runner was stopped."})
                await asyncio.wait([asyncio.ensure_future(finish)], timeout=2)
                raise
            except Exception as error:  # never the agent's, whose errors come as its job's result
                report = report_on_error(error, "infrastructure")
            if self._hooks:
                spans = list(await store.query_spans(*ids))
                await self._call_hooks("on_rollout_end", agent=agent, rollout=given, spans=spans)
            if report.status != "succeeded":
                logger.warning("An attempt at %s failed.\n%s", rollout.rollout_id, report.error_text)
            done = await store.finish_attempt(*ids, report.status, last_spans=report.spans, metadata=report.metadata)
            return report, done

    async def _run_agent(
        self,
        agent: LitAgent[T],
        rollout: AttemptedRollout,
        given: AttemptedRollout,
        resources: NamedResources,
        superseded: Future[None],
        began: float,
    ) -> Report:
        """The part of an attempt that runs inside its trace. `given` is the agent's copy of `rollout`."""
        await self._call_hooks("on_trace_start", agent=agent, rollout=given, tracer=self.tracer)
        job = self.jobs.start(entry_point(agent, given.mode), agent.is_async(), given, resources)
        report = await self._wait_for(job, rollout, asyncio.wrap_future(superseded))
        report = await _blame_proxy_failures(report, resources, began)
        if report.fault == "infrastructure" and rollout.config.max_attempts > rollout.attempt.sequence_id:
            await self._pause_before_retry(rollout, report, resources)
        if job.future.done() and not job.future.result().error:
            await self._call_hooks("on_trace_end", agent=agent, rollout=given, tracer=self.tracer)
        return report

    async def _pause_before_retry(self, rollout: AttemptedRollout, report: Report, resources: NamedResources) -> None:
        """Backs off. Immediate retries would use up the rollout's attempts while a tool or the proxy is down."""
        attempt = rollout.attempt
        # The error is stored first, since the attempt may time out during the pause.
        await self.get_store().update_attempt(rollout.rollout_id, attempt.attempt_id, metadata=report.metadata)
        await asyncio.sleep(min(_FIRST_PAUSE_S * 2 ** (attempt.sequence_id - 1), _LONGEST_PAUSE_S))
        await wait_for_proxies(resources)

    async def _wait_for(self, job: Job, rollout: AttemptedRollout, superseded: asyncio.Future[None]) -> Report:
        limit = rollout.config.timeout_seconds
        deadline = math.inf if limit is None else time.monotonic() + limit  # by our own clock, not the store's
        result: asyncio.Future[Any] = asyncio.wrap_future(job.future)
        try:
            await asyncio.wait([result, superseded], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if result.done():
                return report_on(result.result(), f"/attempt/{rollout.attempt.attempt_id}/")
            if time.monotonic() > deadline - 0.5:
                error = f"The agent was waiting here:\n{job.format_stack()}It ran past rollout.timeout_s ({limit:g} s)."
                return Report("timeout", [], error)
            return Report("failed", [], "The attempt was cancelled or replaced while it ran.", "infrastructure")
        finally:
            if not job.future.done():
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

    async def _call_hooks(self, method: str, **details: Any) -> None:
        for hook in self._hooks:
            try:
                if inspect.isawaitable(result := getattr(hook, method)(runner=self, **details)):
                    await result
            except Exception:
                logger.exception("%s.%s failed.", type(hook).__name__, method)


async def _wait_for_any(running: _Running) -> list[asyncio.Task[tuple[Report, bool]]]:
    """The attempts that have ended, after waiting for at most one polling interval."""
    await asyncio.wait(running, timeout=_MAX_POLL_S, return_when=asyncio.FIRST_COMPLETED)
    return [task for task in running if task.done()]


async def _blame_proxy_failures(report: Report, resources: NamedResources, began: float) -> Report:
    """Makes a proxy failure an infrastructure fault, also if the agent caught the error or is a command."""
    if error := next(iter(active_trace().proxy_errors.values()), None):
        text = report.error_text or f"A call of the agent's got no answer from the proxy ({error})."
        return replace(report, error_text=text, fault="infrastructure")
    if report.status != "succeeded" and not report.fault and await had_trouble(resources, began):
        return replace(report, fault="infrastructure")
    return report
