"""The SQLite connection: opening a store file, transactions, and reading and writing rows, with filters and pages."""

import json
import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from pydantic import BaseModel

from agl_ray.store.schema import APPLICATION_ID, COLUMNS_WITH_IMAGES, FORMAT_VERSION, JSON_COLUMNS, MIGRATIONS, TABLES
from agl_ray.types import InputError, PaginatedResult
from agl_ray.types.images import DATA_URL, bytes_of, data_url, digest_of

FilterLogic = Literal["and", "or"]
Filter = tuple[str, Any]  # an SQL condition with one placeholder, and its value; None turns the filter off
Where = tuple[str, list[Any]]  # a WHERE clause, and the values of its placeholders
Row = dict[str, Any]
M = TypeVar("M", bound=BaseModel)
# `\/` is valid JSON that `json.dumps` never writes, so no user's text can be taken for this.
_KEPT_IMAGE = re.compile(r"data:([\w/]+);base64,\\/([0-9a-f]{32})")
_RECOVERY_HINT = (
    " Move it away, with any -wal and -shm file beside it: a run then goes on from its checkpoint, without its earlier "
    "rollouts. The `.recover` command of sqlite3 may get those back."
)


class Page(TypedDict, total=False):
    """The sorting and paging arguments that every query takes."""

    sort_by: str | None
    sort_order: Literal["asc", "desc"]
    limit: int  # -1 is all
    offset: int


def one_of(column: str, values: Sequence[str] | None) -> Filter:
    return f"{column} IN (SELECT value FROM json_each(?))", None if values is None else json.dumps(list(values))


def contains(column: str, text: str | None) -> Filter:
    return f"instr({column}, ?) > 0", text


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


def where(filters: Iterable[Filter], logic: FilterLogic = "and") -> Where:
    active = {condition: value for condition, value in filters if value is not None}
    return f" {check_logic(logic)} ".join(active) or "true", list(active.values())


class _Unset:
    """The default of an argument for which None means "clear this field"."""

    def __repr__(self) -> str:
        return "UNSET"

    def __reduce__(self) -> str:
        return "UNSET"


UNSET: Any = _Unset()


def given(**fields: Any) -> Row:
    return {name: value for name, value in fields.items() if value is not UNSET}


