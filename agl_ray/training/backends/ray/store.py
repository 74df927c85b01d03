"""The store as an actor, and the handle by which other processes reach it."""

import asyncio
import pickle
import time
import traceback
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ray import cloudpickle

from agl_ray.store import LightningStore, LightningStoreClient, SqliteLightningStore
from agl_ray.store.wire import PREFIX
from agl_ray.training.backends.ray.actor_process import serve_http
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat, actor_named
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.concurrency import RequestBatcher, settle
from agl_ray.utils.imports import lasting_objects

_Batcher = RequestBatcher[asyncio.Future[bytes]]


class StoreActor:
    """Holds the run's SQLite file and serves it over HTTP, or passes requests on to an outside store."""

    def __init__(self, context: ActorContext, address: tuple[str, int] | str, token: str | None) -> None:
        """`address` is where to listen, or the URL of an outside store that it only passes requests to."""
        with lasting_objects():
            from agl_ray.store.routes import store_app

        heartbeat = Heartbeat(context, "store")
        access.adopt(token)
        self._busy_s = 0.0
        if isinstance(address, str):
            self._store: LightningStore = LightningStoreClient(address)
            heartbeat.progress = lambda: None
        else:
            self._store = SqliteLightningStore(context.run.store)
            own_token = None if address[1] else context.run.own_token()  # a port that the user chose is for others
            app = store_app(self._store, run_token=own_token)
            url = serve_http(heartbeat, "store", app, *address, f"{PREFIX}/resources/latest", token or own_token)
            if own_token:
                access.leave_run_token(url, context.run.token_file)

    async def perform_many(self, requests: list[bytes]) -> list[bytes]:
        began = time.perf_counter()
        with self._store.committing_together():
            outcomes = [await self._outcome(request) for request in requests]
        self._busy_s += time.perf_counter() - began
        return outcomes

    async def take_times(self) -> Metrics:
        seconds, self._busy_s = self._busy_s, 0.0
        return {"time/store_s": seconds}

    async def _outcome(self, request: bytes) -> bytes:
        try:
            return pickle.dumps(await self._store.perform(*pickle.loads(request)))
        except Exception as error:
            error.add_note(f"In the store:\n{traceback.format_exc()}")
            return cloudpickle.dumps(error)


class ActorStore(LightningStore):
    """The store actor's handle. Ray sends a request again if the actor dies on it, which request ids make safe."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._batchers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Batcher] = WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return ActorStore, (self._name,)

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        request = cloudpickle.dumps((name, args, kwargs, request_id))  # here, so that a bad one fails alone
        batcher = self._batchers.get(loop) or self._batchers.setdefault(loop, _Batcher())
        if batcher.add(request, answer):
            loop.call_soon(self._send, batcher)
        if isinstance(outcome := pickle.loads(await answer), Exception):
            raise outcome
        return outcome

    def _send(self, batcher: _Batcher) -> None:
        """Driven by callbacks, since a task could be cancelled while it holds the requests of others."""
        if not (batch := batcher.next_batch()):
            return

        def deliver(reply: asyncio.Future[list[bytes]]) -> None:
            error = reply.exception()
            for place, (_, answer) in enumerate(batch):
                settle(answer, error or reply.result()[place])
            self._send(batcher)

        try:
            sent = actor_named(self._name).perform_many.remote([request for request, _ in batch])
            reply = asyncio.wrap_future(sent.future())
        except Exception as error:
            reply = asyncio.Future()
            reply.set_exception(error)
        reply.add_done_callback(deliver)
