"""The store's HTTP routes: REST for people and other languages, batches for our client, and OTLP."""

import logging
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agl_ray.dashboard import RunView, dashboard_routes
from agl_ray.store import wire
from agl_ray.store.base import OPERATIONS, LightningStore
from agl_ray.store.otlp import PROTOBUF, ingest_otlp
from agl_ray.types.errors import InputError, UnknownIdError
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import read_body, strict_json

logger = logging.getLogger(__name__)
Handler = Callable[[Request, bytes], Awaitable[Response]]

# A route's arguments are its path parameters, with its query (GET) or the fields of its body (POST).
REST = (
    ("GET", "/statistics", "statistics"),
    ("POST", "/queues/rollouts/enqueue", "enqueue_many_rollouts"),
    ("POST", "/queues/rollouts/dequeue", "dequeue_many_rollouts"),
    ("GET", "/rollouts", "query_rollouts"),
    ("POST", "/rollouts", "start_rollout"),
    ("POST", "/rollouts/search", "query_rollouts"),
    ("GET", "/rollouts/{rollout_id}", "get_rollout_by_id"),
    ("POST", "/rollouts/{rollout_id}", "update_rollout"),
    ("GET", "/rollouts/{rollout_id}/attempts", "query_attempts"),
    ("POST", "/rollouts/{rollout_id}/attempts", "start_attempt"),
    ("POST", "/rollouts/{rollout_id}/attempts/search", "query_attempts"),
    ("GET", "/rollouts/{rollout_id}/attempts/latest", "get_latest_attempt"),
    ("POST", "/rollouts/{rollout_id}/attempts/{attempt_id}", "update_attempt"),
    ("GET", "/spans", "query_spans"),
    ("POST", "/spans", "add_span"),
    ("POST", "/spans/search", "query_spans"),
    ("POST", "/spans/next", "get_next_span_sequence_id"),
    ("GET", "/resources", "query_resources"),
    ("POST", "/resources", "add_resources"),
    ("GET", "/resources/latest", "get_latest_resources"),
    ("GET", "/resources/{resources_id}", "get_resources_by_id"),
    ("POST", "/resources/{resources_id}", "update_resources"),
    ("GET", "/workers", "query_workers"),
    ("POST", "/workers/search", "query_workers"),
    ("GET", "/workers/{worker_id}", "get_worker_by_id"),
    ("POST", "/workers/{worker_id}", "update_worker"),
)
_WHOLE_BODY = {"add_span": "span", "add_resources": "resources", "update_resources": "resources"}
_CREATING = {"enqueue_many_rollouts", "start_rollout", "start_attempt", "add_span", "add_resources"}
_LONGEST_WAIT_S = 60.0


class _Operation(BaseModel):
    name: str
    arguments: dict[str, Any] = {}
    id: str | None = None


class _Wait(BaseModel):
    rollout_ids: list[str]
    timeout: float | None = None


