"""A run's groups, and the steps that trained on them. A batch is the groups of one step and mode.

Groups are stored before they run, so a resumed run finds them again. A training group may be queued several steps
ahead, for one place in the order of tasks. Each place is trained on once: a discarded group is replaced.
`training/sources` chooses the batches.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from agl_ray.store import attempts, calls, lifecycle, outcomes, rollouts
from agl_ray.store.database import Database, Row
from agl_ray.traces.rewards import reward_span
from agl_ray.types import RolloutConfig, RolloutMode
from agl_ray.types.calls import CallRecord, Notice
from agl_ray.types.rollouts import SOURCE
from agl_ray.types.training import DataPosition, Group, GroupBuffer, Judgement, WaitingGroup

_BATCH = (
    "groups JOIN rollouts USING (group_id) "
    "WHERE run_id = ? AND step = ? AND groups.mode = ? AND NOT discarded AND NOT pooled"
)
_POOLED = "groups INDEXED BY pooled_groups"
_OF_STEP = "run_id = ? AND queued_for = ?"
_OLDEST_VERSION = (
    "SELECT min((SELECT min(version) FROM calls WHERE rollout_id = latest.rollout_id AND received "
    "AND attempt_id = latest.attempt_id AND role = 'policy')) "
    "FROM rollouts JOIN attempts AS latest USING (rollout_id) WHERE group_id = ? "
    "AND latest.sequence_id = (SELECT max(sequence_id) FROM attempts WHERE rollout_id = latest.rollout_id)"
)
_ONE_BATCH_S = 5  # a batch's rollouts are queued within this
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
    sources: Sequence[str | None] | None = None,
    reward_weights: dict[str, float] | None = None,
    task_indices: Sequence[int | None] | None = None,
) -> None:
    """Queues `group_size` rollouts of each task, unless the batch already has more than `after` groups.

    They get the resources `run_id`. `sources` has the source of each task.
    """
    _check_batch(group_size, agent_match)
    if db.value(f"SELECT count(DISTINCT group_id) FROM {_BATCH}", run_id, step, mode) > after:
        return
    if db.one("SELECT 1 FROM steps WHERE run_id = ? AND step > ? LIMIT 1", run_id, step):
        # A replayed step is validated for the first time. Rollouts queued by a later step must not run on its weights.
        discard_unfinished_steps(db, run_id, keep_finished=True)
    group = {"run_id": run_id, "step": step, "mode": mode, "agent_match": agent_match, "reward_weights": reward_weights}
    for position, (task, origin) in enumerate(_with_origins(tasks, sources, task_indices), after):
        _queue_group(db, group | origin, task, group_size, config, seed, position)


def queue_groups(
    db: Database,
    run_id: str,
    step: int,
    tasks: Sequence[Any],
    group_size: int,
    config: RolloutConfig,
    seed: int,
    agent_match: str | None = None,
    sources: Sequence[str | None] | None = None,
    reward_weights: dict[str, float] | None = None,
    task_indices: Sequence[int | None] | None = None,
) -> None:
    """Queues a group for each of the step's tasks that has none."""
    _check_batch(group_size, agent_match)
    groups = db.all(f"SELECT position, discarded, pooled FROM groups WHERE {_OF_STEP}", run_id, step)
    wanted = set(range(len(tasks))) - {group["position"] for group in groups if not group["discarded"]}
    if db.one("SELECT 1 FROM steps WHERE run_id = ? AND step >= ? AND step > 0", run_id, step):
        wanted &= {group["position"] for group in groups if group["pooled"]}  # a restored store lacks the others
    db.run(f"UPDATE groups SET pooled = 0 WHERE {_OF_STEP} AND discarded", run_id, step)
    group = {"run_id": run_id, "step": step, "mode": "train", "agent_match": agent_match, "queued_for": step}
    for position, (task, origin) in enumerate(_with_origins(tasks, sources, task_indices)):
        if position in wanted:
            own = {"position": position, "pooled": 1, "reward_weights": reward_weights} | origin
            _queue_group(db, group | own, task, group_size, config, seed, position)


def _with_origins(
    tasks: Sequence[Any], sources: Sequence[str | None] | None, indices: Sequence[int | None] | None = None
) -> list[tuple[Any, Row]]:
    unknown = [None] * len(tasks)
    rows = zip(tasks, sources or unknown, indices or unknown, strict=True)
    return [(task, {"source": source, "task_index": index}) for task, source, index in rows]


