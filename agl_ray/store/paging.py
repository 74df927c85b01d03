"""Filters, sorting and pages, for every query."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from agl_ray.store.database import Database, Row
from agl_ray.types import PaginatedResult

T = TypeVar("T")
FilterLogic = Literal["and", "or"]
Filter = tuple[str, Any]  # an SQL condition with one placeholder, and its value; None turns the filter off


class Page(TypedDict, total=False):
    sort_by: str | None
    sort_order: Literal["asc", "desc"]
    limit: int  # -1 is all
    offset: int


def one_of(column: str, values: Sequence[str] | None) -> Filter:
    return f"{column} IN (SELECT value FROM json_each(?))", None if values is None else json.dumps(list(values))


def contains(column: str, text: str | None) -> Filter:
    return f"instr({column}, ?) > 0", text


def equals(column: str, value: str | None) -> Filter:
    return f"{column} = ?", value


def check_logic(logic: FilterLogic) -> FilterLogic:
    if logic not in ("and", "or"):
        raise ValueError(f"filter_logic must be 'and' or 'or', not {logic!r}.")
    return logic


def read_page(page: Page, fields: Collection[str]) -> tuple[str | None, bool, int, int]:
    """The checked sort field, whether it descends, the limit and the offset."""
    if unknown := set(page) - set(Page.__annotations__):
        raise TypeError(f"Unexpected argument {unknown.pop()!r}.")
    sort_by, order = page.get("sort_by"), page.get("sort_order", "asc")
    limit, offset = page.get("limit", -1), page.get("offset", 0)
    if sort_by is not None and sort_by not in fields:
        raise ValueError(f"sort_by must be one of {', '.join(fields)}, not {sort_by!r}.")
    if order not in ("asc", "desc"):
        raise ValueError(f"sort_order must be 'asc' or 'desc', not {order!r}.")
    if not (-1 <= limit < 2**62 and 0 <= offset < 2**62):
        raise ValueError(f"limit must be -1 or more, offset 0 or more, and both below 2**62; got {limit} and {offset}.")
    return sort_by, order == "desc", limit, offset


def query_table(
    db: Database,
    table: str,
    fields: Collection[str],
    build: Callable[[Row], T],
    filters: Sequence[Filter],
    logic: FilterLogic,
    page: Page,
) -> PaginatedResult[T]:
    sort_by, descending, limit, offset = read_page(page, fields)
    active = {condition: value for condition, value in filters if value is not None}
    source = f"FROM {table} WHERE {f' {check_logic(logic)} '.join(active) or 'true'}"
    order = f"{sort_by or 'rowid'} {'DESC' if descending else 'ASC'}, rowid"
    rows = db.all(f"SELECT * {source} ORDER BY {order} LIMIT ? OFFSET ?", *active.values(), limit, offset)
    total = db.value(f"SELECT count(*) {source}", *active.values())
    return PaginatedResult([build(row) for row in rows], limit, offset, total)
