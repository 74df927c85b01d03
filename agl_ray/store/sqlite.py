"""The store in this process, over SQLite."""

import asyncio
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from agl_ray.store import attempts, wire
from agl_ray.store.base import OPERATIONS, LightningStore
from agl_ray.store.database import Database

_REMEMBER_ANSWERS_S = 600  # far longer than any caller retries
_WATCHDOG_S = 0.1
_WATCHDOG_SHARE = 0.01  # of the store's time, however many attempts are open


class SqliteLightningStore(LightningStore):
    """What a method has returned is on disk. The file must be on a local disk: WAL does not work over NFS."""

    resends = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._db = path if path == ":memory:" else Path(path).absolute(), Database(Path(path))
        self._lock = threading.RLock()
        self._next_watch = 0.0

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def committing_together(self) -> Iterator[None]:
        # The inner transaction makes this raise if SQLite has undone the outer one meanwhile.
        with self._lock, self._db.transaction(), self._db.transaction():
            yield

    def for_browsing(self) -> LightningStore:
        return self if self._path == ":memory:" else _ThreadedReader(self._path)

    def __reduce__(self) -> Any:
        raise TypeError("This store lives in one process. Serve it with LightningStoreServer, and send a client.")

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        db = self._db
        with self._lock:
            self._watch()
            with db.transaction():
                if request_id is None:
                    return OPERATIONS[name](db, *args, **kwargs)
                key = f"{name}/{request_id}"
                if (answer := db.value("SELECT answer FROM answers WHERE request_id = ?", key)) is not None:
                    return wire.read_result(name, json.loads(answer))
                result = OPERATIONS[name](db, *args, **kwargs)
                db.insert("answers", {"request_id": key, "time": time.time(), "answer": wire.dumps(result)})
                return result

    def _watch(self) -> None:
        """Runs the watchdog before a request, so that every read sees expired attempts and no thread is needed."""
        if (began := time.monotonic()) < self._next_watch:
            return
        with self._db.transaction():
            attempts.expire_attempts(self._db)
            self._db.run("DELETE FROM answers WHERE time < ?", time.time() - _REMEMBER_ANSWERS_S)
        self._next_watch = began + max(_WATCHDOG_S, (time.monotonic() - began) / _WATCHDOG_SHARE)


class SqliteReader(SqliteLightningStore):
    """Reads a file that another process may be writing, without blocking that process."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._db.run("PRAGMA query_only = ON")

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        with self._lock, self._db.transaction(writes=False):
            return OPERATIONS[name](self._db, *args, **kwargs)


class _ThreadedReader(LightningStore):
    """Each request gets a thread and a connection of its own, so that a long search blocks no rollout."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        def read() -> Any:
            with closing(SqliteReader(self._path)) as reader:
                return asyncio.run(reader.perform(name, args, kwargs, None))

        return await asyncio.to_thread(read)
