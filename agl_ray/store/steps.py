"""Groups and steps: which rollouts belong to which update of which run.

A batch is the groups of one step and mode. They are logged before they run, so a resumed run finds them again.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from agl_ray.store import attempts, calls, lifecycle, outcomes, rollouts
from agl_ray.store.database import Database
from agl_ray.traces.rewards import reward_span
from agl_ray.types import RolloutConfig, RolloutMode
from agl_ray.types.calls import CallRecord, Notice
from agl_ray.types.training import Group

_BATCH = (
    "groups JOIN rollouts USING (group_id) "
    "WHERE run_id = ? AND step = ? AND groups.mode = ? AND NOT discarded AND NOT pooled"
)
StoredMetrics = dict[str, int | float]


def open_batch(
    db: Database,
    run_id: str,
    step: int,
    mode: RolloutMode,
    tasks: Sequence[Any],
    group_size: int,
    config: RolloutConfig,
    seed: int,
    agent_match: str | None = None,
    after: int = 0,
) -> None:
    """Queues `group_size` rollouts of each task, unless the batch already has more than `after` groups.

    They get the resources `run_id`.
    """
    check_batch(group_size, agent_match)
    if db.value(f"SELECT count(DISTINCT group_id) FROM {_BATCH}", run_id, step, mode) > after:
        return
    if db.one("SELECT 1 FROM steps WHERE run_id = ? AND step > ? LIMIT 1", run_id, step):
        # A replayed step wants a validation that it lacked. What a later step left queued must not run on its weights.
        discard_unfinished_steps(db, run_id, keep_finished=True)
    for position, task in enumerate(tasks, after):
        group_id = new_group(db, run_id, step, mode, agent_match)
        fill_group(db, run_id, group_id, task, mode, group_size, config, (seed, step, mode, position))


def check_batch(group_size: int, agent_match: str | None) -> None:
    if not 1 <= group_size <= 1024:
        raise ValueError(f"group_size: {group_size} is not from 1 to 1024.")
    try:
        re.compile(agent_match or "")
    except re.error as error:
        raise ValueError(f"agent_match: {error}.") from None


def fill_group(
    db: Database,
    run_id: str,
    group_id: str,
    task: Any,
    mode: RolloutMode,
    size: int,
    config: RolloutConfig,
    seeds: tuple[object, ...],
) -> None:
    for member in range(size):
        rollout = rollouts.enqueue_rollout(db, task, mode, run_id, config)
        place = {"group_id": group_id, "seed": calls.derive_seed(*seeds, member)}
        db.update("rollouts", place, rollout_id=rollout.rollout_id)


def add_given_batch(db: Database, run_id: str, step: int, given: Sequence[tuple[Any, list[CallRecord]]]) -> None:
    """Stores each (task, calls) as a training rollout that has already earned 1, unless the batch is already there."""
    if db.one(f"SELECT 1 FROM {_BATCH} LIMIT 1", run_id, step, "train"):
        return
    for task, records in given:
        rollout = rollouts.start_rollout(db, task, "train", run_id)
        ids = rollout.rollout_id, rollout.attempt.attempt_id
        for record in records:
            calls.add_call(db, *ids, record)
        place = {"group_id": new_group(db, run_id, step, "train", None), "last_sequence_id": len(records)}
        db.update("rollouts", place, rollout_id=rollout.rollout_id)
        attempts.finish_attempt(db, *ids, "succeeded", last_spans=[reward_span(1.0)])


def new_group(db: Database, run_id: str, step: int, mode: RolloutMode, agent_match: str | None) -> str:
    group_id = f"gr-{secrets.token_hex(6)}"
    db.insert(
        "groups", {"group_id": group_id, "run_id": run_id, "step": step, "mode": mode, "agent_match": agent_match}
    )
    return group_id


def count_batch(db: Database, run_id: str, step: int, mode: RolloutMode) -> dict[str, int]:
    """How many of the batch's rollouts have each status."""
    rows = db.all(f"SELECT status, count(*) AS count FROM {_BATCH} GROUP BY status", run_id, step, mode)
    return {row["status"]: row["count"] for row in rows}


def get_groups(db: Database, run_id: str, step: int, mode: RolloutMode) -> list[Group]:
    groups: dict[str, Group] = {}
    for row in db.all(
        f"SELECT group_id, queued_for, rollout_id, status FROM {_BATCH} ORDER BY rollouts.rowid", run_id, step, mode
    ):
        outcome = outcomes.outcome_of(db, row["rollout_id"], row["status"])
        groups.setdefault(row["group_id"], Group(row["group_id"], [], row["queued_for"] or step)).outcomes.append(
            outcome
        )
    return list(groups.values())


def get_notices(db: Database, run_id: str, step: int, mode: RolloutMode) -> list[Notice]:
    sql = (
        "SELECT code, min(message) AS message, count(*) AS count FROM notices "
        f"WHERE rollout_id IN (SELECT rollout_id FROM {_BATCH}) GROUP BY code"
    )
    return [Notice(**row) for row in db.all(sql, run_id, step, mode)]