def store_app(store: LightningStore, allowed_origins: Sequence[str] = (), run_token: str | None = None) -> Starlette:
    token, handlers = access.token() or run_token, _Handlers(store)

    def route(method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                if handler == handlers.health:
                    access.refuse_web_pages(request.headers, token, allowed_origins)
                else:
                    access.check(request.headers, token, origins=allowed_origins)
                return await handler(request, await read_body(request, wire.MAX_BODY_BYTES))
            except Exception as error:
                refusal = _refusal(error)
                return _json({"detail": refusal["detail"]}, refusal["status"])

        return Route(path, endpoint, methods=[method])

    routes = [
        route("POST", f"{wire.PREFIX}/operations", handlers.operations),
        route("POST", "/v1/traces", handlers.traces),
        route("POST", f"{wire.PREFIX}/waits/rollouts", handlers.wait),
        route("GET", f"{wire.PREFIX}/health", handlers.health),
        *(route(method, wire.PREFIX + path, handlers.rest(name)) for method, path, name in REST),
        *dashboard_routes(handlers.views, token),
    ]
    cors = Middleware(CORSMiddleware, allow_origins=allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return Starlette(routes=routes, middleware=[cors] if allowed_origins else [])


class _Handlers:
    def __init__(self, store: LightningStore) -> None:
        self._store = store

    async def _perform(self, name: str, arguments: Any, request_id: str | None) -> Any:
        if name not in OPERATIONS:
            raise ValueError(f"name: there is no operation {name!r}.")
        return await self._store.perform(name, (), wire.read_arguments(name, arguments), request_id)

    def rest(self, name: str) -> Handler:
        async def handle(request: Request, body: bytes) -> Response:
            arguments = _rest_arguments(name, request, body)
            result = await self._perform(name, arguments, request.headers.get("idempotency-key"))
            if request.method == "GET" and "rollout_id" in arguments and not result:
                if await self._store.get_rollout_by_id(arguments["rollout_id"]) is None:
                    raise UnknownIdError(f"rollout_id: there is no rollout {arguments['rollout_id']!r}.")
            elif result is None and name.endswith("_by_id"):
                raise UnknownIdError("{}: there is no {!r}.".format(*arguments.popitem()))
            if name == "get_next_span_sequence_id":
                result = {"sequence_id": result}
            return _json(result, 201 if name in _CREATING else 200)

        return handle

    async def operations(self, request: Request, body: bytes) -> Response:
        if not isinstance(batch := wire.loads(body), list):
            raise ValueError("body: it must be a list of {name, arguments, id}.")
        answers: list[dict[str, Any]] = []
        for each in [_Operation.model_validate(item) for item in batch]:
            try:
                answers.append({"result": await self._perform(each.name, each.arguments, each.id)})
            except Exception as error:
                answers.append(_refusal(error))
        return Response(wire.dumps(answers), media_type="application/json")  # our own client reads NaN

    async def wait(self, request: Request, body: bytes) -> Response:
        asked = _Wait.model_validate(wire.loads(body))
        timeout = _LONGEST_WAIT_S if asked.timeout is None else asked.timeout
        if not timeout <= _LONGEST_WAIT_S:
            raise ValueError(f"timeout: one request waits at most {_LONGEST_WAIT_S:g} s.")
        await self._store.check_rollouts_exist(asked.rollout_ids)
        return _json(await self._store.wait_for_rollouts(rollout_ids=asked.rollout_ids, timeout=timeout))

    async def traces(self, request: Request, body: bytes) -> Response:
        return Response(await ingest_otlp(self._store, body, request.headers), media_type=PROTOBUF)

    async def health(self, request: Request, body: bytes) -> Response:
        return _json({"status": "ok"})

    async def views(self) -> Sequence[RunView]:
        store = self._store.for_browsing()
        return [_StoreView(store, run_id) for run_id in (*await store.list_runs(), None)]


def _rest_arguments(name: str, request: Request, body: bytes) -> dict[str, Any]:
    if request.method != "POST":
        query = request.query_params
        fields: Any = {key: query.getlist(key) if key.endswith("_in") else query[key] for key in query}
    else:
        fields = wire.loads(body) if body else {}
        if not isinstance(fields, dict):
            raise ValueError("body: it must be a JSON object.")
    return ({_WHOLE_BODY[name]: fields} if name in _WHOLE_BODY else fields) | request.path_params


def _refusal(error: Exception) -> dict[str, Any]:
    if isinstance(error, Refusal):
        return {"status": error.status, "detail": str(error)}
    if isinstance(error, ValidationError):
        return {"status": 400, "detail": wire.name_the_field(error)}
    if isinstance(error, ValueError | TypeError | OverflowError | sqlite3.IntegrityError):
        return {"status": 404 if isinstance(error, UnknownIdError) else 400, "detail": str(error)}
    logger.error("The store could not answer a request.", exc_info=error)
    return {"status": 500, "detail": f"The store failed: {error!r}"}


def _json(value: Any, status: int = 200) -> Response:
    return Response(strict_json(wire.dumps(value)), status, media_type="application/json")


class _StoreView:
    """What the dashboard can show of a run from a store alone."""

    def __init__(self, store: LightningStore, run_id: str | None) -> None:
        self._store, self.run_id, self.name = store, run_id, run_id or "all rollouts"

    def reading(self) -> AbstractAsyncContextManager[LightningStore]:
        return nullcontext(self._store)

    async def steps(self) -> list[Metrics]:
        return await self._store.get_steps(self.run_id) if self.run_id else []

    async def model(self) -> str | None:
        published = await self._store.get_resources_by_id(self.run_id) if self.run_id else None
        return getattr(published.resources.get("main_llm"), "model", None) if published else None

    async def findings(self) -> None:
        return None

    async def settings(self) -> None:
        return None

    async def compare(self, own_step: int | None, other: Any, other_step: int | None) -> dict[str, Any]:
        raise InputError("A comparison needs the run folders: use agl dashboard RUN.")

    async def health(self) -> dict[str, Any]:
        return {}
