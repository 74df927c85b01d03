"""How a rollout ended, and which of its calls are trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from agl_ray.store import calls, endings, lifecycle, spans
from agl_ray.store.database import Database, Row
from agl_ray.traces import chat_spans
from agl_ray.traces.chat_spans import is_call
from agl_ray.traces.reward_placement import place_rewards
from agl_ray.traces.rewards import TIPS, find_reward_spans
from agl_ray.traces.tree import SpanTree, rewards_in_sequence
from agl_ray.types import Span
from agl_ray.types.calls import Call, CallRecord
from agl_ray.types.statuses import Ending
from agl_ray.types.training import Outcome, Tips, Trajectory

_TIPS = TypeAdapter(Tips)
_SILENT_ENDINGS = {
    "timeout": "The attempt ran past rollout.timeout_s.",
    "unresponsive": "Whatever ran the attempt died or stopped responding.",
}


def get_trajectories(db: Database, rollout_ids: Sequence[str]) -> dict[str, Trajectory]:
    """The calls to train on, of each rollout's latest attempt."""
    trajectories = {}
    for rollout_id in rollout_ids:
        attempt = rollout_id, lifecycle.find_attempt(db, rollout_id, "latest").attempt_id
        trained = _trained_sequence_ids(db, *attempt)
        kept = [_as_trained(record) for record in calls.get_calls(db, *attempt) if record.sequence_id in trained]
        trajectories[rollout_id] = Trajectory(rollout_id, kept)
    return trajectories


def _as_trained(record: CallRecord) -> Call:
    ids = record.train_prompt_ids
    return record.call if ids is None else replace(record.call, prompt_ids=ids, off_policy=True)


def _trained_sequence_ids(db: Database, rollout_id: str, attempt_id: str) -> set[int]:
    stored, rows = spans.stored_spans(db, rollout_id, attempt_id), _call_rows(db, rollout_id, attempt_id)
    return {span.sequence_id for span in _trained_calls(db, rollout_id, attempt_id, stored, rows)[0]}


def keep_reward(db: Database, rollout_id: str, attempt_id: str) -> None:
    """Of an attempt that succeeds. A lone reward is the total, which spares the work of placing it."""
    sql = "SELECT reward FROM spans WHERE rollout_id = ? AND attempt_id = ? AND reward NOT NULL LIMIT 2"
    if given := db.all(sql, rollout_id, attempt_id):
        reward = outcome_of(db, rollout_id, "succeeded").reward if given[1:] else given[0]["reward"]
        db.update("rollouts", {"reward": reward}, rollout_id=rollout_id)


def outcome_of(db: Database, rollout_id: str, status: Any) -> Outcome:
    sql = "SELECT attempt_id, status, ending, metadata FROM attempts WHERE rollout_id = ? ORDER BY sequence_id"
    attempts = db.all(sql, rollout_id)
    latest = rollout_id, attempts[-1]["attempt_id"] if attempts else ""
    stored = sorted(spans.stored_spans(db, *latest), key=lambda span: span.sequence_id)
    rows = _call_rows(db, *latest)
    trained, others, tree = _trained_calls(db, *latest, stored, rows)
    placed = place_rewards(trained, others, stored, tree, _last_texts(db, *latest, rows))
    reward = placed.total if status == "succeeded" else None

    def total(column: str) -> int:
        return sum(rows[span.sequence_id][column] for span in trained)

    return Outcome(
        rollout_id=rollout_id,
        status=status,
        ending=_ending(status, reward, attempts),
        reward=reward,
        error=None if reward is not None else _why_no_reward(status, attempts),
        attempts=len(attempts),
        replies=endings.count_replies(db, *latest),
        rewards_emitted=len(find_reward_spans(stored)),
        summed_reward=sum(filter(None, rewards_in_sequence(trained, stored, others))),
        calls=len(trained),
        excluded_calls=len(rows) - len(trained),
        external_calls=sum(map(is_call, stored)),
        **{name: total(name) for name in ("truncated_calls", "forked_calls", "prompt_tokens", "sampled_tokens")},
        oldest_version=min((rows[span.sequence_id]["version"] for span in trained), default=None),
        turns=placed.turns,
        closing_reward=placed.closing,
        unplaced_rewards=placed.unplaced,
        tips=_tips(stored),
        too_long=endings.overflowed(db, *latest),
        parts=placed.parts,
        temperature=rows[trained[-1].sequence_id]["temperature"] if trained else None,
    )


def _last_texts(db: Database, rollout_id: str, attempt_id: str, rows: dict[int, Row]) -> dict[int, str]:
    """The last message of each call. One that repeats an earlier call stores none of its own."""
    texts = {number: row["last_text"] for number, row in rows.items()}
    for number in [number for number, text in texts.items() if text is None]:
        *asked, _ = calls.get_call_messages(db, rollout_id, attempt_id, number)
        texts[number] = asked[-1].get("content") if asked else ""
    return texts


def _tips(stored: list[Span]) -> Tips | None:
    written = [str(span.attributes[TIPS]) for span in stored if TIPS in span.attributes]
    try:
        return _TIPS.validate_json(written[-1]) if written else None
    except ValueError:  # counted among the episodes that left none
        return None


def _call_rows(db: Database, rollout_id: str, attempt_id: str) -> dict[int, Row]:
    rows = db.all(
        "SELECT sequence_id, start_time, end_time, traced_as, version, finish_reason = 'length' AS truncated_calls, "
        "forked AS forked_calls, shared_ids + length(new_ids) / 4 AS prompt_tokens, "
        "role, in_judge, agent, temperature, json_extract(messages, '$[#-1].content') AS last_text, "
        "length(output_ids) / 4 AS sampled_tokens FROM calls WHERE rollout_id = ? AND attempt_id = ? AND received",
        rollout_id,
        attempt_id,
    )
    return {row["sequence_id"]: row for row in rows}


def _trained_calls(
    db: Database, rollout_id: str, attempt_id: str, stored: list[Span], rows: dict[int, Row]
) -> tuple[list[Span], list[Span], SpanTree]:
    """Those of the agents that the group's `agent_match` names, and those of the others. A judge's are in neither."""
    pattern = db.value("SELECT agent_match FROM rollouts JOIN groups USING (group_id) WHERE rollout_id = ?", rollout_id)
    recorded = [
        chat_spans.bare_span(rollout_id, attempt_id, number, row["start_time"], row["end_time"], row["traced_as"])
        for number, row in sorted(rows.items())
    ]
    tree = SpanTree([*stored, *recorded])
    trained: list[Span] = []
    others: list[Span] = []
    for span in recorded:
        origin = calls.origin_of(rows[span.sequence_id])
        if origin.is_side_call or (origin.in_judge is None and tree.is_judge(span)):
            continue
        if origin.agent is None:
            is_matched = tree.matching_agent(span, pattern) is not None
        else:
            is_matched = not origin.is_of_other_agent(pattern)
        (trained if is_matched else others).append(span)
    return trained, others, tree


def _ending(status: str, reward: float | None, attempts: list[Row]) -> Ending:
    if status == "succeeded":
        return "no_reward" if reward is None else "finished"
    return (attempts[-1]["ending"] if status == "failed" and attempts else None) or "lost"


def _why_no_reward(status: str, attempts: list[Row]) -> str:
    if status == "succeeded":
        return "The agent gave no reward. Return a number, or call agl.emit_reward."
    if status == "failed" and attempts:
        last = attempts[-1]
        error = (last["metadata"] or {}).get("error")
        return str(error or _SILENT_ENDINGS.get(last["status"], "The attempt failed."))
    return f"The rollout is {status}."
