"""`agl store`: the store alone, without Ray."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from agl_ray.store import SqliteLightningStore
from agl_ray.store.mongo import NO_MONGO
from agl_ray.store.routes import store_app
from agl_ray.types import InputError
from agl_ray.utils.http import HttpServer, listen

DEFAULT_FILE = Path("agl-store.db")


def serve_store(host: str, port: int, file: Path | None, backend: str, origins: Sequence[str]) -> None:
    if backend not in ("sqlite", "memory"):
        raise InputError(f"--backend: {NO_MONGO}" if backend == "mongo" else "--backend: it must be sqlite or memory.")
    if backend == "memory" and file:
        raise InputError("--db: a store in memory has no file. Leave out --db or --backend.")
    listen(host, port, "store").close()  # before a file is made
    path = None if backend == "memory" else (file or DEFAULT_FILE).absolute()
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--db: {file} cannot be made: {error.strerror}. Name another file.") from None
    with closing(SqliteLightningStore(path or ":memory:")) as store:
        server = HttpServer(store_app(store, origins), host, port, "store")
        server.run_until_stopped(f"The store is at {server.url}, and keeps its data in {path or 'memory only'}")
