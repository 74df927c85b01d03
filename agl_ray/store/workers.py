"""Workers: what each is doing, and when it was last heard from."""

import time
from typing import Any, Unpack

from agl_ray.store.database import UNSET, Database, given
from agl_ray.store.paging import FilterLogic, Page, contains, one_of, query_table
from agl_ray.types import Attempt, AttemptStatus, PaginatedResult, Worker
from agl_ray.types.statuses import WorkerStatus


def update_worker(db: Database, worker_id: str, heartbeat_stats: dict[str, Any] | None = UNSET) -> Worker:
    """Records a worker's heartbeat. This does not keep its attempts alive."""
    change_worker(db, worker_id, last_heartbeat_time=time.time(), **given(heartbeat_stats=heartbeat_stats))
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
    return query_table(db, "workers", Worker.model_fields, Worker.model_validate, filters, filter_logic, page)


def change_worker(db: Database, worker_id: str, **changes: Any) -> None:
    db.insert("workers", {"worker_id": worker_id}, skip_duplicate=True)
    db.update("workers", changes, worker_id=worker_id)


def follow_attempt(db: Database, attempt: Attempt, status: AttemptStatus) -> None:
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