def discard_unfinished_steps(db: Database, run_id: str, keep_finished: bool = False) -> None:
    """Sets aside the groups that no committed step has, so that a resumed run samples them afresh.

    `keep_finished` spares those that have their place in the order of tasks, and all their rollouts.
    """
    sql = (
        "SELECT DISTINCT group_id, step, groups.mode FROM rollouts INDEXED BY rollouts_by_status CROSS JOIN groups "
        "USING (group_id) WHERE status IN ('queuing', 'requeuing', 'preparing', 'running') AND run_id = ?"
    )
    running = db.all(sql, run_id)
    uncommitted = "(pooled OR step NOT IN (SELECT step FROM steps WHERE run_id = groups.run_id))"
    sql = f"SELECT group_id, queued_for FROM groups WHERE run_id = ? AND NOT discarded AND step > 0 AND {uncommitted}"
    lost = {row["group_id"] for row in db.all(sql, run_id) if not (keep_finished and row["queued_for"])}
    # A validation is whole or not at all. One may be unfinished although its step is committed, after a stop.
    validations = {row["step"] for row in running if row["mode"] == "val"}
    validations |= set() if db.one("SELECT 1 FROM steps WHERE run_id = ? AND step = 0", run_id) else {0}
    for step in validations:
        lost |= {row["group_id"] for row in db.all(f"SELECT group_id FROM {_BATCH}", run_id, step, "val")}
    for group_id in lost | {row["group_id"] for row in running}:
        discard_group(db, group_id)


def discard_group(db: Database, group_id: str) -> None:
    for row in db.all("SELECT rollout_id, status FROM rollouts WHERE group_id = ?", group_id):
        if row["status"] not in lifecycle.FINISHED:
            lifecycle.move_rollout(db, row["rollout_id"], "cancelled")
        # Nobody could run a client's episode again, so it goes back to the pool.
        db.update("episodes", {"pooled": 1}, rollout_id=row["rollout_id"])
    db.run("UPDATE groups SET discarded = 1, pooled = queued_for IS NOT NULL WHERE group_id = ?", group_id)


def forget_steps_after(db: Database, run_id: str, step: int) -> None:
    """Takes later steps out of the run's history. Their rollouts stay, as ones that were not trained on."""
    db.run("DELETE FROM steps WHERE run_id = ? AND step > ?", run_id, step)
    later = "SELECT group_id FROM groups WHERE run_id = ? AND step > ?"
    db.run(f"UPDATE rollouts SET trained_in = NULL, advantage = '[]' WHERE group_id IN ({later})", run_id, step)
    discard_unfinished_steps(db, run_id)
    # These came from weights that the run will not arrive at again.
    called = "EXISTS (SELECT 1 FROM calls WHERE rollout_id = episodes.rollout_id AND version > ?2)"
    db.run(f"UPDATE episodes SET pooled = 0 WHERE run_id = ?1 AND (version > ?2 OR {called})", run_id, max(step, 0))
    lost = "SELECT rollout_id FROM episodes JOIN rollouts USING (rollout_id) WHERE run_id = ? AND NOT pooled"
    for row in db.all(f"{lost} AND end_time IS NULL", run_id):
        why = {
            "error": "The run went back to a checkpoint from before the episode's weights.",
            "fault": "infrastructure",
        }
        attempt = lifecycle.find_attempt(db, row["rollout_id"], "latest")
        attempts.finish_attempt(db, attempt.rollout_id, attempt.attempt_id, "failed", metadata=why)


def commit_step(
    db: Database, run_id: str, step: int, metrics: StoredMetrics, trained: Mapping[str, list[float]]
) -> None:
    """Records a step, and the advantages of the rollouts that it used. A replayed step keeps its first figures."""
    for rollout_id, advantage in trained.items():
        db.update("rollouts", {"trained_in": step, "advantage": advantage}, rollout_id=rollout_id)
    if not db.insert("steps", {"run_id": run_id, "step": step, "metrics": metrics}, skip_duplicate=True):
        first = db.value("SELECT metrics FROM steps WHERE run_id = ? AND step = ?", run_id, step)
        db.update("steps", {"metrics": metrics | first}, run_id=run_id, step=step)


def amend_step(db: Database, run_id: str, step: int, metrics: StoredMetrics) -> None:
    """Adds or replaces figures that became known after the step."""
    first = db.value("SELECT metrics FROM steps WHERE run_id = ? AND step = ?", run_id, step) or {}
    db.run("DELETE FROM steps WHERE run_id = ? AND step = ?", run_id, step)
    commit_step(db, run_id, step, first | metrics, {})


def get_steps(db: Database, run_id: str, first: int = 0) -> list[StoredMetrics]:
    rows = db.all("SELECT * FROM steps WHERE run_id = ? AND step >= ? ORDER BY step", run_id, first)
    return [{"step": row["step"], **row["metrics"]} for row in rows]
