"""The store over HTTP: its client and its server."""

import asyncio
import http.client
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from agl_ray.store import wire
from agl_ray.store.base import LightningStore
from agl_ray.types import InputError
from agl_ray.types.errors import StoreUnavailableError, UnknownIdError
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import HttpServer, url_of

logger = logging.getLogger(__name__)
PATIENT = (0.25, 0.75, *[1.0] * 59)  # a minute, so that the store may start late or restart
_IDLE_S = 5.0
_BATCH_BYTES = 2**20
_BATCH_REQUESTS = 256
DEFAULT_PORT = 4747


@dataclass(frozen=True)
class _Request:
    body: bytes
    answer: Future[dict[str, Any]] = field(default_factory=Future)


class LightningStoreClient(LightningStore):
    """Connects on first use. It may be pickled, forked, and used from any thread or event loop.

    A request that cannot be delivered is sent again after each of `retry_delays`, then raises ConnectionError.
    It shows the `AGL_TOKEN` of the process that made it, or the token of this user's run at that address.
    """

    def __init__(
        self,
        server_address: str,
        *,
        retry_delays: Sequence[float] = PATIENT,
        health_retry_delays: Sequence[float] = (),
        request_timeout: float = 30.0,
        connection_timeout: float = 5.0,
    ) -> None:
        self.server_address = check_url(server_address)
        self._settings = (self.server_address, tuple(retry_delays), request_timeout, connection_timeout, access.token())
        self._couriers: dict[int, _Courier] = {}  # by process id

    def _showing(self, token: str) -> Self:
        self._settings = (*self._settings[:-1], token)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_couriers": {}}

    @property
    def capabilities(self) -> dict[str, bool]:
        return super().capabilities | {"zero_copy": True, "otlp_traces": True}

    def otlp_traces_endpoint(self) -> str:
        return f"{self.server_address}/v1/traces"

    async def close(self) -> None:
        """Hangs up. A later request connects again."""
        if courier := self._couriers.pop(os.getpid(), None):
            courier.retire()

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        pid, request = os.getpid(), _Request(wire.write_request(name, args, kwargs, request_id))
        (self._couriers.get(pid) or self._couriers.setdefault(pid, _Courier(*self._settings))).send(request)
        answer = await asyncio.wrap_future(request.answer)
        if "result" in answer:
            return wire.read_result(name, answer["result"])
        raise {400: ValueError, 404: UnknownIdError}.get(answer["status"], RuntimeError)(answer["detail"])


def check_url(url: str) -> str:
    with suppress(ValueError, AttributeError):
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and url.isascii()
            and " " not in url
        ):
            return url.rstrip("/").removesuffix(wire.PREFIX)
    raise InputError(f"{url!r} is not the URL of a store. Give one such as http://127.0.0.1:4747.")


class _Courier:
    """One thread and one connection. What is asked while a request is on its way goes out together in the next."""

    def __init__(
        self, url: str, delays: Sequence[float], request_timeout: float, connection_timeout: float, token: str | None
    ) -> None:
        self._token = self._shown = token
        self._url, self._delays, self._request_timeout = url, delays, request_timeout
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(parts.hostname or "", parts.port, timeout=connection_timeout)
        self._path = f"{parts.path}{wire.PREFIX}/operations"
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._running = False
        self._idle_s = _IDLE_S

    def send(self, request: _Request) -> None:
        with self._changed:
            self._waiting.append(request)
            self._changed.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="agl-store-client", daemon=True).start()

    def retire(self) -> None:
        with self._changed:
            self._idle_s = 0
            self._changed.notify()

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                self._deliver(batch)
            except Exception as error:
                with self._changed:  # those behind have waited as long
                    batch += self._waiting
                    self._waiting.clear()
                for request in batch:
                    with suppress(InvalidStateError):
                        request.answer.set_exception(error)

    def _next_batch(self) -> list[_Request]:
        with self._changed:
            if not self._waiting:
                self._changed.wait(self._idle_s)
            batch: list[_Request] = []
            size = 0
            while self._waiting and len(batch) < _BATCH_REQUESTS:
                size += len(self._waiting[0].body)
                if batch and size > _BATCH_BYTES:
                    break
                batch.append(self._waiting.popleft())
            if not batch:
                self._running = False
                self._connection.close()
            return batch

    def _deliver(self, batch: list[_Request]) -> None:
        # A connection that was kept open may have gone stale, which is no reason to wait.
        waits = [0.0, *[0.0] * bool(self._connection.sock), *self._delays]
        for tries, wait in enumerate(waits):
            if wait:
                time.sleep(wait)
            if not (wanted := [request for request in batch if not request.answer.cancelled()]):
                return
            try:
                answers = self._post(b"[%s]" % b",".join(request.body for request in wanted))
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                failure = error
                if tries == 2 < len(waits) - 1:
                    logger.warning("Waiting for the store at %s (%s).", self._url, error)
                continue
            for request, answer in zip(wanted, answers, strict=True):
                with suppress(InvalidStateError):
                    request.answer.set_result(answer)
            return
        raise StoreUnavailableError(f"The store at {self._url} does not answer ({failure}). Start it with `agl store`.")

    def _post(self, body: bytes) -> list[dict[str, Any]]:
        connection = self._connection
        if connection.sock is None:
            connection.connect()
            self._shown = access.find_run_token(self._url) or self._token
            connection.sock.settimeout(self._request_timeout)  # type: ignore[attr-defined]
        headers = {"Content-Type": "application/json"} | access.bearer(self._shown)
        connection.request("POST", self._path, body, headers)
        response = connection.getresponse()
        data = response.read()
        if response.status in (502, 503, 504):  # from a gateway in front of a store that is down
            raise ConnectionError(f"status {response.status}")
        if response.status == 401:
            raise InputError(
                f"The store at {self._url} wants its token. Set {access.VARIABLE} as it is there, "
                "or to the token that `agl status RUN` shows."
            )
        if response.status != 200 or not data.startswith(b"["):
            raise InputError(f"{self._url} is not an agl-ray store: it answered {response.status}, {data[:200]!r}.")
        return json.loads(data)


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
