"""Spans: writing them, and reading them back together with the calls."""

from collections.abc import Sequence
from typing import Unpack

from agl_ray.store import calls, lifecycle
from agl_ray.store.database import Database, FilterLogic, Page, check_logic, read_page
from agl_ray.traces import chat_spans
from agl_ray.traces.rewards import get_reward_value
from agl_ray.types import PaginatedResult, Span
from agl_ray.types.spans import AnySpan

_SORT_FIELDS = [
    "sequence_id", "start_time", "end_time", "name", "rollout_id", "attempt_id", "trace_id", "span_id", "parent_id"
]  # fmt: skip


def add_span(db: Database, span: Span) -> Span | None:
    """Stores a span, which is also a heartbeat of its attempt. A duplicate is dropped, and gives None."""
    attempt = lifecycle.find_attempt(db, span.rollout_id, span.attempt_id)
    span = span.model_copy(update={"attempt_id": attempt.attempt_id})
    keys = span.model_dump(include={"rollout_id", "attempt_id", "span_id", "sequence_id"})
    row = keys | {"reward": get_reward_value(span), "span": span.model_dump()}
    sql = "UPDATE rollouts SET last_sequence_id = max(last_sequence_id, ?) WHERE rollout_id = ?"
    db.run(sql, span.sequence_id, span.rollout_id)
    if not db.insert("spans", row, skip_duplicate=True):
        return None
    lifecycle.record_heartbeat(db, attempt)
    return span


def add_many_spans(db: Database, spans: Sequence[Span]) -> list[Span]:
    return [stored for span in spans if (stored := add_span(db, span))]


def append_spans(db: Database, rollout_id: str, attempt_id: str, spans: Sequence[AnySpan]) -> list[int]:
    """Stores spans after all that the attempt has, whatever ids they carry. Returns their sequence ids."""
    sequence_ids = []
    for span in spans:
        whole = span if isinstance(span, Span) else Span.from_core_fields(span)
        sequence_id = get_next_span_sequence_id(db, rollout_id, attempt_id)
        place = {"rollout_id": rollout_id, "attempt_id": attempt_id, "sequence_id": sequence_id}
        add_span(db, whole.model_copy(update=place))
        sequence_ids.append(sequence_id)
    return sequence_ids


def get_next_span_sequence_id(db: Database, rollout_id: str, attempt_id: str) -> int:
    """Sequence ids count from 1 through all the attempts of a rollout."""
    lifecycle.find_attempt(db, rollout_id, attempt_id)
    return calls.next_sequence_id(db, rollout_id)


def get_many_span_sequence_ids(db: Database, rollout_attempt_ids: Sequence[tuple[str, str]]) -> list[int]:
    return [get_next_span_sequence_id(db, *ids) for ids in rollout_attempt_ids]


def query_spans(
    db: Database,
    rollout_id: str,
    attempt_id: str | None = None,
    *,
    trace_id: str | None = None,
    trace_id_contains: str | None = None,
    span_id: str | None = None,
    span_id_contains: str | None = None,
    parent_id: str | None = None,
    parent_id_contains: str | None = None,
    name: str | None = None,
    name_contains: str | None = None,
    filter_logic: FilterLogic = "and",
    **page: Unpack[Page],
) -> PaginatedResult[Span]:
    """The spans of one attempt, of the "latest", or of all. Each model call is shown as one."""
    sort_by, descending, limit, offset = read_page(page, _SORT_FIELDS)
    combine = all if check_logic(filter_logic) == "and" else any
    exact = {"trace_id": trace_id, "span_id": span_id, "parent_id": parent_id, "name": name}
    partial = dict(zip(exact, (trace_id_contains, span_id_contains, parent_id_contains, name_contains), strict=True))

    def matches(span: Span) -> bool:
        results = [getattr(span, field) == value for field, value in exact.items() if value is not None]
        results += [text in (getattr(span, field) or "") for field, text in partial.items() if text is not None]
        return not results or combine(results)

    def order(span: Span) -> tuple[bool, object]:
        value = getattr(span, sort_by or "sequence_id")
        return value is not None, value

    found = sorted(filter(matches, _read_spans(db, rollout_id, attempt_id)), key=order, reverse=descending)
    return PaginatedResult(found[offset : None if limit == -1 else offset + limit], limit, offset, len(found))


def _read_spans(db: Database, rollout_id: str, attempt_id: str | None) -> list[Span]:
    rows = db.all("SELECT attempt_id FROM attempts WHERE rollout_id = ? ORDER BY sequence_id", rollout_id)
    attempt_ids = [row["attempt_id"] for row in rows]
    if attempt_id is not None:
        attempt_ids = attempt_ids[-1:] if attempt_id == "latest" else [attempt_id]
    spans: list[Span] = []
    for each in attempt_ids:
        spans += stored_spans(db, rollout_id, each)
        spans += [chat_spans.as_span(rollout_id, each, record) for record in calls.get_calls(db, rollout_id, each)]
    return spans


def stored_spans(db: Database, rollout_id: str, attempt_id: str) -> list[Span]:
    """An attempt's spans, without its calls."""
    sql = "SELECT span FROM spans WHERE rollout_id = ? AND attempt_id = ? ORDER BY rowid"
    return [Span(**row["span"]) for row in db.all(sql, rollout_id, attempt_id)]
