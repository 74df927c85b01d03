"""Attempts and the workers that run them: reports, heartbeats, leases and the watchdog."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Unpack

from agl_ray.store import endings, lifecycle, outcomes, spans
from agl_ray.store.database import UNSET, Database, FilterLogic, Page, contains, given, one_of, where
from agl_ray.types import Attempt, AttemptStatus, PaginatedResult, Worker
from agl_ray.types.spans import AnySpan
from agl_ray.types.statuses import WorkerStatus

_REPORT_S = 1  # for a live runner to report a timeout first, since only it can say where the agent was
_RUNNER_SILENCE_S = 6  # three missed renewals: a timeout is then blamed on the runner, not on the episode


def update_attempt(
    db: Database,
    rollout_id: str,
    attempt_id: str,
    status: AttemptStatus = UNSET,
    worker_id: str | None = UNSET,
    last_heartbeat_time: float | None = UNSET,
    metadata: dict[str, Any] | None = UNSET,
) -> Attempt:
    """Replaces the fields that are given. `attempt_id` may be "latest".

    An ending that comes after the attempt has ended changes nothing: it is only noted as `metadata["stale_report"]`.
    """
    attempt = lifecycle.find_attempt(db, rollout_id, attempt_id)
    if status in lifecycle.ATTEMPT_ENDINGS and _is_over(db, attempt):
        worker_id = last_heartbeat_time = metadata = UNSET
    changes = given(worker_id=worker_id, last_heartbeat_time=last_heartbeat_time, metadata=metadata)
    attempt = Attempt(**dict(attempt) | changes)
    lifecycle.change_attempt(db, attempt, **attempt.model_dump(include=set(changes)))
    if worker_id is not UNSET:
        lifecycle.update_worker_status(db, attempt, attempt.status)
    if status is not UNSET:
        _report(db, attempt, status)
    return lifecycle.find_attempt(db, rollout_id, attempt.attempt_id)


def finish_attempt(
    db: Database,
    rollout_id: str,
    attempt_id: str,
    status: AttemptStatus,
    *,
    last_spans: Sequence[AnySpan] = (),
    metadata: dict[str, Any] | None = None,
) -> bool:
    """A runner's report: stores the last spans and ends the attempt, both or neither. Metadata is merged.

    True if this report finished the rollout.
    """
    if not _is_over(db, lifecycle.find_attempt(db, rollout_id, attempt_id)):
        spans.append_spans(db, rollout_id, attempt_id, last_spans)
    attempt = lifecycle.find_attempt(db, rollout_id, attempt_id)
    attempt.metadata = (metadata or {}) | (attempt.metadata or {})
    lifecycle.change_attempt(db, attempt, metadata=attempt.metadata)
    was_current = lifecycle.is_current(db, attempt)
    _report(db, attempt, status)
    return was_current and lifecycle.rollout_status(db, rollout_id) in lifecycle.FINISHED


def abort_attempt(db: Database, attempt: Attempt, reason: str) -> None:
    metadata = {"error": reason, "fault": "infrastructure"}
    finish_attempt(db, attempt.rollout_id, attempt.attempt_id, "failed", metadata=metadata)


def _is_over(db: Database, attempt: Attempt) -> bool:
    return attempt.status in lifecycle.ATTEMPT_ENDINGS and not lifecycle.is_current(db, attempt)


def _report(db: Database, attempt: Attempt, status: AttemptStatus) -> None:
    if _is_over(db, attempt) and status in lifecycle.ATTEMPT_ENDINGS - {attempt.status}:
        lifecycle.change_attempt(db, attempt, metadata=(attempt.metadata or {}) | {"stale_report": status})
        return
    if status == "succeeded" and lifecycle.is_current(db, attempt):
        if (error := _caught_error(db, attempt)) and lifecycle.is_of_a_run(db, attempt.rollout_id):
            status, attempt.metadata = "failed", (attempt.metadata or {}) | {"error": error}
            lifecycle.change_attempt(db, attempt, metadata=attempt.metadata)
        else:
            outcomes.keep_reward(db, attempt.rollout_id, attempt.attempt_id)
    lifecycle.move_attempt(db, attempt, status)


def _caught_error(db: Database, attempt: Attempt) -> str | None:
    """An infrastructure error that the agent caught. The reward that followed would punish the model for it."""
    metadata = attempt.metadata or {}
    if metadata.get("fault") == "infrastructure":
        return metadata.get("error")
    return endings.unanswered_call(db, attempt.rollout_id, attempt.attempt_id)


def query_attempts(db: Database, rollout_id: str, **page: Unpack[Page]) -> PaginatedResult[Attempt]:
    page.setdefault("sort_by", "sequence_id")
    return db.page("attempts", Attempt, where([("rollout_id = ?", rollout_id)]), page)


def renew_leases(db: Database, worker_id: str, held: Sequence[tuple[str, str]]) -> list[str]:
    """Renews a worker's lease on each (rollout id, attempt id). Returns the attempts that are no longer current.

    A lease shows that the runner is alive. Only spans and calls show that the agent is.
    """
    update_worker(db, worker_id)
    attempts = [lifecycle.find_attempt(db, *ids) for ids in held if not lifecycle.renew_if_running(db, *ids)]
    for attempt in attempts:
        lifecycle.renew_lease(db, attempt)
    return [attempt.attempt_id for attempt in attempts if not lifecycle.is_current(db, attempt)]


def expire_attempts(db: Database) -> None:
    """The watchdog: ends the attempts that have run too long, been silent too long, or lost their runner."""
    now = time.time()
    columns = "rollout_id, attempt_id, attempts.start_time, last_heartbeat_time, lease_until, config"
    source = "attempts INDEXED BY open_attempts JOIN rollouts USING (rollout_id) WHERE attempts.end_time IS NULL"
    # Nearly all are in time, and SQLite can rule those out far sooner.
    may_be_over = (
        "lease_until < ?1 OR attempts.start_time + json_extract(config, '$.timeout_seconds') < ?1 "
        "OR coalesce(last_heartbeat_time, attempts.start_time) + json_extract(config, '$.unresponsive_seconds') < ?1"
    )
    abandoned = []
    for row in db.all(f"SELECT {columns} FROM {source} AND ({may_be_over}) ORDER BY attempts.start_time", now):
        timeout, max_silence = row["config"]["timeout_seconds"], row["config"]["unresponsive_seconds"]
        # No heartbeat could arrive while the store was down.
        silence = now - max(row["last_heartbeat_time"] or row["start_time"], db.opened_at)
        unrenewed = now - max(row["lease_until"] - lifecycle.LEASE_S, db.opened_at) if row["lease_until"] else 0
        grace = _REPORT_S if row["lease_until"] else 0
        late = timeout is not None and now - row["start_time"] > timeout + grace
        if unrenewed > (_RUNNER_SILENCE_S if late else lifecycle.LEASE_S):
            abandoned.append(lifecycle.find_attempt(db, row["rollout_id"], row["attempt_id"]))
        elif late or (max_silence is not None and silence > max_silence):
            attempt = lifecycle.find_attempt(db, row["rollout_id"], row["attempt_id"])
            lifecycle.move_attempt(db, attempt, "timeout" if late else "unresponsive")
    if abandoned:
        _end_abandoned(db, abandoned)


def release_worker(db: Database, worker_id: str, died: bool = False) -> None:
    """Ends the attempts of a worker that has gone, without waiting for their leases."""
    held = [attempt for attempt in _open_attempts(db) if attempt.worker_id == worker_id]
    if died:
        _end_abandoned(db, held)
        return
    for attempt in held:
        lifecycle.move_attempt(db, attempt, "unresponsive")


def _end_abandoned(db: Database, abandoned: list[Attempt]) -> None:
    """Ends attempts whose worker died. If it held several, any may have killed it, so each gets another attempt."""
    held = Counter(attempt.worker_id for attempt in _open_attempts(db))
    for attempt in abandoned:
        if attempt.worker_id and held[attempt.worker_id] > 1:
            config = lifecycle.rollout_config(db, attempt.rollout_id)
            config.max_attempts = max(config.max_attempts, attempt.sequence_id + 1)
            config.retry_condition = list(dict.fromkeys([*config.retry_condition, "unresponsive"]))
            db.update("rollouts", {"config": config.model_dump()}, rollout_id=attempt.rollout_id)
        lifecycle.move_attempt(db, attempt, "unresponsive")


def requeue_interrupted(db: Database) -> None:
    """After a restart of the whole run: queues again what was in flight, at no cost to its `max_attempts`."""
    for attempt in _open_attempts(db):
        if db.one("SELECT 1 FROM episodes WHERE rollout_id = ?", attempt.rollout_id):
            continue  # its client was not restarted
        config = lifecycle.rollout_config(db, attempt.rollout_id)
        config.max_attempts += 1
        db.update("rollouts", {"config": config.model_dump()}, rollout_id=attempt.rollout_id)
        lifecycle.move_attempt(db, attempt, "unresponsive")


def _open_attempts(db: Database) -> list[Attempt]:
    rows = db.all("SELECT * FROM attempts INDEXED BY open_attempts WHERE end_time IS NULL")
    return sorted((Attempt(**row) for row in rows), key=lambda attempt: attempt.start_time)


def update_worker(db: Database, worker_id: str, heartbeat_stats: dict[str, Any] | None = UNSET) -> Worker:
    """Records a worker's heartbeat. This does not keep its attempts alive."""
    lifecycle.change_worker(db, worker_id, last_heartbeat_time=time.time(), **given(heartbeat_stats=heartbeat_stats))
    worker = get_worker_by_id(db, worker_id)
    assert worker
    return worker


def get_worker_by_id(db: Database, worker_id: str) -> Worker | None:
    row = db.one("SELECT * FROM workers WHERE worker_id = ?", worker_id)
    return Worker(**row) if row else None


def query_workers(
    db: Database,
    *,
    status_in: list[WorkerStatus] | None = None,
    worker_id_contains: str | None = None,
    filter_logic: FilterLogic = "and",
    **page: Unpack[Page],
) -> PaginatedResult[Worker]:
    filters = [one_of("status", status_in), contains("worker_id", worker_id_contains)]
    return db.page("workers", Worker, where(filters, filter_logic), page)
