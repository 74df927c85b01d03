"""Rollouts: the queue, reading them back, and the versioned resources (endpoints and prompts) that they run with."""

import json
import secrets
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Unpack

from agl_ray.store import lifecycle
from agl_ray.store.database import UNSET, Database, FilterLogic, Page, Row, contains, given, one_of, where
from agl_ray.types import (
    AttemptedRollout,
    EnqueueRolloutRequest,
    NamedResources,
    PaginatedResult,
    ResourcesUpdate,
    Rollout,
    RolloutConfig,
    RolloutMode,
    RolloutStatus,
)
from agl_ray.types.rollouts import AnyRollout, encode_task


def enqueue_rollout(
    db: Database,
    input: Any,
    mode: RolloutMode | None = None,
    resources_id: str | None = None,
    config: RolloutConfig | None = None,
    metadata: dict[str, Any] | None = None,
) -> Rollout:
    """Queues a task. Without `resources_id`, it is pinned to the resources that are the latest now."""
    _check_input(input)
    rollout = Rollout(
        rollout_id=_new_id(db),
        input=input,
        start_time=time.time(),
        mode=mode,
        resources_id=resources_id or latest_resources_id(db),
        config=config or RolloutConfig(),
        metadata=metadata or {},
    )
    db.insert("rollouts", rollout.model_dump())
    db.insert("queue", {"rollout_id": rollout.rollout_id})
    return rollout


def _new_id(db: Database) -> str:
    """A rollout id begins with the time, so that new rows are neighbours in every index, however large the store is."""
    while True:
        rollout_id = f"ro-{int(time.time()):08x}{secrets.token_hex(2)}"
        if not db.one("SELECT 1 FROM rollouts WHERE rollout_id = ?", rollout_id):
            return rollout_id


def enqueue_many_rollouts(db: Database, rollouts: Sequence[EnqueueRolloutRequest]) -> list[Rollout]:
    return [enqueue_rollout(db, **dict(request)) for request in rollouts]


def dequeue_rollout(db: Database, worker_id: str | None = None) -> AttemptedRollout | None:
    """Starts an attempt at the rollout that has waited longest. Never blocks."""
    return next(iter(dequeue_many_rollouts(db, limit=1, worker_id=worker_id)), None)


def dequeue_many_rollouts(
    db: Database, *, limit: int = 1, worker_id: str | None = None, leased: bool = False
) -> list[AttemptedRollout]:
    """`leased` attempts end as unresponsive unless `renew_leases` is called for them."""
    if worker_id is not None:
        lifecycle.change_worker(db, worker_id, last_dequeue_time=time.time())
    waiting = db.all("SELECT rollout_id FROM queue ORDER BY place LIMIT ?", max(limit, 0))
    if waiting and worker_id is not None:
        waiting = _isolate_last_attempts(db, waiting, worker_id, leased)
    started = [start_attempt(db, row["rollout_id"], worker_id) for row in waiting]
    for rollout in started if leased else ():
        lifecycle.renew_lease(db, rollout.attempt)
    return started


def _isolate_last_attempts(db: Database, waiting: list[Row], worker_id: str, leased: bool) -> list[Row]:
    """A task that kills its worker ends its other attempts too. So after a worker crash, a last attempt runs alone."""
    sql = (
        "SELECT rollout_id, sequence_id, config FROM rollouts JOIN attempts USING (rollout_id) WHERE rollout_id IN "
        "(SELECT value FROM json_each(?)) AND (group_id NOT NULL OR ?) AND attempts.status = 'unresponsive'"
    )
    held = db.all("SELECT rollout_id FROM attempts WHERE worker_id = ? AND end_time IS NULL", worker_id)
    crashed = db.all(sql, json.dumps([row["rollout_id"] for row in held + waiting]), leased)
    isolated = {row["rollout_id"] for row in crashed if row["sequence_id"] + 1 == row["config"]["max_attempts"]}
    if any(row["rollout_id"] in isolated for row in held):
        return []
    return list(takewhile(lambda row: row["rollout_id"] not in isolated, waiting)) or ([] if held else waiting[:1])


def start_rollout(
    db: Database,
    input: Any,
    mode: RolloutMode | None = None,
    resources_id: str | None = None,
    config: RolloutConfig | None = None,
    metadata: dict[str, Any] | None = None,
    worker_id: str | None = None,
) -> AttemptedRollout:
    """Creates a rollout and its first attempt, skipping the queue."""
    return start_attempt(db, enqueue_rollout(db, input, mode, resources_id, config, metadata).rollout_id, worker_id)


