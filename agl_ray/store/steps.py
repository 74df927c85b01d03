"""A run's committed steps, and how far it has come through its tasks."""

from collections.abc import Mapping

from agl_ray.store import attempts, groups, lifecycle
from agl_ray.store.database import Database
from agl_ray.types.training import DataPosition

StoredMetrics = dict[str, int | float]


def forget_steps_after(db: Database, run_id: str, step: int) -> None:
    """Takes later steps out of the run's history. Their rollouts stay, as ones that were not trained on."""
    db.run("DELETE FROM steps WHERE run_id = ? AND step > ?", run_id, step)
    later = "SELECT group_id FROM groups WHERE run_id = ? AND step > ?"
    db.run(f"UPDATE rollouts SET trained_in = NULL, advantage = '[]' WHERE group_id IN ({later})", run_id, step)
    groups.discard_unfinished_steps(db, run_id)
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


def get_data_position(db: Database, run_id: str, step: int) -> DataPosition:
    def places(source: str, condition: str) -> list[tuple[int, int]]:
        rows = db.all(f"SELECT queued_for, position FROM {source} WHERE run_id = ?1 AND {condition}", run_id, step)
        return [(row["queued_for"], row["position"]) for row in rows]

    taken = "NOT pooled AND NOT discarded"
    behind = places(groups.POOLED, "pooled AND queued_for <= ?2")
    behind += places("groups INDEXED BY groups_by_step", f"step > ?2 AND queued_for <= ?2 AND {taken}")
    return DataPosition(
        sorted(behind),
        sorted(places("groups INDEXED BY groups_by_place", f"queued_for > ?2 AND step <= ?2 AND {taken}")),
    )


def set_data_position(db: Database, run_id: str, position: DataPosition) -> None:
    """For a store that lacks the steps up to a checkpoint. Groups without rollouts stand in for those that it lacks."""
    groups.discard_unfinished_steps(db, run_id)
    db.run("UPDATE groups SET pooled = 0 WHERE run_id = ? AND pooled", run_id)

    for places, is_owed in ((position.ahead, False), (position.behind, True)):
        for queued_for, place in places:
            changes = {"queued_for": queued_for, "position": place, "pooled": is_owed, "discarded": is_owed}
            db.update("groups", changes, group_id=groups.new_group(db, run_id, 0, "train", None))