def get_group_buffer(db: Database, run_id: str, step: int) -> GroupBuffer:
    rows = db.all(
        "SELECT group_id, queued_for, min(end_time NOT NULL) AS finished, max(status = 'succeeded') AS succeeded, "
        "total(last_sequence_id) AS begun, EXISTS (SELECT 1 FROM groups AS twin WHERE twin.run_id = groups.run_id "
        "AND twin.queued_for = groups.queued_for AND twin.position = groups.position AND twin.stale_in) AS resampled "
        f"FROM {_POOLED} JOIN rollouts USING (group_id) WHERE run_id = ? AND pooled AND NOT discarded "
        "GROUP BY group_id ORDER BY queued_for, position",
        run_id,
    )
    waiting = []
    for row in rows:
        version = db.value(_OLDEST_VERSION, row["group_id"]) if row["begun"] else None
        flags = (bool(row[name]) for name in ("finished", "succeeded", "resampled"))
        waiting.append(WaitingGroup(row["group_id"], row["queued_for"], version, *flags))
    queued = "SELECT queued_for, count(*) AS count FROM groups WHERE run_id = ? AND queued_for >= ? AND NOT discarded"
    owed = db.all(f"SELECT queued_for FROM {_POOLED} WHERE run_id = ? AND pooled AND discarded", run_id)
    return GroupBuffer(
        is_taken=bool(count_batch(db, run_id, step, "train")),
        waiting=waiting,
        dropped=db.value("SELECT count(*) FROM groups WHERE run_id = ? AND stale_in = ?", run_id, step),
        queued={row["queued_for"]: row["count"] for row in db.all(f"{queued} GROUP BY queued_for", run_id, step)},
        owed=[row["queued_for"] for row in owed],
    )


def take_groups(db: Database, run_id: str, step: int, chosen: Sequence[str], stale: Sequence[str]) -> GroupBuffer:
    """Makes the `chosen` groups the step's batch, and drops the `stale` ones."""
    for group_id in stale:
        discard_group(db, group_id)
        db.update("groups", {"stale_in": step}, group_id=group_id)
    for group_id in chosen:
        db.update("groups", {"step": step, "pooled": 0}, group_id=group_id)
    return get_group_buffer(db, run_id, step)


def _check_batch(group_size: int, agent_match: str | None) -> None:
    if not 1 <= group_size <= 1024:
        raise ValueError(f"group_size: {group_size} is not from 1 to 1024.")
    try:
        re.compile(agent_match or "")
    except re.error as error:
        raise ValueError(f"agent_match: {error}.") from None


def _queue_group(db: Database, group: Row, task: Any, size: int, config: RolloutConfig, seed: int, place: int) -> None:
    """Adds a group with the columns `group`, and queues its rollouts. `place` is the task's position in its batch."""
    group_id, metadata = new_group(db, **group), {SOURCE: group["source"]} if group["source"] else None
    for member in range(size):
        rollout = rollouts.enqueue_rollout(db, task, group["mode"], group["run_id"], config, metadata)
        own_seed = calls.derive_seed(seed, group["step"], group["mode"], place, member)
        db.update("rollouts", {"group_id": group_id, "seed": own_seed}, rollout_id=rollout.rollout_id)


def add_given_batch(
    db: Database,
    run_id: str,
    step: int,
    given: Sequence[tuple[Any, list[CallRecord]]],
    sources: Sequence[str | None] | None = None,
) -> None:
    """Stores each (task, calls) as a training rollout that has already earned 1, unless the batch is already there."""
    if db.one(f"SELECT 1 FROM {_BATCH} LIMIT 1", run_id, step, "train"):
        return
    for (task, records), origin in _with_origins(given, sources):
        rollout = rollouts.start_rollout(db, task, "train", run_id)
        ids = rollout.rollout_id, rollout.attempt.attempt_id
        for record in records:
            calls.add_call(db, *ids, record)
        place = {"group_id": new_group(db, run_id, step, "train", **origin), "last_sequence_id": len(records)}
        db.update("rollouts", place, rollout_id=rollout.rollout_id)
        attempts.finish_attempt(db, *ids, "succeeded", last_spans=[reward_span(1.0)])


