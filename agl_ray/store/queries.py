"""The queries behind the dashboard, `agl explain` and `agl export`."""

import json
import re
from typing import Any, Literal

from agl_ray.store import calls, lifecycle, outcomes, spans
from agl_ray.store.database import Database, Row, where
from agl_ray.traces.views import RolloutRow, RolloutView, as_list_item
from agl_ray.types import RolloutMode, RolloutStatus
from agl_ray.types.rollouts import STEP_KEYS

PAGE = 50
MOST_COUNTED = 10_000
_VIEWS_PER_PAGE, _TOKENS_PER_PAGE = 200, 100_000  # a page of views ends at whichever comes first

_TABLES = "rollouts LEFT JOIN groups USING (group_id)"
_LATEST = "(SELECT attempt_id FROM attempts WHERE rollout_id = rollouts.rollout_id ORDER BY sequence_id DESC LIMIT 1)"
_OF_LATEST = f"WHERE rollout_id = rollouts.rollout_id AND attempt_id = {_LATEST}"
# The span stands in for a reward that came after the rollout's end.
_REWARD = (
    "CASE WHEN status = 'succeeded' AND json_extract(judgement, '$.error') IS NULL THEN coalesce("
    "rollouts.reward, "
    f"(SELECT reward FROM spans {_OF_LATEST} AND reward NOT NULL ORDER BY sequence_id DESC LIMIT 1)) END"
)
_COLUMNS = (
    "rollouts.rowid AS place, rollout_id, group_id, run_id, step, rollouts.mode, status, trained_in, advantage, "
    f"{_REWARD} AS reward, input, start_time, end_time, discarded, stale_in, source"
)
_LIKE = "LIKE :text ESCAPE '!'"
_NOT_PROSE = "('role', 'id', 'tool_call_id', 'type')"
_OF_ROLLOUT = "WHERE rollout_id = rollouts.rollout_id"
_ADVANTAGE = "(SELECT avg(value) FROM json_each(advantage))"
TextPlace = Literal["task", "prompt", "reply", "error"]
SortKey = Literal["reward", "-reward", "advantage", "-advantage"]  # a minus puts the highest first


def _has_text(column: str, values: str = "1") -> str:
    """Whether a value in the column's JSON has the text. The first test is far quicker, and rules out most rows."""
    in_json = f"SELECT 1 FROM json_tree({column}) WHERE atom {_LIKE} AND {values}"
    return f"({column} LIKE :json ESCAPE '!' AND EXISTS ({in_json}))"


_IS_PROSE = f"coalesce(key, '') NOT IN {_NOT_PROSE}"
_TEXT_IN: dict[str, str] = {
    "task": _has_text("input"),
    "prompt": f"EXISTS (SELECT 1 FROM calls {_OF_ROLLOUT} AND {_has_text('messages', _IS_PROSE)})",
    "reply": f"EXISTS (SELECT 1 FROM calls {_OF_ROLLOUT} AND {_has_text('text')})",
    "error": f"EXISTS (SELECT 1 FROM attempts {_OF_ROLLOUT} AND json_extract(metadata, '$.error') {_LIKE})",
}


def list_runs(db: Database) -> list[str]:
    return [row["run_id"] for row in db.all("SELECT run_id FROM groups GROUP BY run_id ORDER BY min(rowid) DESC")]


def get_activity(db: Database) -> dict[str, Any]:
    """The count of all rollouts by status, and the most recently active workers."""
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
    source: str | None = None,
    text: str | None = None,
    text_in: TextPlace | None = None,
    sort: SortKey | None = None,
    before: int | None = None,
    skip: int = 0,
) -> dict[str, Any]:
    """A page of rollouts, by `sort` or else newest first. `next` has the arguments that lead to the next page."""
    conditions = {
        "run_id = ?": run_id,
        "group_id = ?": group_id,
        "step = ?": step,
        "rollouts.mode = ?": mode,
        "status = ?": status,
        "source = ?": source,
        f"{_REWARD} >= ?": min_reward,
        f"{_REWARD} <= ?": max_reward,
        "rollouts.rowid < ?": before,
    }
    match, values = where(conditions.items())
    if text:
        found = _TEXT_IN[text_in] if text_in else " OR ".join(["rollout_id = :plain", *_TEXT_IN.values()])
        forms = {":plain": text, ":text": _pattern(text), ":json": _pattern(json.dumps(text)[1:-1])}
        for name, form in forms.items():
            if name in found:
                found, values = found.replace(name, f"?{len(values) + 1}"), [*values, form]
        match += f" AND ({found})"
    order = "rollouts.rowid DESC"
    if sort:
        key = _REWARD if sort.endswith("reward") else _ADVANTAGE
        order = f"{key} {'DESC' if sort[0] == '-' else 'ASC'} NULLS LAST, {order}"
    # Unless few can match, it walks back from the newest, so that it can stop early.
    tables = _TABLES if group_id or step is not None else "rollouts NOT INDEXED LEFT JOIN groups USING (group_id)"
    sql = f"SELECT rollouts.rowid AS place FROM {tables} WHERE {match} ORDER BY {order}"
    places = [row["place"] for row in db.all(f"{sql} LIMIT {MOST_COUNTED} OFFSET {int(skip)}", *values)]
    onward = ({"skip": skip + PAGE} if sort else {"before": places[PAGE - 1]}) if places[PAGE:] else None
    reply = f"(SELECT text FROM calls {_OF_LATEST} AND received ORDER BY sequence_id DESC LIMIT 1)"
    sql = f"SELECT {_COLUMNS}, coalesce({reply}, 'null') AS text FROM {_TABLES} WHERE rollouts.rowid = ?"
    rows = [db.all(sql, place)[0] for place in places[:PAGE]]
    return {
        "rollouts": [as_list_item(_as_rollout_row(row), row["text"] or "") for row in rows],
        "count": len(places),
        "more": len(places) == MOST_COUNTED,
        "next": onward,
    }


