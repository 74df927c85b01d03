"""Swarm episodes: claimed without a task, ended with one, and pooled until a step takes them in groups."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from agl_ray.store import attempts, calls, groups, lifecycle, outcomes, rollouts
from agl_ray.store.database import Database
from agl_ray.traces.rewards import reward_span
from agl_ray.types import Attempt, RolloutConfig, RolloutMode
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.statuses import Fault
from agl_ray.types.training import EndedEpisode, EpisodePool, OpenEpisode, TaskEpisodes

_POOL = "episodes JOIN rollouts USING (rollout_id) WHERE run_id = ? AND pooled"
_WHY_OVER = {
    "succeeded": "has already ended",
    "failed": "has failed or was aborted",
    "unresponsive": "has expired: it made no call for its discard_episode_timeout",
}
_ENDED = "end_time IS NOT NULL"


def claim_episode(
    db: Database,
    run_id: str,
    client_id: str,
    claim_id: str,
    key_digest: str,
    mode: RolloutMode,
    idle_s: float,
    version: int | None,
) -> str | None:
    """Begins an episode on the weights `version`, unless a step has begun to replace them. Returns its rollout id.

    The same claim again only changes its key. Without a `version`, that is all that can happen.
    """
    claim = {"claim_id": f"{run_id}/{client_id}/{claim_id}"}
    if rollout_id := db.value("SELECT rollout_id FROM episodes WHERE claim_id = ?", *claim.values()):
        db.update("episodes", {"key_digest": key_digest}, **claim)
        return rollout_id
    if version is None or _is_batch_taken_after(db, run_id, version):
        return None
    rollout = rollouts.start_rollout(db, None, mode, run_id, RolloutConfig(unresponsive_seconds=idle_s))
    owner = {"rollout_id": rollout.rollout_id, "run_id": run_id, "client_id": client_id}
    db.insert("episodes", owner | claim | {"key_digest": key_digest, "version": version})
    return rollout.rollout_id


def touch_episode(db: Database, run_id: str, key_digest: str) -> OpenEpisode | None:
    """Finds the open episode that has this key, and restarts its idle clock."""
    rollout_id = db.value("SELECT rollout_id FROM episodes WHERE key_digest = ? AND run_id = ?", key_digest, run_id)
    attempt = lifecycle.get_latest_attempt(db, rollout_id) if rollout_id else None
    if not (attempt and lifecycle.is_current(db, attempt)):
        return None
    lifecycle.record_heartbeat(db, attempt)
    idle_s = lifecycle.rollout_config(db, rollout_id).unresponsive_seconds or 0
    return OpenEpisode(rollout_id, attempt.attempt_id, idle_s)


def restart_idle_clocks(db: Database, run_id: str, after_s: float = 0) -> None:
    """Keeps open episodes from expiring while their server is starting."""
    of_run = "rollout_id IN (SELECT rollout_id FROM episodes WHERE run_id = ? AND pooled)"
    sql = f"UPDATE attempts SET last_heartbeat_time = ? WHERE end_time IS NULL AND {of_run}"
    db.run(sql, time.time() + after_s, run_id)


def why_episode_is_over(db: Database, rollout_id: str, client_id: str) -> str | None:
    """None while the episode is open. Raises UnknownIdError unless it is this client's."""
    return _WHY_OVER.get(_own_attempt(db, rollout_id, client_id).status)


def end_episode(
    db: Database,
    rollout_id: str,
    client_id: str,
    report_id: str,
    task: Any,
    task_id: str,
    reward: float | None,
    metadata: dict[str, Any],
    metrics: Mapping[str, float],
    error: str | None = None,
    fault: Fault | None = None,
) -> int | None:
    """Ends an episode. Returns the number of its calls, or None if it was over already.

    With an `error`, the episode has failed. The same report again changes nothing.
    """
    attempt = _own_attempt(db, rollout_id, client_id)
    ids = rollout_id, attempt.attempt_id
    made = db.value("SELECT count(*) FROM calls WHERE rollout_id = ? AND received", rollout_id)
    if not lifecycle.is_current(db, attempt):
        return made if (attempt.metadata or {}).get("report_id") == report_id else None
    rollouts.update_rollout(db, rollout_id, input=task, metadata=metadata)
    report = {"report_id": report_id}
    if error is None:
        earned = [] if reward is None else [reward_span(reward)]
        attempts.finish_attempt(db, *ids, "succeeded", last_spans=earned, metadata=report)
    else:
        attempts.finish_attempt(db, *ids, "failed", metadata=report | {"error": error, "fault": fault})
    outcome = outcomes.read_outcome(db, rollout_id, lifecycle.rollout_status(db, rollout_id))
    usable = outcome.ending in ("finished", "failed") and outcome.calls > 0
    result = {"task_id": task_id, "reward": outcome.reward, "usable": usable, "metrics": dict(metrics)}
    db.update("episodes", result, rollout_id=rollout_id)
    return made