def new_group(db: Database, run_id: str, step: int, mode: RolloutMode, **columns: Any) -> str:
    group_id = f"gr-{secrets.token_hex(6)}"
    db.insert("groups", {"group_id": group_id, "run_id": run_id, "step": step, "mode": mode, **columns})
    return group_id


def count_batch(db: Database, run_id: str, step: int, mode: RolloutMode) -> dict[str, int]:
    """How many of the batch's rollouts have each status."""
    rows = db.all(f"SELECT status, count(*) AS count FROM {_BATCH} GROUP BY status", run_id, step, mode)
    return {row["status"]: row["count"] for row in rows}


def get_groups(db: Database, run_id: str, step: int, mode: RolloutMode) -> list[Group]:
    groups: dict[str, Group] = {}
    sql = f"SELECT group_id, queued_for, source, task_index, rollout_id, status FROM {_BATCH} "
    sql += "ORDER BY rollouts.rowid"
    for row in db.all(sql, run_id, step, mode):
        empty = Group(
            row["group_id"], [], row["queued_for"] or step, source=row["source"], task_index=row["task_index"]
        )
        group = groups.setdefault(row["group_id"], empty)
        group.outcomes.append(outcomes.read_outcome(db, row["rollout_id"], row["status"]))
    return list(groups.values())


def get_batch_tasks(db: Database, run_id: str, step: int, mode: RolloutMode) -> dict[str, Any]:
    """The task of each of the batch's groups, by the group's id."""
    rows = db.all(f"SELECT group_id, input FROM {_BATCH} GROUP BY group_id", run_id, step, mode)
    return {row["group_id"]: row["input"] for row in rows}


def get_judgements(db: Database, run_id: str, step: int) -> dict[str, Judgement]:
    """Of the step's training groups that have one, by the group's id."""
    rows = db.all(f"SELECT group_id, judgement FROM {_BATCH} GROUP BY group_id", run_id, step, "train")
    return {row["group_id"]: Judgement(**row["judgement"]) for row in rows if row["judgement"]}


def judge_group(db: Database, group_id: str, judgement: Judgement) -> None:
    """From now on its scores are the rewards of the group's rollouts. After an error, none of them has one."""
    db.update("groups", {"judgement": vars(judgement)}, group_id=group_id)
    for row in db.all("SELECT rollout_id FROM rollouts WHERE group_id = ? AND status = 'succeeded'", group_id):
        db.update("rollouts", {"reward": outcomes.read_outcome(db, row["rollout_id"], "succeeded").reward}, **row)


def get_recent_groups(db: Database, run_id: str, mode: RolloutMode, rollouts: int) -> list[Group]:
    """The newest groups that have ended, oldest first, up to about `rollouts` rollouts in all.

    Discarded groups count only if they are the run's last batch, on which it stopped.
    """
    tables = "groups JOIN rollouts USING (group_id) WHERE run_id = ?1 AND groups.mode = ?2"
    last = "SELECT max(start_time) FROM rollouts WHERE group_id = (SELECT group_id FROM groups WHERE run_id = ?1 "
    last += "ORDER BY rowid DESC LIMIT 1)"
    newest = db.all(
        f"SELECT group_id, step, source, count(*) AS size FROM {tables} "
        f"AND (NOT discarded OR start_time > ({last}) - ?3) "
        "GROUP BY groups.rowid HAVING min(status IN ('succeeded', 'failed')) ORDER BY groups.rowid DESC LIMIT ?4",
        *(run_id, mode, _ONE_BATCH_S, rollouts),
    )
    groups: list[Group] = []
    for group in newest:
        if rollouts <= 0:
            break
        members = db.all("SELECT rollout_id, status FROM rollouts WHERE group_id = ? ORDER BY rowid", group["group_id"])
        ended = [outcomes.read_outcome(db, **each) for each in members]
        groups.append(Group(group["group_id"], ended, group["step"], source=group["source"]))
        rollouts -= group["size"]
    return groups[::-1]


def get_notices(db: Database, run_id: str, step: int, mode: RolloutMode) -> list[Notice]:
    sql = (
        "SELECT code, min(message) AS message, count(*) AS count FROM notices "
        f"WHERE rollout_id IN (SELECT rollout_id FROM {_BATCH}) GROUP BY code"
    )
    return [Notice(**row) for row in db.all(sql, run_id, step, mode)]


