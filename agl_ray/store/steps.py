"""Groups and steps: which rollouts belong to which update, and how they ended.

A batch is the groups of one step and mode. They are logged before they run, so a resumed run finds them again.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from agl_ray.store import calls, lifecycle, rollouts
from agl_ray.store.database import Database, Row
from agl_ray.types import RolloutConfig, RolloutMode
from agl_ray.types.training import Group, Metrics, Notice, Outcome

_BATCH = "groups JOIN rollouts USING (group_id) WHERE step = ? AND groups.mode = ? AND NOT discarded"
_SILENT_ENDINGS = {
    "timeout": "The attempt ran past rollout.timeout_s.",
    "unresponsive": "The worker that ran the attempt died or stopped responding.",
}


def open_batch(
    db: Database, step: int, mode: RolloutMode, tasks: Sequence[Any], group_size: int, config: RolloutConfig, seed: int
) -> None:
    """Queues `group_size` rollouts of each task, unless the batch is already there."""
    if db.one(f"SELECT 1 FROM {_BATCH} LIMIT 1", step, mode):
        return
    if db.one("SELECT 1 FROM groups WHERE step > ? LIMIT 1", step):
        # A replayed step wants a validation that it lacked. What a later step left queued must not run on its weights.
        discard_unfinished_steps(db)
    for position, task in enumerate(tasks):
        group_id = f"gr-{secrets.token_hex(6)}"
        db.insert("groups", {"group_id": group_id, "step": step, "mode": mode})
        for member in range(group_size):
            rollout = rollouts.enqueue_rollout(db, task, mode, config=config)
            place = {"group_id": group_id, "seed": calls.derive_seed(seed, step, mode, position, member)}
            db.update("rollouts", place, rollout_id=rollout.rollout_id)


def count_batch(db: Database, step: int, mode: RolloutMode) -> dict[str, int]:
    """How many of the batch's rollouts have each status."""
    rows = db.all(f"SELECT status, count(*) AS count FROM {_BATCH} GROUP BY status", step, mode)
    return {row["status"]: row["count"] for row in rows}


def get_groups(db: Database, step: int, mode: RolloutMode) -> list[Group]:
    groups: dict[str, Group] = {}
    for row in db.all(f"SELECT group_id, rollout_id, status FROM {_BATCH} ORDER BY rollouts.rowid", step, mode):
        groups.setdefault(row["group_id"], Group(row["group_id"], [])).outcomes.append(_outcome(db, row))
    return list(groups.values())


def get_notices(db: Database, step: int, mode: RolloutMode) -> list[Notice]:
    sql = (
        "SELECT code, min(message) AS message, count(*) AS count FROM notices "
        f"WHERE rollout_id IN (SELECT rollout_id FROM {_BATCH}) GROUP BY code"
    )
    return [Notice(**row) for row in db.all(sql, step, mode)]


def discard_unfinished_steps(db: Database) -> None:
    """Sets aside the batches of steps that were never committed, so that a resumed run samples them afresh."""
    unfinished = "NOT discarded AND step NOT IN (SELECT step FROM steps)"
    for row in db.all(f"SELECT rollout_id, status FROM groups JOIN rollouts USING (group_id) WHERE {unfinished}"):
        if row["status"] not in lifecycle.FINISHED:
            lifecycle.move_rollout(db, row["rollout_id"], "cancelled")
    db.run(f"UPDATE groups SET discarded = 1 WHERE {unfinished}")


def forget_steps_after(db: Database, step: int) -> None:
    """Takes later steps out of the run's history. Their rollouts stay, as ones that were not trained on."""
    db.run("DELETE FROM steps WHERE step > ?", step)
    db.run("UPDATE rollouts SET trained_in = NULL WHERE trained_in > ?", step)
    discard_unfinished_steps(db)


