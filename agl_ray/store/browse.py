"""What people look at: lists of rollouts, one of them in full, and the newest groups of a run."""

import json
import re
from typing import Any

from agl_ray.store import calls, lifecycle, outcomes, spans
from agl_ray.store.database import Database, Row
from agl_ray.traces import chat_spans
from agl_ray.traces.rewards import get_reward_value
from agl_ray.types import RolloutMode, RolloutStatus, Span
from agl_ray.types.calls import CallRecord, Message
from agl_ray.types.training import Group, Turn

PAGE = 50
MOST_COUNTED = 10_000
_PREVIEW = 200  # characters
_ONE_BATCH_S = 5  # a batch's rollouts are queued within this

_SOURCE = "rollouts LEFT JOIN groups USING (group_id)"
_LATEST = "(SELECT attempt_id FROM attempts WHERE rollout_id = rollouts.rollout_id ORDER BY sequence_id DESC LIMIT 1)"
_OF_LATEST = f"WHERE rollout_id = rollouts.rollout_id AND attempt_id = {_LATEST}"
# The span stands in for a reward that came after the rollout's end, or before the store had the column.
_REWARD = (
    "CASE status WHEN 'succeeded' THEN coalesce(rollouts.reward, "
    f"(SELECT reward FROM spans {_OF_LATEST} AND reward NOT NULL ORDER BY sequence_id DESC LIMIT 1)) END"
)
_COLUMNS = (
    "rollouts.rowid AS place, rollout_id, group_id, run_id, step, rollouts.mode, status, trained_in, advantage, "
    f"{_REWARD} AS reward, input, start_time, end_time, discarded, stale_in"
)
_HAS_TEXT = (
    "(instr(rollout_id, :plain) OR input LIKE :text ESCAPE '!' OR EXISTS (SELECT 1 FROM calls WHERE rollout_id = "
    "rollouts.rollout_id AND (text LIKE :text ESCAPE '!' OR messages LIKE :text ESCAPE '!')) OR EXISTS (SELECT 1 FROM "
    "attempts WHERE rollout_id = rollouts.rollout_id AND status != 'succeeded' AND metadata LIKE :text ESCAPE '!'))"
)


def list_runs(db: Database) -> list[str]:
    return [row["run_id"] for row in db.all("SELECT run_id FROM groups GROUP BY run_id ORDER BY min(rowid) DESC")]


def get_activity(db: Database) -> dict[str, Any]:
    """Of the whole store: its rollouts by status, and the workers that it heard from last."""
    counts = db.all("SELECT status, count(*) AS count FROM rollouts GROUP BY status")
    workers = db.all(
        "SELECT worker_id, status, max(coalesce(last_heartbeat_time, 0), coalesce(last_dequeue_time, 0), "
        f"coalesce(last_busy_time, 0)) AS heard FROM workers ORDER BY heard DESC LIMIT {PAGE}"
    )
    return {"rollouts": {row["status"]: row["count"] for row in counts}, "workers": workers}


