"""Training groups from when they are queued, which may be several steps ahead, until a step takes them.

A group stands for one place in the order of tasks: `queued_for` and `position`. Each place is trained on once. If its
group is discarded first, the place is owed, and gets another group.
"""

import math
from collections.abc import Sequence
from typing import Any

from agl_ray.store import steps
from agl_ray.store.database import Database, Row
from agl_ray.types import RolloutConfig
from agl_ray.types.training import DataPosition, Taking

_POOLED = "groups INDEXED BY pooled_groups"
_OF_STEP = "run_id = ? AND queued_for = ?"
_OLDEST_VERSION = (
    "SELECT min(version) FROM rollouts JOIN attempts AS latest USING (rollout_id) JOIN calls USING (rollout_id, "
    "attempt_id) WHERE group_id = ? AND received AND role = 'policy' AND latest.sequence_id = "
    "(SELECT max(sequence_id) FROM attempts WHERE rollout_id = latest.rollout_id)"
)


def queue_groups(
    db: Database,
    run_id: str,
    step: int,
    tasks: Sequence[Any],
    group_size: int,
    config: RolloutConfig,
    seed: int,
    agent_match: str | None = None,
) -> None:
    """Queues a group for each of the step's tasks that has none."""
    steps.check_batch(group_size, agent_match)
    groups = db.all(f"SELECT position, discarded, pooled FROM groups WHERE {_OF_STEP}", run_id, step)
    wanted = set(range(len(tasks))) - {group["position"] for group in groups if not group["discarded"]}
    if db.one("SELECT 1 FROM steps WHERE run_id = ? AND step >= ? AND step > 0", run_id, step):
        wanted &= {group["position"] for group in groups if group["pooled"]}  # a restored store lacks the others
    db.run(f"UPDATE groups SET pooled = 0 WHERE {_OF_STEP} AND discarded", run_id, step)
    for position, task in enumerate(tasks):
        if position in wanted:
            group_id = steps.new_group(db, run_id, step, "train", agent_match)
            db.update("groups", {"queued_for": step, "position": position, "pooled": 1}, group_id=group_id)
            steps.fill_group(db, run_id, group_id, task, "train", group_size, config, (seed, step, "train", position))


def take_groups(db: Database, run_id: str, step: int, size: int, max_staleness: int, last_step: int) -> Taking:
    """Gives the step `size` finished groups if it can, those of the oldest weights first. Safe to repeat.

    A group whose weights are too old for this step is dropped. Its task is sampled again, and then waited for, so that
    long episodes are trained on too.
    """
    taken, finished = bool(steps.count_batch(db, run_id, step, "train")), []
    if not taken:
        pool = _pool(db, run_id)
        oldest_allowed = step - 1 - max_staleness
        for group in pool:
            if group["version"] < oldest_allowed:
                steps.discard_group(db, group["group_id"])
                db.update("groups", {"stale_in": step}, group_id=group["group_id"])
        pool = sorted((each for each in pool if each["version"] >= oldest_allowed), key=_age)
        finished = [group for group in pool if not group["unfinished"]]
        chosen = _choose(pool, size, oldest_allowed)
        for group in chosen:
            db.update("groups", {"step": step, "pooled": 0}, group_id=group["group_id"])
        taken = bool(chosen)
    return Taking(
        taken=taken,
        finished=len(finished),
        stale=db.value("SELECT count(*) FROM groups WHERE run_id = ? AND stale_in = ?", run_id, step),
        to_queue=_lacking(db, run_id, step + taken, min(step + max_staleness, last_step), size),
    )


def _pool(db: Database, run_id: str) -> list[Row]:
    """`version` is that of a group's oldest call, and infinite before its first."""
    pool = db.all(
        "SELECT group_id, queued_for, total(end_time IS NULL) AS unfinished, total(status = 'succeeded') AS succeeded, "
        "total(last_sequence_id) AS begun, EXISTS (SELECT 1 FROM groups AS twin WHERE twin.run_id = groups.run_id "
        "AND twin.queued_for = groups.queued_for AND twin.position = groups.position AND twin.stale_in) AS again "
        f"FROM {_POOLED} JOIN rollouts USING (group_id) WHERE run_id = ? AND pooled AND NOT discarded "
        "GROUP BY group_id ORDER BY queued_for, position",
        run_id,
    )
    for group in pool:
        version = db.value(_OLDEST_VERSION, group["group_id"]) if group["begun"] else None
        group["version"] = math.inf if version is None else version
    return pool


def _age(group: Row) -> float:
    return group["queued_for"] - 1 if group["version"] == math.inf else group["version"]


def _choose(pool: list[Row], size: int, oldest_allowed: int) -> list[Row]:
    """Empty if the step must wait."""
    finished = [group for group in pool if not group["unfinished"]]
    # Failures are quick. They must not fill a batch, and so stop the run, while rollouts that work are on their way.
    working = [group for group in finished if group["succeeded"]][:1]
    due = [group for group in pool if group["again"] and group["version"] == oldest_allowed]
    if len(finished) < size or any(group["unfinished"] for group in due) or (not working and finished != pool):
        return []
    return list({group["group_id"]: group for group in [*due, *working, *finished]}.values())[:size]


def _lacking(db: Database, run_id: str, first: int, last: int, size: int) -> list[int]:
    owed = db.all(f"SELECT queued_for FROM {_POOLED} WHERE run_id = ? AND pooled AND discarded", run_id)
    filled = f"SELECT count(*) FROM groups WHERE {_OF_STEP} AND NOT discarded"
    new = {step for step in range(first, last + 1) if db.value(filled, run_id, step) < size}
    return sorted(new | {row["queued_for"] for row in owed if row["queued_for"] <= last})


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
    """For a store that lacks the steps up to a checkpoint. Groups without rollouts stand in for those that it lacks."""
    steps.discard_unfinished_steps(db, run_id)
    db.run("UPDATE groups SET pooled = 0 WHERE run_id = ? AND pooled", run_id)

    def stand_in(queued_for: int, place: int, owed: bool) -> None:
        changes = {"queued_for": queued_for, "position": place, "pooled": owed, "discarded": owed}
        db.update("groups", changes, group_id=steps.new_group(db, run_id, 0, "train", None))

    for queued_for, place in position.ahead:
        stand_in(queued_for, place, owed=False)
    for queued_for, place in position.behind:
        stand_in(queued_for, place, owed=True)