def commit_step(db: Database, step: int, metrics: Metrics, trained: Sequence[str]) -> None:
    """Records a step and the rollouts that it used. A step that is replayed after a resume keeps its first figures."""
    for rollout_id in trained:
        db.update("rollouts", {"trained_in": step}, rollout_id=rollout_id)
    if not db.insert("steps", {"step": step, "metrics": metrics}, skip_duplicate=True):
        first = db.value("SELECT metrics FROM steps WHERE step = ?", step)
        db.update("steps", {"metrics": metrics | first}, step=step)


def get_steps(db: Database, first: int = 0) -> list[Metrics]:
    rows = db.all("SELECT * FROM steps WHERE step >= ? ORDER BY step", first)
    return [{"step": row["step"], **row["metrics"]} for row in rows]


def export_rollouts(db: Database) -> Iterator[dict[str, Any]]:
    """Each rollout as a line of `agl export --rollouts`."""
    for key in db.all("SELECT rowid FROM rollouts ORDER BY rowid"):
        (row,) = db.all("SELECT * FROM rollouts WHERE rowid = ?", key["rowid"])
        outcome, attempt = _outcome(db, row), lifecycle.latest_attempt(db, row["rollout_id"])
        records = calls.get_calls(db, attempt.rollout_id, attempt.attempt_id) if attempt else []
        yield {
            **{name: row[name] for name in ("rollout_id", "group_id", "mode", "status")},
            "task": row["input"],
            "reward": outcome.reward,
            "step": row["trained_in"],
            "attempts": outcome.attempts,
            "error": outcome.error,
            "calls": [
                {
                    "prompt_ids": record.call.prompt_ids.tolist(),
                    "output_ids": record.call.output_ids.tolist(),
                    "logprobs": record.call.logprobs.tolist(),
                    "version": record.call.version,
                    "text": record.text,
                    "temperature": record.call.temperature,
                    "finish_reason": record.call.finish_reason,
                }
                for record in records
            ],
        }


def _outcome(db: Database, rollout: Row) -> Outcome:
    attempts = db.all(
        "SELECT attempt_id, status, metadata, EXISTS (SELECT 1 FROM calls WHERE calls.rollout_id = attempts.rollout_id "
        "AND calls.attempt_id = attempts.attempt_id AND received) AS answered "
        "FROM attempts WHERE rollout_id = ? ORDER BY sequence_id",
        rollout["rollout_id"],
    )
    of_latest = "WHERE rollout_id = ? AND attempt_id = ?"
    latest = rollout["rollout_id"], attempts[-1]["attempt_id"] if attempts else None
    rewards = db.all(f"SELECT reward FROM spans {of_latest} AND reward NOT NULL ORDER BY sequence_id, rowid", *latest)
    (totals,) = db.all(
        "SELECT count(*) AS calls, total(finish_reason = 'length') AS truncated_calls, total(forked) AS forked_calls, "
        "total(shared_ids + length(new_ids) / 4) AS prompt_tokens, total(length(output_ids) / 4) AS sampled_tokens "
        f"FROM calls {of_latest} AND received",
        *latest,
    )
    reward = rewards[-1]["reward"] if rewards and rollout["status"] == "succeeded" else None
    return Outcome(
        rollout_id=rollout["rollout_id"],
        status=rollout["status"],
        reward=reward,
        error=None if reward is not None else _why_no_reward(rollout["status"], attempts),
        attempts=len(attempts),
        second_chance=any(attempt["answered"] and _own_fault(attempt) for attempt in attempts[:-1]),
        rewards_emitted=len(rewards),
        **{name: int(total) for name, total in totals.items()},
    )


def _own_fault(attempt: Row) -> bool:
    return attempt["status"] in ("failed", "timeout") and not (attempt["metadata"] or {}).get("network_fault")


def _why_no_reward(status: str, attempts: list[Row]) -> str:
    if status == "succeeded":
        return "The agent gave no reward. Return a number, or call agl.emit_reward."
    if status == "failed" and attempts:
        last = attempts[-1]
        return (last["metadata"] or {}).get("error") or _SILENT_ENDINGS.get(last["status"], "The attempt failed.")
    return f"The rollout is {status}."