class Database:
    """An open store file. Table and column names come from this package only; values are always bound."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=30)
            self._connection.row_factory = self._decode
            self._prepare(path)
        except sqlite3.DatabaseError as error:
            hint = _RECOVERY_HINT if _is_damage(error) else ""
            raise InputError(f"{path} cannot be opened as a store: {error}.{hint}") from None
        self.opened_at = time.time()

    def _prepare(self, path: Path) -> None:
        if self.value("SELECT count(*) FROM sqlite_master") and self.value("PRAGMA application_id") != APPLICATION_ID:
            raise InputError(f"{path} is another program's database, not an agl-ray store.")
        if (version := self.value("PRAGMA user_version")) > FORMAT_VERSION:
            raise InputError(f"{path} has store format {version}, and this release reads {FORMAT_VERSION}. Upgrade.")
        if 0 < version < min(MIGRATIONS):
            raise InputError(f"{path} has store format {version}, which no release has used. Name a new file.")
        if version < FORMAT_VERSION:
            changes = "".join(MIGRATIONS[each] for each in range(version, FORMAT_VERSION)) if version else TABLES
            self._connection.executescript(
                f"PRAGMA journal_mode = WAL; BEGIN; {changes}"
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        self._connection.execute("PRAGMA cache_size = -65536")  # KiB
        self._connection.execute("PRAGMA wal_autocheckpoint = 8000")  # pages; each time it waits for the disk
        # A commit then survives the death of any process; only a power cut can take the last few.
        self._connection.execute("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """Within another, it is still undone by itself if it fails, but is committed only with that one."""
        try:
            if self._connection.in_transaction:
                yield from self._savepoint()
                return
            # SQLite waits for another process only here. A read that later turned into a write would fail at once.
            self._connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            with self._connection:  # commits, or rolls back on an exception
                yield
        except sqlite3.DatabaseError as error:
            if _is_damage(error):
                raise self._damaged(str(error)) from None
            raise

    def _savepoint(self) -> Iterator[None]:
        self._connection.execute("SAVEPOINT part")
        try:
            yield
        except BaseException:
            if self._connection.in_transaction:  # on a full disk, SQLite has undone the whole transaction
                self._connection.execute("ROLLBACK TO part")
                self._connection.execute("RELEASE part")
            raise
        self._connection.execute("RELEASE part")

    def check(self) -> None:
        """Reads the whole file, so that damage shows now and not in the middle of a run."""
        with self.transaction(writes=False):
            if (verdict := self.value("PRAGMA quick_check(1)")) != "ok":
                raise self._damaged(verdict.splitlines()[-1])

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} is damaged ({cause}).{_RECOVERY_HINT}")

    def run(self, sql: str, *values: Any) -> int:
        """Runs a write, and returns the number of rows that it changed."""
        return self._connection.execute(sql, values).rowcount

    def all(self, sql: str, *values: Any) -> list[Row]:
        return self._connection.execute(sql, values).fetchall()

    def one(self, sql: str, *values: Any) -> Row | None:
        return next(iter(self.all(sql, *values)), None)

    def value(self, sql: str, *values: Any) -> Any:
        row = self.one(sql, *values)
        return None if row is None else next(iter(row.values()))

    def page(
        self, table: str, model: type[M], matching: Where, page: Page, build: Callable[[Row], M] | None = None
    ) -> PaginatedResult[M]:
        """One page of the matching rows, each as a `model`."""
        sort_by, descending, limit, offset = read_page(page, model.model_fields)
        condition, values = matching
        order = f"ORDER BY {sort_by or 'rowid'} {'DESC' if descending else 'ASC'}, rowid"
        rows = self.all(f"SELECT * FROM {table} WHERE {condition} {order} LIMIT ? OFFSET ?", *values, limit, offset)
        total = self.value(f"SELECT count(*) FROM {table} WHERE {condition}", *values)
        return PaginatedResult(list(map(build or model.model_validate, rows)), limit, offset, total)

    def insert(self, table: str, row: Row, *, skip_duplicate: bool = False) -> bool:
        sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self.run(f"{sql} ON CONFLICT DO NOTHING" if skip_duplicate else sql, *self._encode(row)) == 1

    def update(self, table: str, changes: Row, **key: Any) -> None:
        if changes:
            assignments = ", ".join(f"{column} = ?" for column in changes)
            matching = " AND ".join(f"{column} = ?" for column in key)
            self.run(f"UPDATE {table} SET {assignments} WHERE {matching}", *self._encode(changes), *key.values())

    def keep_image(self, data: bytes, media_type: str) -> str:
        """Stores an image unless it is there, and returns its digest. Its id is made from that, and is its own."""
        digest = digest_of(data)
        image_id = -1 - int(digest, 16) % 2**30
        while not self.one("SELECT 1 FROM images WHERE digest = ?", digest):
            row = {"image_id": image_id, "digest": digest, "media_type": media_type, "data": data}
            self.insert("images", row, skip_duplicate=True)
            image_id -= 1
        return digest

    def _encode(self, row: Row) -> list[Any]:
        encoded = {column: json.dumps(value) if column in JSON_COLUMNS else value for column, value in row.items()}
        for column in COLUMNS_WITH_IMAGES.intersection(row):
            encoded[column] = DATA_URL.sub(self._without_data, encoded[column])
        return list(encoded.values())

    def _without_data(self, url: re.Match[str]) -> str:
        with suppress(ValueError):
            if data_url(data := bytes_of(url[0]), url[1]) == url[0]:  # or it would not read back as it was written
                return f"data:{url[1]};base64,\\/{self.keep_image(data, url[1])}"
        return url[0]

    def _decode(self, cursor: sqlite3.Cursor, values: tuple[Any, ...]) -> Row:
        row = dict(zip(map(itemgetter(0), cursor.description), values, strict=True))
        for column in JSON_COLUMNS.intersection(row):
            text = _KEPT_IMAGE.sub(self._with_data, row[column]) if column in COLUMNS_WITH_IMAGES else row[column]
            row[column] = json.loads(text)
        return row

    def _with_data(self, kept: re.Match[str]) -> str:
        return data_url(self.value("SELECT data FROM images WHERE digest = ?", kept[2]), kept[1])


def _is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
