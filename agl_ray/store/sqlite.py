"""The store in this process, over one SQLite file."""

import functools
import json
import threading
import time
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from agl_ray.store.base import OPERATIONS, LightningStore
from agl_ray.store.database import Database

_REMEMBER_ANSWERS_S = 600  # far longer than any caller retries


class SqliteLightningStore(LightningStore):
    """What a method has returned is on disk. The file must be on a local disk: WAL does not work over NFS."""

    def __init__(self, path: Path) -> None:
        self._db = Database(path)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._db.close()

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        db = self._db
        with self._lock, db.transaction():
            if request_id is None:
                return OPERATIONS[name](db, *args, **kwargs)
            if (answer := db.value("SELECT answer FROM answers WHERE request_id = ?", request_id)) is not None:
                return _answer_type(name).validate_python(json.loads(answer))
            result = OPERATIONS[name](db, *args, **kwargs)
            answer = json.dumps(_answer_type(name).dump_python(result))
            db.run("DELETE FROM answers WHERE time < ?", time.time() - _REMEMBER_ANSWERS_S)
            db.insert("answers", {"request_id": request_id, "time": time.time(), "answer": answer})
            return result


@functools.cache
def _answer_type(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(typing.get_type_hints(OPERATIONS[name])["return"])
