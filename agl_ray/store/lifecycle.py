"""The legal state changes of rollouts, attempts and workers, and the only functions that make them."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from agl_ray.store import endings
from agl_ray.store.database import Database
from agl_ray.types import Attempt, AttemptStatus, RolloutConfig, RolloutStatus
from agl_ray.types.errors import UnknownIdError

LEASE_S = 60.0
WAITING = frozenset({"queuing", "requeuing"})
OPEN = frozenset({"preparing", "running"})
FINISHED = frozenset({"succeeded", "failed", "cancelled"})
ATTEMPT_ENDINGS = frozenset({"succeeded", "failed", "timeout", "unresponsive"})

LEGAL_CHANGES: dict[tuple[str, str], frozenset[str]] = {
    **{("rollout", status): WAITING | OPEN | FINISHED for status in WAITING | OPEN},
    # A finished rollout can be run again on request, but one ending never turns into another.
    **{("rollout", status): WAITING | {"preparing"} for status in FINISHED},
    ("attempt", "preparing"): ATTEMPT_ENDINGS | {"running"},
    ("attempt", "running"): ATTEMPT_ENDINGS,
    # An unresponsive attempt may recover before another takes its place.
    ("attempt", "unresponsive"): frozenset({"running", "succeeded", "failed"}),
    ("attempt", "succeeded"): frozenset(),
    ("attempt", "failed"): frozenset(),
    ("attempt", "timeout"): frozenset(),
}


def progress(counts: Mapping[str, int]) -> tuple[int, int]:
    """The finished and the total number of rollouts, from the count of each status."""
    return sum(counts.get(status, 0) for status in FINISHED), sum(counts.values())


def check_change(kind: str, old: str, new: str) -> None:
    if new != old and new not in LEGAL_CHANGES[kind, old]:
        raise ValueError(f"status: the {kind} is {old} and cannot become {new!r}.")


def rollout_status(db: Database, rollout_id: str) -> RolloutStatus:
    status = db.value("SELECT status FROM rollouts WHERE rollout_id = ?", rollout_id)
    if status is None:
        raise UnknownIdError(f"rollout_id: there is no rollout {rollout_id!r}.")
    return status


def rollout_config(db: Database, rollout_id: str) -> RolloutConfig:
    return RolloutConfig(**db.value("SELECT config FROM rollouts WHERE rollout_id = ?", rollout_id))


def get_latest_attempt(db: Database, rollout_id: str) -> Attempt | None:
    row = db.one("SELECT * FROM attempts WHERE rollout_id = ? ORDER BY sequence_id DESC LIMIT 1", rollout_id)
    return Attempt(**row) if row else None


def find_attempt(db: Database, rollout_id: str, attempt_id: str) -> Attempt:
    if attempt_id == "latest" and (attempt := get_latest_attempt(db, rollout_id)):
        return attempt
    if row := db.one("SELECT * FROM attempts WHERE rollout_id = ? AND attempt_id = ?", rollout_id, attempt_id):
        return Attempt(**row)
    rollout_status(db, rollout_id)  # raises if that is what is unknown
    raise UnknownIdError(f"attempt_id: the rollout {rollout_id!r} has no attempt {attempt_id!r}.")


def is_current(db: Database, attempt: Attempt) -> bool:
    """Whether the attempt can still decide its rollout."""
    if not LEGAL_CHANGES["attempt", attempt.status] or rollout_status(db, attempt.rollout_id) in FINISHED:
        return False
    newest = db.value("SELECT max(sequence_id) FROM attempts WHERE rollout_id = ?", attempt.rollout_id)
    return attempt.sequence_id == newest


def move_rollout(db: Database, rollout_id: str, status: RolloutStatus) -> None:
    old = rollout_status(db, rollout_id)
    check_change("rollout", old, status)
    if status == old:
        return
    end_time = time.time() if status in FINISHED else None
    db.update("rollouts", {"status": status, "end_time": end_time}, rollout_id=rollout_id)
    db.run("DELETE FROM queue WHERE rollout_id = ?", rollout_id)
    if status in WAITING:
        db.insert("queue", {"rollout_id": rollout_id})


def move_attempt(db: Database, attempt: Attempt, status: AttemptStatus) -> None:
    """Changes an attempt's status and, if it is the current one, its rollout's."""
    check_change("attempt", attempt.status, status)
    if status == attempt.status:
        return
    current = is_current(db, attempt)
    end_time = time.time() if status in ATTEMPT_ENDINGS else None
    ending = endings.ending_of_failure(db, attempt, status) if end_time and status != "succeeded" else None
    change_attempt(db, attempt, status=status, end_time=end_time, ending=ending)
    update_worker_status(db, attempt, status)
    if end_time:
        db.run("DELETE FROM tries WHERE rollout_id = ? AND attempt_id = ?", attempt.rollout_id, attempt.attempt_id)
    if not current:
        return
    if status in ("preparing", "running", "succeeded"):
        move_rollout(db, attempt.rollout_id, status)
        return
    config = rollout_config(db, attempt.rollout_id)
    retry = status in config.retry_condition and attempt.sequence_id < config.max_attempts
    if retry and ending and is_of_a_run(db, attempt.rollout_id):
        retry = endings.is_worth_retrying(db, attempt, status, ending)
    move_rollout(db, attempt.rollout_id, "requeuing" if retry else "failed")


def is_of_a_run(db: Database, rollout_id: str) -> bool:
    """Whether a run trains on the rollout or scores it. Any other rollout follows only its own RolloutConfig."""
    sql = "SELECT group_id, run_id FROM rollouts LEFT JOIN episodes USING (rollout_id) WHERE rollout_id = ?"
    return any(db.all(sql, rollout_id)[0].values())


def change_attempt(db: Database, attempt: Attempt, **changes: object) -> None:
    db.update("attempts", changes, rollout_id=attempt.rollout_id, attempt_id=attempt.attempt_id)


def begin_attempt(db: Database, rollout_id: str, worker_id: str | None) -> None:
    move_rollout(db, rollout_id, "preparing")
    previous = get_latest_attempt(db, rollout_id)
    attempt = Attempt(
        rollout_id=rollout_id,
        attempt_id=f"at-{secrets.token_hex(4)}",
        sequence_id=previous.sequence_id + 1 if previous else 1,
        start_time=time.time(),
        worker_id=worker_id,
        metadata={},
    )
    db.insert("attempts", attempt.model_dump())
    update_worker_status(db, attempt, "preparing")


def renew_lease(db: Database, attempt: Attempt) -> None:
    change_attempt(db, attempt, lease_until=time.time() + LEASE_S)


def record_heartbeat(db: Database, attempt: Attempt) -> None:
    """A span or a call shows that the attempt is running."""
    change_attempt(db, attempt, last_heartbeat_time=time.time())
    if attempt.status in ("preparing", "unresponsive") and is_current(db, attempt):
        move_attempt(db, attempt, "running")


def beat_if_running(db: Database, rollout_id: str, attempt_id: str) -> bool:
    """`is_current` and `record_heartbeat` in one statement, for the usual case. False leaves the question open."""
    return _set_if_running(db, rollout_id, attempt_id, "last_heartbeat_time", time.time())


def renew_if_running(db: Database, rollout_id: str, attempt_id: str) -> bool:
    """Likewise for `renew_lease`."""
    return _set_if_running(db, rollout_id, attempt_id, "lease_until", time.time() + LEASE_S)


def _set_if_running(db: Database, rollout_id: str, attempt_id: str, column: str, value: float) -> bool:
    sql = (
        f"UPDATE attempts SET {column} = ?3 WHERE rollout_id = ?1 AND attempt_id = ?2 AND status = 'running' "
        "AND sequence_id = (SELECT max(sequence_id) FROM attempts WHERE rollout_id = ?1) "
        "AND (SELECT status FROM rollouts WHERE rollout_id = ?1) = 'running'"
    )
    return db.run(sql, rollout_id, attempt_id, value) == 1


def change_worker(db: Database, worker_id: str, **changes: Any) -> None:
    db.insert("workers", {"worker_id": worker_id}, skip_duplicate=True)
    db.update("workers", changes, worker_id=worker_id)


def update_worker_status(db: Database, attempt: Attempt, status: AttemptStatus) -> None:
    """Updates the worker of an attempt that now has `status`. A worker is busy while it holds any attempt."""
    if attempt.worker_id is None:
        return
    held = db.one(
        "SELECT rollout_id AS current_rollout_id, attempt_id AS current_attempt_id FROM attempts "
        "WHERE worker_id = ? AND end_time IS NULL ORDER BY rowid DESC LIMIT 1",
        attempt.worker_id,
    )
    nothing = {"current_rollout_id": None, "current_attempt_id": None}
    if held:
        change_worker(db, attempt.worker_id, status="busy", last_busy_time=time.time(), **held)
    elif status in ("succeeded", "failed"):
        change_worker(db, attempt.worker_id, status="idle", last_idle_time=time.time(), **nothing)
    else:
        change_worker(db, attempt.worker_id, status="unknown", **nothing)