def find_rollouts(
    db: Database,
    run_id: str | None = None,
    *,
    group_id: str | None = None,
    step: int | None = None,
    mode: RolloutMode | None = None,
    status: RolloutStatus | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    text: str | None = None,
    before: int | None = None,
) -> dict[str, Any]:
    """A page, newest first. The next begins `before` its `older`. `count` is of this page and those after it."""
    conditions = {
        "run_id = ?": run_id,
        "group_id = ?": group_id,
        "step = ?": step,
        "rollouts.mode = ?": mode,
        "status = ?": status,
        f"{_REWARD} >= ?": min_reward,
        f"{_REWARD} <= ?": max_reward,
        "rollouts.rowid < ?": before,
    }
    active = {condition: value for condition, value in conditions.items() if value is not None}
    where, values = " AND ".join(active) or "true", list(active.values())
    if text:  # texts are stored as JSON
        where += " AND " + _HAS_TEXT.replace(":plain", f"?{len(values) + 1}").replace(":text", f"?{len(values) + 2}")
        values += [text, "%{}%".format(re.sub(r"[%_!]", r"!\g<0>", json.dumps(text)[1:-1]))]
    # Unless few can match, it walks back from the newest, so that it can stop early.
    source = _SOURCE if group_id or step is not None else "rollouts NOT INDEXED LEFT JOIN groups USING (group_id)"
    sql = (
        f"SELECT rollouts.rowid AS place FROM {source} WHERE {where} ORDER BY rollouts.rowid DESC LIMIT {MOST_COUNTED}"
    )
    places = [row["place"] for row in db.all(sql, *values)]
    reply = f"(SELECT text FROM calls {_OF_LATEST} AND received ORDER BY sequence_id DESC LIMIT 1)"
    sql = f"SELECT {_COLUMNS}, coalesce({reply}, 'null') AS text FROM {_SOURCE} WHERE rollouts.rowid = ?"
    return {
        "rollouts": [_listed(db.all(sql, place)[0]) for place in places[:PAGE]],
        "count": len(places),
        "more": len(places) == MOST_COUNTED,
        "older": places[PAGE - 1] if places[PAGE:] else None,
    }


def _listed(row: Row) -> Row:
    task, reply = _as_text(row.pop("input")), row.pop("text") or ""
    return row | {"task": _preview(task), "reply": _preview(reply)}


def _as_text(task: Any) -> str:
    return task if isinstance(task, str) else json.dumps(task, ensure_ascii=False)


def _preview(text: str) -> str:
    return text[:_PREVIEW] + "…" * (len(text) > _PREVIEW)


def get_episode(db: Database, rollout_id: str) -> dict[str, Any]:
    """A rollout in full. Its `calls` and `spans` are those of its last attempt."""
    outcome = outcomes.outcome_of(db, rollout_id, lifecycle.rollout_status(db, rollout_id))
    (row,) = db.all(f"SELECT {_COLUMNS} FROM {_SOURCE} WHERE rollout_id = ?", rollout_id)
    attempts = db.all("SELECT * FROM attempts WHERE rollout_id = ? ORDER BY sequence_id", rollout_id)
    latest = rollout_id, attempts[-1]["attempt_id"] if attempts else ""
    stored = sorted(spans.stored_spans(db, *latest), key=lambda span: span.sequence_id)
    turns = {turn.sequence_id: turn for turn in outcome.turns}
    shown = [_own_call(record, turns.get(record.sequence_id)) for record in calls.get_calls(db, *latest)]
    shown += [_foreign_call(span) for span in stored if chat_spans.is_call(span)]
    notices = db.all("SELECT DISTINCT message AS notice FROM notices WHERE rollout_id = ? AND attempt_id = ?", *latest)
    task = _as_text(row.pop("input"))
    return row | {
        "task": task,
        "reward": outcome.reward,
        "ending": outcome.ending if row["status"] in ("succeeded", "failed") else None,
        "error": outcome.error if row["status"] in lifecycle.FINISHED else None,
        "attempts": [
            {key: each[key] for key in ("status", "worker_id")} | {"error": (each["metadata"] or {}).get("error")}
            for each in attempts
        ],
        "calls": _without_repeats(sorted(shown, key=lambda call: call["sequence_id"])),
        "spans": [span.model_dump() | {"reward": get_reward_value(span)} for span in stored],
        "notices": [each["notice"] for each in notices],
    }


def _own_call(record: CallRecord, turn: Turn | None) -> dict[str, Any]:
    call = record.call
    return {
        **{name: getattr(record, name) for name in ("sequence_id", "messages", "answer", "forked")},
        **{name: getattr(call, name) for name in ("version", "finish_reason")},
        "tools": [tool.name for tool in record.tools],
        "prompt_tokens": len(call.prompt_ids),
        "ids": call.output_ids.tolist(),
        "logprobs": call.logprobs.tolist(),
        "trained": turn is not None,
        "reward": turn and turn.reward,
        "parts": turn.parts if turn else {},
    }


