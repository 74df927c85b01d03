"""The store over HTTP: its client and its server."""

import asyncio
import http.client
import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from agl_ray.store import wire
from agl_ray.store.base import LightningStore
from agl_ray.types import InputError
from agl_ray.types.errors import StoreUnavailableError, UnknownIdError
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.concurrency import RequestBatcher, run_coroutine, settle
from agl_ray.utils.http import HttpServer, url_of

logger = logging.getLogger(__name__)
PATIENT = (0.25, 0.75, *[1.0] * 59)  # a minute, so that the store may start late or restart
_IDLE_S = 5.0
_Answer = Future[dict[str, Any]]
DEFAULT_PORT = 4747


class LightningStoreClient(LightningStore):
    """A store that is served elsewhere. It may be pickled, forked, and used from any thread or event loop.

    A request that cannot be delivered is sent again after each of `retry_delays`, then raises ConnectionError.
    It sends the `AGL_TOKEN` of the process that made it, or the token of this user's run at that address.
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
        self._settings = (self.server_address, tuple(retry_delays), request_timeout, connection_timeout)
        self.token = access.token()
        self._senders: dict[int, _Sender] = {}  # by process id

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_senders": {}}

    @property
    def capabilities(self) -> dict[str, bool]:
        return super().capabilities | {"zero_copy": True, "otlp_traces": True}

    def otlp_traces_endpoint(self) -> str:
        return f"{self.server_address}/v1/traces"

    async def close(self) -> None:
        """Closes the connection. A later request connects again."""
        if sender := self._senders.pop(os.getpid(), None):
            sender.close_when_idle()

    async def perform(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], request_id: str | None) -> Any:
        body, pid = wire.write_request(name, args, kwargs, request_id), os.getpid()
        sender = self._senders.get(pid) or self._senders.setdefault(pid, _Sender(*self._settings, self.token))
        answer = await asyncio.wrap_future(sender.send(body))
        if "result" in answer:
            return wire.read_result(name, answer["result"])
        raise {400: ValueError, 404: UnknownIdError}.get(answer["status"], RuntimeError)(answer["detail"])


def check_url(url: str) -> str:
    with suppress(ValueError, AttributeError):
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https")
        if is_http and parts.hostname and parts.port != 0 and url.isascii() and " " not in url:
            return url.rstrip("/").removesuffix(wire.PREFIX)
    raise InputError(f"{url!r} is not the URL of a store. Give one such as http://127.0.0.1:4747.")


class _Sender:
    """Sends one process's requests in batches, from one thread and over one connection."""

    def __init__(
        self, url: str, delays: Sequence[float], request_timeout: float, connection_timeout: float, token: str | None
    ) -> None:
        self._token = self._current_token = token
        self._url, self._delays, self._request_timeout = url, delays, request_timeout
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(parts.hostname or "", parts.port, timeout=connection_timeout)
        self._path = f"{parts.path}{wire.PREFIX}/operations"
        self._batcher = RequestBatcher[_Answer]()
        self._idle_s = _IDLE_S

    def send(self, body: bytes) -> _Answer:
        answer = _Answer()
        if self._batcher.add(body, answer):
            threading.Thread(target=self._run, name="agl-store-client", daemon=True).start()
        return answer

    def close_when_idle(self) -> None:
        self._idle_s = 0
        self._batcher.wake_sender()

    def _run(self) -> None:
        while batch := self._batcher.next_batch(self._idle_s, on_empty=self._connection.close):
            try:
                self._deliver(batch)
            except Exception as error:
                for _, answer in batch + self._batcher.take_all():  # the queued ones have waited as long
                    settle(answer, error)

    def _deliver(self, batch: list[tuple[bytes, _Answer]]) -> None:
        # A connection that was kept open may have gone stale, so it gets a second try at once.
        waits = [0.0, 0.0, *self._delays] if self._connection.sock else [0.0, *self._delays]
        for tries, wait in enumerate(waits):
            if wait:
                time.sleep(wait)
            if not (wanted := [(body, answer) for body, answer in batch if not answer.cancelled()]):
                return
            try:
                results = self._post(b"[%s]" % b",".join(body for body, _ in wanted))
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                failure = error
                if tries == 2 and len(waits) > 3:
                    logger.warning("Waiting for the store at %s (%s).", self._url, error)
                continue
            for (_, answer), result in zip(wanted, results, strict=True):
                settle(answer, result)
            return
        raise StoreUnavailableError(f"The store at {self._url} does not answer ({failure}). Start it with `agl store`.")

    def _post(self, body: bytes) -> list[dict[str, Any]]:
        connection = self._connection
        if connection.sock is None:
            connection.connect()
            self._current_token = access.find_run_token(self._url) or self._token
            connection.sock.settimeout(self._request_timeout)  # type: ignore[attr-defined]
        headers = {"Content-Type": "application/json"} | access.bearer(self._current_token)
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
    """Serves a store over HTTP. It is a store itself: directly in the process that made it, and as a client elsewhere.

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


@contextmanager
def serving(server: LightningStoreServer) -> Iterator[LightningStoreServer]:
    """A server that was already running stays up."""
    if server.is_running():
        yield server
        return
    run_coroutine(server.start())
    try:
        yield server
    finally:
        run_coroutine(server.stop())