def discard_unfinished_steps(db: Database, run_id: str, keep_finished: bool = False) -> None:
    """Discards the groups that no committed step has, so that a resumed run samples them afresh.

    `keep_finished` keeps the groups that have a place in the order of tasks, and whose rollouts have all finished.
    """
    sql = (
        "SELECT DISTINCT group_id, step, groups.mode FROM rollouts INDEXED BY rollouts_by_status CROSS JOIN groups "
        "USING (group_id) WHERE status IN ('queuing', 'requeuing', 'preparing', 'running') AND run_id = ?"
    )
    running = db.all(sql, run_id)
    uncommitted = "(pooled OR step NOT IN (SELECT step FROM steps WHERE run_id = groups.run_id))"
    sql = f"SELECT group_id, queued_for FROM groups WHERE run_id = ? AND NOT discarded AND step > 0 AND {uncommitted}"
    lost = {row["group_id"] for row in db.all(sql, run_id) if not (keep_finished and row["queued_for"])}
    # A validation is kept only if complete. One may be unfinished although its step is committed, after a stop.
    validations = {row["step"] for row in running if row["mode"] == "val"}
    if not db.one("SELECT 1 FROM steps WHERE run_id = ? AND step = 0", run_id):
        validations.add(0)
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
        reason = "The run went back to a checkpoint from before the episode's weights."
        attempts.abort_attempt(db, lifecycle.find_attempt(db, row["rollout_id"], "latest"), reason)


def commit_step(
    db: Database, run_id: str, step: int, metrics: StoredMetrics, trained: Mapping[str, list[float]]
) -> None:
    """Records a step, and the advantages of the rollouts that it used. A replayed step keeps its first metrics."""
    for rollout_id, advantage in trained.items():
        db.update("rollouts", {"trained_in": step, "advantage": advantage}, rollout_id=rollout_id)
    if not db.insert("steps", {"run_id": run_id, "step": step, "metrics": metrics}, skip_duplicate=True):
        first = db.value("SELECT metrics FROM steps WHERE run_id = ? AND step = ?", run_id, step)
        db.update("steps", {"metrics": metrics | first}, run_id=run_id, step=step)


def amend_step(db: Database, run_id: str, step: int, metrics: StoredMetrics) -> None:
    """Adds or replaces metrics that became known after the step."""
    first = db.value("DELETE FROM steps WHERE run_id = ? AND step = ? RETURNING metrics", run_id, step) or {}
    commit_step(db, run_id, step, first | metrics, {})


def get_steps(db: Database, run_id: str, first: int = 0) -> list[StoredMetrics]:
    rows = db.all("SELECT * FROM steps WHERE run_id = ? AND step >= ? ORDER BY step", run_id, first)
    return [{"step": row["step"], **row["metrics"]} for row in rows]


def get_data_position(db: Database, run_id: str, step: int) -> DataPosition:
    def places(source: str, condition: str) -> list[tuple[int, int]]:
        rows = db.all(f"SELECT queued_for, position FROM {source} WHERE run_id = ?1 AND {condition}", run_id, step)
        return [(row["queued_for"], row["position"]) for row in rows]

    taken = "NOT pooled AND NOT discarded"
    behind = places(_POOLED, "pooled AND queued_for <= ?2")
    behind += places("groups INDEXED BY groups_by_step", f"step > ?2 AND queued_for <= ?2 AND {taken}")
    return DataPosition(
        sorted(behind),
        sorted(places("groups INDEXED BY groups_by_place", f"queued_for > ?2 AND step <= ?2 AND {taken}")),
    )


def set_data_position(db: Database, run_id: str, position: DataPosition) -> None:
    """Restores a checkpoint's position in a store that lacks its steps. Empty groups stand in for the missing ones."""
    discard_unfinished_steps(db, run_id)
    db.run("UPDATE groups SET pooled = 0 WHERE run_id = ? AND pooled", run_id)

    for places, is_owed in ((position.ahead, False), (position.behind, True)):
        for queued_for, place in places:
            new_group(db, run_id, 0, "train", queued_for=queued_for, position=place, pooled=is_owed, discarded=is_owed)