def _foreign_call(span: Span) -> dict[str, Any]:
    """One that only a tracer or a hosted model's proxy saw. It has no tokens."""
    answers = chat_spans.read_messages(span.attributes, "gen_ai.completion") or [{"role": "assistant", "content": ""}]
    messages = chat_spans.read_messages(span.attributes, "gen_ai.prompt")
    return {"sequence_id": span.sequence_id, "messages": messages, "answer": answers[0], "trained": False}


def _without_repeats(shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each call keeps the messages that the one before it lacks. `kept` counts the rest."""
    earlier: list[Message] = []
    for call in shown:
        messages = call["messages"]
        kept = calls.count_shared(earlier, messages)
        call |= {"messages": messages[kept:], "kept": kept, "continues": kept == len(earlier)}
        earlier = [*messages, call["answer"]]
    return shown


def find_same_task(db: Database, rollout_id: str) -> list[dict[str, Any]]:
    """For each step and mode in which the run met this rollout's task: the mean of its rewards, and a rollout.

    A failure counts as the lowest reward that the task has earned, and at most 0. A lost rollout is left out.
    """
    lifecycle.rollout_status(db, rollout_id)
    task = (
        "CASE WHEN input LIKE '{%' THEN json_remove(input, '$.global_steps', '$.train_mode') ELSE input END"  # EMPO2's
    )
    own = f"(SELECT {task}, run_id FROM {_SOURCE} WHERE rollout_id = ?1)"
    is_lost = f"status = 'failed' AND (SELECT coalesce(ending, 'lost') FROM attempts {_OF_LATEST}) = 'lost'"
    ended = (
        f"SELECT rollouts.rowid AS place, rollout_id, step, rollouts.mode, {_REWARD} AS reward, {is_lost} AS is_lost "
        f"FROM {_SOURCE} WHERE ({task}, run_id) IS {own} AND status IN ('succeeded', 'failed') AND discarded IS NOT 1"
    )
    counted = "CASE WHEN NOT is_lost THEN coalesce(reward, (SELECT min(0, coalesce(min(reward), 0)) FROM ended)) END"
    return db.all(
        f"WITH ended AS ({ended}) SELECT step, mode, count(*) AS count, avg({counted}) AS mean, min(place) AS place, "
        "rollout_id FROM ended GROUP BY coalesce(step, place), mode ORDER BY step, place LIMIT 1000",
        rollout_id,
    )


def get_recent_groups(db: Database, run_id: str, mode: RolloutMode, rollouts: int) -> list[Group]:
    """The newest that have ended, oldest first, with about so many rollouts.

    Discarded ones count only if they are the run's last batch, at which it gave up.
    """
    source = "groups JOIN rollouts USING (group_id) WHERE run_id = ?1 AND groups.mode = ?2"
    last = "SELECT max(start_time) FROM rollouts WHERE group_id = (SELECT group_id FROM groups WHERE run_id = ?1 "
    last += "ORDER BY rowid DESC LIMIT 1)"
    newest = db.all(
        f"SELECT group_id, step, count(*) AS size FROM {source} AND (NOT discarded OR start_time > ({last}) - ?3) "
        "GROUP BY groups.rowid HAVING min(status IN ('succeeded', 'failed')) ORDER BY groups.rowid DESC LIMIT ?4",
        *(run_id, mode, _ONE_BATCH_S, rollouts),
    )
    groups: list[Group] = []
    for group in newest:
        if rollouts <= 0:
            break
        members = db.all("SELECT rollout_id, status FROM rollouts WHERE group_id = ? ORDER BY rowid", group["group_id"])
        groups.append(Group(group["group_id"], [outcomes.outcome_of(db, **each) for each in members], group["step"]))
        rollouts -= group["size"]
    return groups[::-1]
