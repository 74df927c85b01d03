"""Reads what a rollout recorded, for `traces.outcomes` to interpret."""

import functools
from collections.abc import Sequence

from agl_ray.store import calls, endings, images, lifecycle, spans
from agl_ray.store.database import Database, Row
from agl_ray.traces.chat_spans import bare_span
from agl_ray.traces.outcomes import AttemptSummary, AttemptTrace, CallSummary, outcome_of, select_calls
from agl_ray.traces.rewards import with_judges_score, with_weighted_parts
from agl_ray.types import RolloutStatus
from agl_ray.types.training import Outcome, Trajectory


def get_trajectories(db: Database, rollout_ids: Sequence[str]) -> dict[str, Trajectory]:
    """The calls to train on, from each rollout's latest attempt."""
    trajectories, read_image = {}, functools.cache(lambda image_id: images.read_image(db, image_id))
    for rollout_id in rollout_ids:
        attempt = rollout_id, lifecycle.find_attempt(db, rollout_id, "latest").attempt_id
        trained = {call.span.sequence_id for call in select_calls(_read_trace(db, *attempt))[0]}
        trajectories[rollout_id] = trajectory = calls.read_trajectory(db, *attempt, trained)
        for call in trajectory.calls:
            trajectory.images.update({each: read_image(each) for each in images.image_ids_in(call.prompt_ids)})
    return trajectories


def keep_reward(db: Database, rollout_id: str, attempt_id: str) -> None:
    """Copies a successful attempt's total to its rollout. A single reward is the total, whichever call it is for."""
    sql = "SELECT reward FROM spans WHERE rollout_id = ? AND attempt_id = ? AND reward NOT NULL LIMIT 2"
    if given := db.all(sql, rollout_id, attempt_id):
        is_plain = len(given) == 1 and not _group_settings(db, rollout_id)["reward_weights"]
        reward = given[0]["reward"] if is_plain else read_outcome(db, rollout_id, "succeeded").reward
        db.update("rollouts", {"reward": reward}, rollout_id=rollout_id)


def read_attempts(db: Database, rollout_id: str) -> list[AttemptSummary]:
    columns = "attempt_id, status, ending, worker_id, metadata"
    rows = db.all(f"SELECT {columns} FROM attempts WHERE rollout_id = ? ORDER BY sequence_id", rollout_id)
    errors = [(row.pop("metadata") or {}).get("error") for row in rows]
    return [AttemptSummary(**row, error=error) for row, error in zip(rows, errors, strict=True)]


def read_outcome(db: Database, rollout_id: str, status: RolloutStatus) -> Outcome:
    attempts = read_attempts(db, rollout_id)
    latest = rollout_id, attempts[-1].attempt_id if attempts else ""
    replies, too_long = endings.count_replies(db, *latest), endings.overflowed(db, *latest)
    return outcome_of(rollout_id, status, attempts, _read_trace(db, *latest), replies, too_long)


def _read_trace(db: Database, rollout_id: str, attempt_id: str) -> AttemptTrace:
    rows = db.all(
        "SELECT sequence_id, start_time, end_time, traced_as, version, finish_reason, forked, role, in_judge, agent, "
        "temperature, shared_ids + length(new_ids) / 4 AS prompt_tokens, length(output_ids) / 4 AS sampled_tokens, "
        "json_extract(messages, '$[#-1].content') AS last_message "
        "FROM calls WHERE rollout_id = ? AND attempt_id = ? AND received ORDER BY sequence_id",
        *(rollout_id, attempt_id),
    )
    group = _group_settings(db, rollout_id)
    stored = sorted(spans.stored_spans(db, rollout_id, attempt_id), key=lambda span: span.sequence_id)
    summaries, judgement = [_summarise(db, rollout_id, attempt_id, row) for row in rows], group["judgement"] or {}
    if weights := group["reward_weights"]:
        stored = [with_weighted_parts(span, weights) for span in stored]
    if (score := judgement.get("scores", {}).get(rollout_id)) is not None:
        *stored, judged = with_judges_score(stored, rollout_id, attempt_id, score)
        stored.append(with_weighted_parts(judged, weights) if weights and "judge" in weights else judged)
    return AttemptTrace(stored, summaries, group["agent_match"], judgement.get("error"))


def judges_reason(db: Database, rollout_id: str) -> str | None:
    return (_group_settings(db, rollout_id)["judgement"] or {}).get("reasons", {}).get(rollout_id)


def _group_settings(db: Database, rollout_id: str) -> Row:
    columns = "agent_match", "reward_weights", "judgement"
    sql = f"SELECT {', '.join(columns)} FROM rollouts JOIN groups USING (group_id) WHERE rollout_id = ?"
    return db.one(sql, rollout_id) or dict.fromkeys(columns)


def _summarise(db: Database, rollout_id: str, attempt_id: str, row: Row) -> CallSummary:
    call, last_message = (rollout_id, attempt_id, row["sequence_id"]), row["last_message"]
    if last_message is None:  # a call that repeats an earlier one stores no message of its own
        *asked, _ = calls.get_call_messages(db, *call)
        last_message = asked[-1].get("content") if asked else ""
    return CallSummary(
        span=bare_span(*call, row["start_time"], row["end_time"], row["traced_as"]),
        origin=calls.origin_of(row),
        version=row["version"],
        temperature=row["temperature"],
        truncated=row["finish_reason"] == "length",
        forked=bool(row["forked"]),
        prompt_tokens=row["prompt_tokens"],
        sampled_tokens=row["sampled_tokens"],
        last_message=last_message,
    )
