"""A run's rollouts, a page at a time, as `agl export` writes them."""

from collections.abc import Iterator
from typing import Any

from agl_ray.store import calls, lifecycle, outcomes
from agl_ray.store.database import Database, Row
from agl_ray.types.calls import CallRecord
from agl_ray.types.training import Outcome, Turn

_PAGE, _PAGE_TOKENS = 200, 100_000  # a page ends at whichever comes first


def export_rollouts(db: Database, run_id: str, after: str | None = None) -> list[dict[str, Any]]:
    """With their tokens, after the rollout `after`. Empty at the end."""
    lines = []
    for row, outcome, records in _page(db, run_id, after):
        turns = {turn.sequence_id: turn for turn in outcome.turns}
        exported = [_exported(record, turns.get(record.sequence_id)) for record in records]
        lines.append(_summary(row, outcome) | {"calls": exported})
    return lines


def export_chats(db: Database, run_id: str, after: str | None = None) -> list[dict[str, Any]]:
    """The same rollouts with their conversations: each call to train on that no later one continues."""
    lines = []
    for row, outcome, records in _page(db, run_id, after):
        trained = {turn.sequence_id for turn in outcome.turns}
        chats: list[dict[str, Any]] = []
        for record in (record for record in records if record.sequence_id in trained):
            chats = [chat for chat in chats if chat["messages"] != record.messages[: len(chat["messages"])]]
            messages, tools = [*record.messages, record.answer], [tool.as_openai() for tool in record.tools]
            chats.append({"version": record.call.version, "messages": messages, "tools": tools})
        lines.append(_summary(row, outcome) | {"chats": chats})
    return lines


def rollout_before_last(db: Database, run_id: str, count: int) -> str | None:
    """What `export_rollouts` must start after, to give the newest `count` that have succeeded or failed."""
    sql = (
        "SELECT rollout_id FROM rollouts CROSS JOIN groups USING (group_id) "
        "WHERE run_id = ? AND status IN ('succeeded', 'failed') ORDER BY rollouts.rowid DESC LIMIT 1 OFFSET ?"
    )
    return db.value(sql, run_id, count)


def _page(db: Database, run_id: str, after: str | None) -> Iterator[tuple[Row, Outcome, list[CallRecord]]]:
    start = db.value("SELECT rowid FROM rollouts WHERE rollout_id = ?", after) or 0
    sql = (
        "SELECT rollouts.* FROM rollouts CROSS JOIN groups USING (group_id) "
        "WHERE run_id = ? AND rollouts.rowid > ? ORDER BY rollouts.rowid LIMIT ?"
    )
    tokens = 0
    for row in db.all(sql, run_id, start, _PAGE):
        attempt = lifecycle.latest_attempt(db, name := row["rollout_id"])
        records = calls.get_calls(db, name, attempt.attempt_id) if attempt else []
        yield row, outcomes.outcome_of(db, name, row["status"]), records
        tokens += sum(len(record.call.prompt_ids) + len(record.call.output_ids) for record in records)
        if tokens > _PAGE_TOKENS:
            return


def _summary(row: Row, outcome: Outcome) -> dict[str, Any]:
    return {
        **{name: row[name] for name in ("rollout_id", "group_id", "mode", "status")},
        "task": row["input"],
        "reward": outcome.reward,
        "step": row["trained_in"],
        "attempts": outcome.attempts,
        "error": outcome.error,
        "ending": outcome.ending if row["status"] in ("succeeded", "failed") else None,
    }


def _exported(record: CallRecord, turn: Turn | None) -> dict[str, Any]:
    return {
        "prompt_ids": record.call.prompt_ids.tolist(),
        "output_ids": record.call.output_ids.tolist(),
        "logprobs": record.call.logprobs.tolist(),
        "version": record.call.version,
        "text": record.text,
        "temperature": record.call.temperature,
        "finish_reason": record.call.finish_reason,
        "grammar": record.call.grammar,
        "excluded": turn is None,
        "reward": turn and turn.reward,
        "reward_parts": turn.parts if turn else {},
        "train_prompt_ids": None if record.train_prompt_ids is None else record.train_prompt_ids.tolist(),
    }
