"""The store as an actor, and the handle by which other processes reach it."""

import asyncio
import functools
import threading
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayTaskError

from agl_ray.cluster.process import enter_run, serve_http
from agl_ray.loop.run_folder import RunFolder
from agl_ray.store import LightningStore, SqliteLightningStore

_WATCHDOG_S = 1.0


class StoreActor:
    def __init__(self, run: RunFolder) -> None:
        from fastapi import FastAPI

        from agl_ray.store.server import store_routes

        enter_run(run, "store")
        self._store = SqliteLightningStore(run.store)
        app = FastAPI(openapi_url=None)
        app.include_router(store_routes(self._store))
        serve_http(run, "store", app)
        threading.Thread(target=lambda: asyncio.run(self._watch()), name="watchdog", daemon=True).start()

    async def ready(self) -> list[str]:
        return []

    async def perform(self, *request: Any) -> Any:
        return await self._store.perform(*request)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCHDOG_S)
            await self._store.expire_attempts()


class ActorStore(LightningStore):
    """Ray sends a request again if the actor dies on it. Request ids make that safe."""

    def __init__(self, name: str) -> None:
        # By name: an actor whose constructor was given a handle could not be restarted safely.
        self._name = name

    def __reduce__(self) -> Any:
        return ActorStore, (self._name,)

    @functools.cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._name)

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        try:
            return await self._actor.perform.remote(name, args, kwargs, request_id)
        except RayTaskError as error:
            raise error.cause from None