def abort_episode(db: Database, rollout_id: str, client_id: str, reason: str) -> None:
    attempt = _own_attempt(db, rollout_id, client_id)
    if lifecycle.is_current(db, attempt):
        attempts.abort_attempt(db, attempt, reason)


def _own_attempt(db: Database, rollout_id: str, client_id: str) -> Attempt:
    owner = db.value("SELECT client_id FROM episodes WHERE rollout_id = ?", rollout_id)
    if owner != client_id:
        problem = "unknown" if owner is None else "of another client"
        raise UnknownIdError(f"The episode {rollout_id!r:.80} is {problem}.")
    return lifecycle.find_attempt(db, rollout_id, "latest")


def get_episode_pool(db: Database, run_id: str) -> EpisodePool:
    (counts,) = db.all(
        f"SELECT total(NOT {_ENDED}) AS open, total(mode != 'train' AND {_ENDED}) AS evaluated, max(end_time) AS last, "
        f"total(mode = 'train' AND status = 'succeeded' AND NOT usable) AS unusable FROM {_POOL}",
        run_id,
    )
    tasks = db.all(
        "SELECT count(*) AS count, min(coalesce(episodes.reward, 0)) AS lowest_reward, "
        f"max(coalesce(episodes.reward, 0)) AS highest_reward "
        f"FROM {_POOL} AND usable AND mode = 'train' GROUP BY task_id",
        run_id,
    )
    # No episode could begin while the store was down, or while the last step was learned.
    since = max(db.opened_at, db.value("SELECT published_at FROM weights WHERE run_id = ?", run_id) or 0)
    version = calls.get_weights(db, run_id).version
    return EpisodePool(
        version=version,
        learning=_is_batch_taken_after(db, run_id, version),
        tasks=[TaskEpisodes(**task) for task in tasks],
        since_last_end_s=time.time() - max(counts["last"], since) if counts["last"] else 0,
        **{name: int(counts[name]) for name in ("open", "unusable", "evaluated")},
    )


def _is_batch_taken_after(db: Database, run_id: str, version: int) -> bool:
    sql = "SELECT 1 FROM groups WHERE run_id = ? AND step > ? AND mode = 'train' AND NOT discarded LIMIT 1"
    return bool(db.one(sql, run_id, version))


def get_ended_episodes(db: Database, run_id: str) -> list[EndedEpisode]:
    rows = db.all(f"SELECT rollout_id, task_id, usable, waited FROM {_POOL} AND {_ENDED} AND mode = 'train'", run_id)
    return [EndedEpisode(row["rollout_id"], row["task_id"], bool(row["usable"]), bool(row["waited"])) for row in rows]


def take_episodes(
    db: Database,
    run_id: str,
    step: int,
    chosen: Sequence[Sequence[str]],
    passed_over: Sequence[str],
    agent_match: str | None,
) -> None:
    """Makes a group of each list of `chosen` episodes, unless the step has its batch already."""
    if groups.count_batch(db, run_id, step, "train"):
        return
    for rollout_id in passed_over:
        db.update("episodes", {"waited": 1}, rollout_id=rollout_id)
    for members in chosen:
        _take(db, members, groups.new_group(db, run_id, step, "train", agent_match=agent_match))


def take_evaluations(db: Database, run_id: str) -> list[int]:
    """Files each evaluation episode that is over under the step whose weights it began on. Returns those steps."""
    rows = db.all(f"SELECT rollout_id, mode, version FROM {_POOL} AND {_ENDED} AND mode != 'train'", run_id)
    for row in rows:
        _take(db, [row["rollout_id"]], groups.new_group(db, run_id, row["version"], row["mode"]))
    return sorted({row["version"] for row in rows})


def _take(db: Database, rollout_ids: Sequence[str], group_id: str) -> None:
    for rollout_id in rollout_ids:
        db.update("rollouts", {"group_id": group_id}, rollout_id=rollout_id)
        db.update("episodes", {"pooled": 0}, rollout_id=rollout_id)


def get_episode_metrics(db: Database, run_id: str, step: int, mode: RolloutMode) -> dict[str, float]:
    """The mean of each metric that the batch's episodes logged."""
    sql = (
        "SELECT key, avg(value) AS mean FROM groups JOIN rollouts USING (group_id) JOIN episodes USING (rollout_id), "
        "json_each(metrics) WHERE groups.run_id = ? AND step = ? AND groups.mode = ? GROUP BY key"
    )
    return {row["key"]: row["mean"] for row in db.all(sql, run_id, step, mode)}