def _pattern(text: str) -> str:
    return "%{}%".format(re.sub(r"[%_!]", r"!\g<0>", text))


def _as_rollout_row(row: Row) -> RolloutRow:
    return RolloutRow(task=row["input"], **{column: row[column] for column in row.keys() - {"input", "text"}})


def get_rollout_view(db: Database, rollout_id: str, *, with_spans: bool = True) -> RolloutView:
    """Raises UnknownIdError if there is no such rollout."""
    outcome = outcomes.read_outcome(db, rollout_id, lifecycle.rollout_status(db, rollout_id))
    (row,) = db.all(f"SELECT {_COLUMNS} FROM {_TABLES} WHERE rollout_id = ?", rollout_id)
    attempts = outcomes.read_attempts(db, rollout_id)
    latest = rollout_id, attempts[-1].attempt_id if attempts else ""
    stored = sorted(spans.stored_spans(db, *latest), key=lambda span: span.sequence_id) if with_spans else []
    notices = db.all("SELECT DISTINCT message AS notice FROM notices WHERE rollout_id = ? AND attempt_id = ?", *latest)
    records = calls.get_calls(db, *latest)
    said, reason = [each["notice"] for each in notices], outcomes.judges_reason(db, rollout_id)
    return RolloutView(_as_rollout_row(row), outcome, attempts, records, stored, said, reason)


def get_rollout_views(db: Database, run_id: str, after: str | None = None) -> list[RolloutView]:
    """The page of a run's rollouts that follows the rollout `after`, without their spans. Empty at the end."""
    start = db.value("SELECT rowid FROM rollouts WHERE rollout_id = ?", after) or 0
    sql = (
        "SELECT rollout_id FROM rollouts CROSS JOIN groups USING (group_id) "
        "WHERE run_id = ? AND rollouts.rowid > ? ORDER BY rollouts.rowid LIMIT ?"
    )
    views, tokens = [], 0
    for row in db.all(sql, run_id, start, _VIEWS_PER_PAGE):
        views.append(get_rollout_view(db, row["rollout_id"], with_spans=False))
        tokens += sum(len(record.call.prompt_ids) + len(record.call.output_ids) for record in views[-1].calls)
        if tokens > _TOKENS_PER_PAGE:
            break
    return views


def rollout_before_last(db: Database, run_id: str, count: int) -> str | None:
    """Where `get_rollout_views` must start, to give the newest `count` rollouts that succeeded or failed."""
    sql = (
        "SELECT rollout_id FROM rollouts CROSS JOIN groups USING (group_id) "
        "WHERE run_id = ? AND status IN ('succeeded', 'failed') ORDER BY rollouts.rowid DESC LIMIT 1 OFFSET ?"
    )
    return db.value(sql, run_id, count)


def find_same_task(db: Database, rollout_id: str) -> list[dict[str, Any]]:
    """For each step and mode in which the run met this rollout's task: the mean of its rewards, and a rollout.

    A failure counts as the lowest reward that the task has earned, and at most 0. A lost rollout is left out.
    """
    lifecycle.rollout_status(db, rollout_id)
    step_keys = ", ".join(f"'$.{key}'" for key in STEP_KEYS)
    task = f"CASE WHEN input LIKE '{{%' THEN json_remove(input, {step_keys}) ELSE input END"
    own = f"(SELECT {task}, run_id FROM {_TABLES} WHERE rollout_id = ?1)"
    is_lost = f"status = 'failed' AND (SELECT coalesce(ending, 'lost') FROM attempts {_OF_LATEST}) = 'lost'"
    ended = (
        f"SELECT rollouts.rowid AS place, rollout_id, step, rollouts.mode, {_REWARD} AS reward, {is_lost} AS is_lost "
        f"FROM {_TABLES} WHERE ({task}, run_id) IS {own} AND status IN ('succeeded', 'failed') AND discarded IS NOT 1"
    )
    counted = "CASE WHEN NOT is_lost THEN coalesce(reward, (SELECT min(0, coalesce(min(reward), 0)) FROM ended)) END"
    return db.all(
        f"WITH ended AS ({ended}) SELECT step, mode, count(*) AS count, avg({counted}) AS mean, min(place) AS place, "
        "rollout_id FROM ended GROUP BY coalesce(step, place), mode ORDER BY step, place LIMIT 1000",
        rollout_id,
    )