def start_attempt(db: Database, rollout_id: str, worker_id: str | None = None) -> AttemptedRollout:
    """Starts another attempt, whatever the retry rules say. Earlier ones no longer count."""
    lifecycle.begin_attempt(db, rollout_id, worker_id)
    rollout = get_rollout_by_id(db, rollout_id)
    assert isinstance(rollout, AttemptedRollout)
    return rollout


def update_rollout(
    db: Database,
    rollout_id: str,
    input: Any = UNSET,
    mode: RolloutMode | None = UNSET,
    resources_id: str | None = UNSET,
    status: RolloutStatus = UNSET,
    config: RolloutConfig = UNSET,
    metadata: dict[str, Any] | None = UNSET,
) -> AnyRollout:
    """Replaces the fields that are given. `status="cancelled"` cancels."""
    lifecycle.move_rollout(db, rollout_id, lifecycle.rollout_status(db, rollout_id) if status is UNSET else status)
    if input is not UNSET:
        _check_input(input)
    rollout = get_rollout_by_id(db, rollout_id)
    assert rollout
    changes = given(input=input, mode=mode, resources_id=resources_id, config=config, metadata=metadata)
    rollout = type(rollout)(**dict(rollout) | changes)
    db.update("rollouts", rollout.model_dump(include=set(changes)), rollout_id=rollout_id)
    return rollout


def get_rollout_by_id(db: Database, rollout_id: str) -> AnyRollout | None:
    row = db.one("SELECT * FROM rollouts WHERE rollout_id = ?", rollout_id)
    return _with_attempt(db, row) if row else None


def check_rollouts_exist(db: Database, rollout_ids: Sequence[str]) -> None:
    for rollout_id in rollout_ids:
        lifecycle.rollout_status(db, rollout_id)


def query_rollouts(
    db: Database,
    *,
    status_in: Sequence[RolloutStatus] | None = None,
    rollout_id_in: Sequence[str] | None = None,
    rollout_id_contains: str | None = None,
    filter_logic: FilterLogic = "and",
    status: Sequence[RolloutStatus] | None = None,
    rollout_ids: Sequence[str] | None = None,
    **page: Unpack[Page],
) -> PaginatedResult[AnyRollout]:
    """`status` and `rollout_ids` are older names of the first two filters."""
    filters = [
        one_of("status", status if status_in is None else status_in),
        one_of("rollout_id", rollout_ids if rollout_id_in is None else rollout_id_in),
        contains("rollout_id", rollout_id_contains),
    ]
    return db.page("rollouts", Rollout, where(filters, filter_logic), page, lambda row: _with_attempt(db, row))


def _with_attempt(db: Database, row: Row) -> Rollout:
    attempt = lifecycle.get_latest_attempt(db, row["rollout_id"])
    return AttemptedRollout(**row, attempt=attempt) if attempt else Rollout(**row)


def _check_input(task: Any) -> None:
    try:
        encode_task(task)
    except ValueError as error:
        raise ValueError(f"input: {error}.") from None


def add_resources(db: Database, resources: NamedResources) -> ResourcesUpdate:
    return update_resources(db, f"rs-{secrets.token_hex(6)}", resources)


def update_resources(db: Database, resources_id: str, resources: NamedResources) -> ResourcesUpdate:
    """Stores the resources under the caller's id, as the latest."""
    old, now = get_resources_by_id(db, resources_id), time.time()
    update = ResourcesUpdate(
        resources_id=resources_id,
        create_time=old.create_time if old else now,
        update_time=now,
        version=old.version + 1 if old else 1,
        resources=resources,
    )
    if not db.insert("resources", update.model_dump(), skip_duplicate=True):
        db.update("resources", update.model_dump(), resources_id=resources_id)
    return update


def get_resources_by_id(db: Database, resources_id: str) -> ResourcesUpdate | None:
    row = db.one("SELECT * FROM resources WHERE resources_id = ?", resources_id)
    return ResourcesUpdate(**row) if row else None


def get_latest_resources(db: Database) -> ResourcesUpdate | None:
    resources_id = latest_resources_id(db)
    return None if resources_id is None else get_resources_by_id(db, resources_id)


def latest_resources_id(db: Database) -> str | None:
    return db.value("SELECT resources_id FROM resources ORDER BY update_time DESC, rowid DESC LIMIT 1")


def query_resources(
    db: Database, *, resources_id: str | None = None, resources_id_contains: str | None = None, **page: Unpack[Page]
) -> PaginatedResult[ResourcesUpdate]:
    filters = [("resources_id = ?", resources_id), contains("resources_id", resources_id_contains)]
    return db.page("resources", ResourcesUpdate, where(filters), page)
