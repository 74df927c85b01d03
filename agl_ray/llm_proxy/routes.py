"""The proxy's HTTP routes."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agl_ray.llm_proxy.chat import Caller, ChatError
from agl_ray.llm_proxy.endpoint import Endpoint, ExtraRoute
from agl_ray.llm_proxy.errors import error_body, error_response, is_anthropics
from agl_ray.llm_proxy.formats import anthropic_messages, openai_chat, openai_completions, openai_responses
from agl_ray.llm_proxy.formats.fields import Json, data_event, named_event
from agl_ray.tracer.active import ORIGIN_HEADER, read_origin
from agl_ray.traces.chat_spans import SPAN_HEADER, span_identity
from agl_ray.types.calls import CallTry
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import read_body, wait_for_disconnect

logger = logging.getLogger(__name__)
MAX_BODY_BYTES = 16 * 2**20
KEEP_ALIVE_S = 1.0
_LARGE_BYTES = 2**15
_REFUSALS_REMEMBERED = 10_000
RETRY_HEADER = "x-stainless-retry-count"  # OpenAI's and Anthropic's SDKs send it, in every language
# Anthropic's client adds a /v1 of its own to the base URL.
_PATH = re.compile(
    r"(/key/(?P<key>[^/]+))?(/rollout/(?P<rollout>[^/]+)/attempt/(?P<attempt>[^/]+))?(/v1){0,2}/(?P<route>.*)",
    re.DOTALL,
)
_Replay = Callable[[Json, Json], Iterator[str]]
_ROUTES: dict[str, tuple[Any, _Replay | None]] = {
    "chat/completions": (Endpoint.chat_completions, openai_chat.as_events),
    "completions": (Endpoint.completions, openai_completions.as_events),
    "responses": (Endpoint.responses, openai_responses.as_events),
    "messages": (Endpoint.messages, anthropic_messages.as_events),
    "messages/count_tokens": (Endpoint.count_tokens, None),
}


def proxy_app(endpoint: Endpoint, max_calls: int = 4096, last_outage: Callable[[], float] = lambda: 0.0) -> Starlette:
    """`last_outage` is the sampler's, as a moment of `time.monotonic`."""
    return Starlette(routes=[Route("/{path:path}", _Routes(endpoint, max_calls, last_outage))])


class _Routes:
    def __init__(self, endpoint: Endpoint, max_calls: int, last_outage: Callable[[], float]) -> None:
        self._endpoint, self._max_calls, self._calls = endpoint, max_calls, 0
        self._routes = _ROUTES | {route: (_as_method(answer), None) for route, answer in endpoint.extra_routes.items()}
        self._token, self._last_outage = access.token(), last_outage
        self._refused: deque[tuple[object, str]] = deque(maxlen=_REFUSALS_REMEMBERED)
        self._steady_since = time.monotonic()  # it has turned no call away since, without a trace in the store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            response = await self._answer(request, send)
        except (ChatError, Refusal) as error:
            response = error_response(request, error)
        if response:
            await response(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        """None if a stream has been sent."""
        path = _PATH.fullmatch(request.scope["path"])
        assert path, "the pattern matches any path"
        route, attempt = path["route"], (path["rollout"], path["attempt"]) if path["rollout"] else None
        if route == "health":
            return _json({"status": "ok", "steady_s": time.monotonic() - max(self._steady_since, self._last_outage())})
        access.check(request.headers, self._token, attempt=attempt, key_in_url=path["key"])
        if request.method == "GET" and route.partition("/")[0] == "models":
            return _json(self._endpoint.models(route.partition("/")[2]))
        if request.method != "POST" or route not in self._routes:
            served = f"GET models, and POST {', '.join(self._routes)}"
            raise ChatError(404, "unknown_route", f"There is no {request.method} {route:.200}. There are {served}.")
        content = await read_body(request, MAX_BODY_BYTES)
        body = _parse_json(content)
        traced_as = span if span_identity(span := request.headers.get(SPAN_HEADER)) else None
        sent = _call_try(request.headers.get(RETRY_HEADER, ""), content, traced_as)
        if sent and sent.retry and (attempt, sent.digest) in self._refused:
            self._refused.remove((attempt, sent.digest))
            sent = CallTry(sent.digest, 0)  # its last try got no reply, so there is none to withdraw
        if self._calls >= self._max_calls:
            if sent:
                self._refused.append((attempt, sent.digest))
            self._steady_since = time.monotonic()
            message = f"{self._calls} calls are in flight, which is sampler.max_calls. Try again shortly."
            raise ChatError(429, "rate_limit_exceeded", message)
        hung_up = asyncio.create_task(wait_for_disconnect(request))
        in_judge, agent = read_origin(request.headers.get(ORIGIN_HEADER))
        caller = Caller(
            attempt, hung_up, asyncio.Event(), traced_as, in_judge, agent, sent, len(content) > _LARGE_BYTES
        )
        method, replay = self._routes[route]
        self._calls += 1
        try:
            work = self._call(method, body, caller)
            if not (replay and body.get("stream")):
                return _json(await work)
            await _stream(request, send, asyncio.create_task(work), caller, lambda whole: replay(body, whole))
            return None
        finally:
            self._calls -= 1
            hung_up.cancel()

    async def _call(self, method: Any, body: Json, caller: Caller) -> Json:
        try:
            return await method(self._endpoint, body, caller)
        except ChatError:
            raise
        except ConnectionError as error:
            self._steady_since = time.monotonic()
            raise ChatError(503, "store_error", f"The call could not be recorded. {error}") from None
        except Exception as error:
            logger.exception("The proxy could not answer a call.")
            raise ChatError(500, "proxy_error", f"The proxy failed: {error!r}") from None


def _as_method(answer: ExtraRoute) -> Any:
    return lambda endpoint, body, caller: answer(body)


async def _stream(
    request: Request, send: Send, work: asyncio.Task[Json], caller: Caller, replay: Callable[[Json], Iterator[str]]
) -> None:
    """Sends keep-alives until the reply is recorded, then the reply. A request that is refused gets its status."""
    begun = False

    async def write(text: str, more: bool) -> None:
        nonlocal begun
        if not begun:
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            begun = True
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    try:
        while not (await asyncio.wait([work], timeout=KEEP_ALIVE_S))[0]:
            if caller.accepted.is_set():
                await write(named_event("ping") if is_anthropics(request) else ": keep-alive\n\n", more=True)
        await write("".join(replay(work.result())), more=False)
    except ChatError as error:
        if not begun:
            raise
        await write("event: error\n" * is_anthropics(request) + data_event(error_body(request, error)), more=False)
    finally:
        work.cancel()


def _call_try(retry: str, content: bytes, traced_as: str | None) -> CallTry | None:
    """The tracer's span is the same for every try, and tells apart two calls that ask the same."""
    if not re.fullmatch(r"[0-9]{1,6}", retry):
        return None
    return CallTry(traced_as or hashlib.blake2b(content, digest_size=16).hexdigest(), int(retry))


def _parse_json(content: bytes) -> Json:
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ChatError(400, "invalid_request", f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ChatError(400, "invalid_request", "The body must be a JSON object.")
    return body


def _json(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")
