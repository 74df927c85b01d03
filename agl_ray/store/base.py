"""The store's interface. Each method is one of this package's functions, run in one transaction."""

import asyncio
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar
from uuid import uuid4

from agl_ray.store import attempts, calls, episodes, groups, images, lifecycle, outcomes, queries, rollouts, spans
from agl_ray.store.database import UNSET as UNSET, Database
from agl_ray.types import Rollout, Span

P = ParamSpec("P")
R = TypeVar("R")

OPERATIONS: dict[str, Callable[..., Any]] = {}
_WAIT_POLL_S = 0.05


def _operation(
    function: Callable[Concatenate[Database, P], R], *, once: bool = False
) -> Callable[Concatenate["LightningStore", P], Coroutine[Any, Any, R]]:
    """Makes a method of `function`. `once` marks a write that is not idempotent by itself: it gets a request id."""
    OPERATIONS[function.__name__] = function

    async def method(self: "LightningStore", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self.perform(function.__name__, args, kwargs, uuid4().hex if once and self.resends else None)

    return functools.update_wrapper(method, function)


def statistics(db: Database) -> dict[str, Any]:
    totals = {
        f"total_{table}": db.value(f"SELECT count(*) FROM {table}")
        for table in ("rollouts", "attempts", "spans", "calls", "resources", "workers")
    }
    totals["total_spans"] += totals["total_calls"]
    return {"name": "SqliteLightningStore", "uptime": time.time() - db.opened_at, **totals}


class LightningStore(ABC):
    """The durable record of rollouts, their spans and their calls. Every method is async.

    Each method runs the function of the same name in this package. A subclass only decides where, by `perform`: in this
    process, over HTTP or in a Ray actor. A request that is delivered twice takes effect once.
    """

    resends = True  # whether a request may be delivered twice

    @abstractmethod
    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        """Runs one operation."""

    @property
    def capabilities(self) -> dict[str, bool]:
        return {"thread_safe": True, "async_safe": True, "zero_copy": False, "otlp_traces": False}

    def committing_together(self) -> AbstractContextManager[None]:
        """The requests within may share a commit, which costs more than most of them. Answer none before it ends."""
        return nullcontext()

    def for_browsing(self) -> "LightningStore":
        """The same data, for reads that may take long."""
        return self

    def otlp_traces_endpoint(self) -> str:
        raise NotImplementedError("This store has no URL. Serve it with LightningStoreServer.")

    enqueue_rollout = _operation(rollouts.enqueue_rollout, once=True)
    enqueue_many_rollouts = _operation(rollouts.enqueue_many_rollouts, once=True)
    dequeue_rollout = _operation(rollouts.dequeue_rollout, once=True)
    dequeue_many_rollouts = _operation(rollouts.dequeue_many_rollouts, once=True)
    start_rollout = _operation(rollouts.start_rollout, once=True)
    start_attempt = _operation(rollouts.start_attempt, once=True)
    update_rollout = _operation(rollouts.update_rollout, once=True)
    get_rollout_by_id = _operation(rollouts.get_rollout_by_id)
    check_rollouts_exist = _operation(rollouts.check_rollouts_exist)
    query_rollouts = _operation(rollouts.query_rollouts)

    update_attempt = _operation(attempts.update_attempt, once=True)
    finish_attempt = _operation(attempts.finish_attempt, once=True)
    get_latest_attempt = _operation(lifecycle.get_latest_attempt)
    query_attempts = _operation(attempts.query_attempts)
    renew_leases = _operation(attempts.renew_leases)
    release_worker = _operation(attempts.release_worker)
    requeue_interrupted = _operation(attempts.requeue_interrupted)

    add_span = _operation(spans.add_span)
    add_many_spans = _operation(spans.add_many_spans)
    append_spans = _operation(spans.append_spans, once=True)
    get_next_span_sequence_id = _operation(spans.get_next_span_sequence_id)
    get_many_span_sequence_ids = _operation(spans.get_many_span_sequence_ids)
    query_spans = _operation(spans.query_spans)

    add_resources = _operation(rollouts.add_resources, once=True)
    update_resources = _operation(rollouts.update_resources, once=True)
    get_resources_by_id = _operation(rollouts.get_resources_by_id)
    get_latest_resources = _operation(rollouts.get_latest_resources)
    query_resources = _operation(rollouts.query_resources)

    update_worker = _operation(attempts.update_worker)
    get_worker_by_id = _operation(attempts.get_worker_by_id)
    query_workers = _operation(attempts.query_workers)

    publish_weights = _operation(calls.publish_weights)
    get_weights = _operation(calls.get_weights)
    begin_call = _operation(calls.begin_call)
    add_call = _operation(calls.add_call)
    add_continuation = _operation(calls.add_continuation)
    withdraw_call = _operation(calls.withdraw_call)
    add_notices = _operation(calls.add_notices)
    get_transcripts = _operation(calls.get_transcripts)
    get_call = _operation(calls.get_call)
    get_call_messages = _operation(calls.get_call_messages)
    get_calls = _operation(calls.get_calls)
    add_image = _operation(images.add_image)
    get_images = _operation(images.get_images)
    get_trajectories = _operation(outcomes.get_trajectories)

    open_batch = _operation(groups.open_batch)
    queue_groups = _operation(groups.queue_groups)
    add_given_batch = _operation(groups.add_given_batch)
    get_group_buffer = _operation(groups.get_group_buffer)
    take_groups = _operation(groups.take_groups)
    count_batch = _operation(groups.count_batch)
    get_groups = _operation(groups.get_groups)
    get_batch_tasks = _operation(groups.get_batch_tasks)
    get_judgements = _operation(groups.get_judgements)
    judge_group = _operation(groups.judge_group)
    get_recent_groups = _operation(groups.get_recent_groups)
    get_notices = _operation(groups.get_notices)
    discard_unfinished_steps = _operation(groups.discard_unfinished_steps)

    commit_step = _operation(groups.commit_step)
    amend_step = _operation(groups.amend_step)
    get_steps = _operation(groups.get_steps)
    forget_steps_after = _operation(groups.forget_steps_after)
    get_data_position = _operation(groups.get_data_position)
    set_data_position = _operation(groups.set_data_position)

    list_runs = _operation(queries.list_runs)
    get_activity = _operation(queries.get_activity)
    find_rollouts = _operation(queries.find_rollouts)
    find_same_task = _operation(queries.find_same_task)
    get_rollout_view = _operation(queries.get_rollout_view)
    get_rollout_views = _operation(queries.get_rollout_views)
    rollout_before_last = _operation(queries.rollout_before_last)

    claim_episode = _operation(episodes.claim_episode)
    touch_episode = _operation(episodes.touch_episode)
    restart_idle_clocks = _operation(episodes.restart_idle_clocks)
    why_episode_is_over = _operation(episodes.why_episode_is_over)
    end_episode = _operation(episodes.end_episode)
    abort_episode = _operation(episodes.abort_episode)
    get_episode_pool = _operation(episodes.get_episode_pool)
    get_ended_episodes = _operation(episodes.get_ended_episodes)
    take_episodes = _operation(episodes.take_episodes)
    take_evaluations = _operation(episodes.take_evaluations, once=True)
    get_episode_metrics = _operation(episodes.get_episode_metrics)

    statistics = _operation(statistics)

    async def add_otel_span(
        self, rollout_id: str, attempt_id: str, readable_span: Any, sequence_id: int | None = None
    ) -> Span | None:
        """Stores a finished span of the OpenTelemetry SDK."""
        if sequence_id is None:
            sequence_id = await self.get_next_span_sequence_id(rollout_id, attempt_id)
        return await self.add_span(Span.from_opentelemetry(readable_span, rollout_id, attempt_id, sequence_id))

    async def wait_for_rollouts(self, *, rollout_ids: Sequence[str], timeout: float | None = None) -> list[Rollout]:
        """The rollouts that have finished by the timeout, in the order asked for. None waits for all."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        endings: Any = sorted(lifecycle.FINISHED)
        finished: dict[str, Rollout] = {}
        for poll in itertools.count():
            if timeout is None and poll % 100 == 0:  # now and then, since the store may be replaced by another
                await self.check_rollouts_exist(rollout_ids)
            found = await self.query_rollouts(rollout_id_in=list(set(rollout_ids) - set(finished)), status_in=endings)
            finished |= {rollout.rollout_id: rollout for rollout in found}
            if len(finished) == len(set(rollout_ids)) or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_WAIT_POLL_S)
        return [finished[rollout_id] for rollout_id in rollout_ids if rollout_id in finished]
