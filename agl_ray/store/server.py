"""Serves a store over HTTP."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from agl_ray.serving import LOOPBACK, HttpServer, url_of
from agl_ray.store.base import LightningStore
from agl_ray.store.client import LightningStoreClient

DEFAULT_PORT = 4747


class LightningStoreServer(LightningStore):
    """It is a store itself: directly in the process that made it, and as a client in any other.

    It always serves from one thread, so `launch_mode` and `n_workers` have no effect. Port 0 takes any free one.
    """

    def __init__(
        self,
        store: LightningStore,
        host: str | None = None,
        port: int | None = None,
        cors_allow_origins: Sequence[str] | str | None = None,
        launch_mode: str = "thread",
        n_workers: int = 1,
    ) -> None:
        self.store = store
        self.host, self.port = host or LOOPBACK, DEFAULT_PORT if port is None else port
        self._origins = [cors_allow_origins] if isinstance(cors_allow_origins, str) else list(cors_allow_origins or ())
        self._owner = os.getpid()
        self._http: HttpServer | None = None

    def __reduce__(self) -> Any:
        return LightningStoreClient, (self.endpoint,)

    @property
    def endpoint(self) -> str:
        return url_of(self.host, self.port)

    @property
    def capabilities(self) -> dict[str, bool]:
        return LightningStoreClient(self.endpoint).capabilities

    def otlp_traces_endpoint(self) -> str:
        return LightningStoreClient(self.endpoint).otlp_traces_endpoint()

    def is_running(self) -> bool:
        return self._http is not None

    async def start(self) -> None:
        from agl_ray.store.routes import store_app

        if self._http is None:
            self._http = HttpServer(store_app(self.store, self._origins), self.host, self.port, "store")
            self.port = self._http.port

    async def stop(self) -> None:
        http, self._http = self._http, None
        if http:
            await asyncio.to_thread(http.stop)

    async def run_forever(self) -> None:
        await self.start()
        try:
            while self._http:
                await asyncio.sleep(0.2)
        finally:
            await self.stop()

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        if os.getpid() != self._owner:  # a fork has only a copy of the store
            self.store, self._owner, self._http = LightningStoreClient(self.endpoint), os.getpid(), None
        return await self.store.perform(name, args, kwargs, request_id if self.store.resends else None)
