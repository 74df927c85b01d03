"""The proxy's HTTP routes: what each does, and how its reply, stream or error is sent."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agl_ray.llm_proxy.chat import Caller, ChatError, ChatResponse
from agl_ray.llm_proxy.formats import anthropic_messages, openai_chat, openai_completions, openai_responses
from agl_ray.llm_proxy.formats.anthropic_events import MessageEvents
from agl_ray.llm_proxy.formats.chat_events import ChatEvents, CompletionEvents
from agl_ray.llm_proxy.formats.events import EventWriter
from agl_ray.llm_proxy.formats.fields import ExtraRoute, Json, Notices, named_event, unsupported
from agl_ray.llm_proxy.formats.responses_events import ResponseEvents
from agl_ray.llm_proxy.formats.schemas import without_schema
from agl_ray.llm_proxy.hosted import HostedModels
from agl_ray.tracer.active import ORIGIN_HEADER, read_origin
from agl_ray.traces.chat_spans import RECORDED, SPAN_HEADER, span_identity
from agl_ray.types.calls import CallTry
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.images import MARK, with_image_parts
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import read_body, wait_for_disconnect

if TYPE_CHECKING:
    from agl_ray.llm_proxy.recorder import Recorder

logger = logging.getLogger(__name__)
MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # for a model that takes them
KEEP_ALIVE_S = 1.0
_LARGE_BYTES = 2**15  # a larger body is worked on in a thread
_REFUSAL_CODES = {401: "invalid_api_key", 403: "browser_request", 413: "request_too_large"}
_EPOCH = "1970-01-01T00:00:00Z"
_REFUSALS_REMEMBERED = 10_000
_SURROGATE = re.compile("[\ud800-\udfff]")
RETRY_HEADER = "x-stainless-retry-count"  # OpenAI's and Anthropic's SDKs send it, in every language
# Anthropic's client adds a /v1 of its own to the base URL.
_PATH = re.compile(
    r"(/key/(?P<key>[^/]+))?(/rollout/(?P<rollout>[^/]+)/attempt/(?P<attempt>[^/]+))?(/v1){0,2}/(?P<route>.*)",
    re.DOTALL,
)


class Endpoint:
    """Answers each route's requests: from a hosted model if they name one, and otherwise from the policy."""

    def __init__(
        self,
        policy: "Recorder | None",
        hosted: HostedModels | None = None,
        extra_routes: Mapping[str, ExtraRoute] | None = None,
        image_hosts: Collection[str] = (),
    ) -> None:
        self._policy, self._hosted, self.extra_routes = policy, hosted, extra_routes or {}
        self._takes_images = bool(policy and policy.codec.images)
        self._image_hosts = image_hosts if self._takes_images else ()
        self.max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if self._takes_images else MAX_BODY_BYTES

    async def chat_completions(self, body: Json, caller: Caller) -> Json:
        if self._hosted and self._is_hosted(body):
            return await self._hosted.complete(body, caller)
        return await self._sample(openai_chat, "chat/completions", await self._with_images(body), caller)

    async def completions(self, body: Json, caller: Caller) -> Json:
        return await self._sample(openai_completions, "completions", body, caller)

    async def messages(self, body: Json, caller: Caller) -> Json:
        chat = await caller.compute(anthropic_messages.to_chat, body, caller.notices)
        return anthropic_messages.from_chat(body, await self.chat_completions(chat, caller))

    async def count_tokens(self, body: Json, caller: Caller) -> Json:
        policy = self._policy_for("count_tokens", body)
        chat = await self._with_images(await caller.compute(anthropic_messages.to_chat, body, {}))
        _, (request, *_) = await caller.compute(openai_chat.parse, chat)
        return {"input_tokens": await policy.count_tokens(request)}

    async def responses(self, body: Json, caller: Caller) -> Json:
        history = []
        if previous := openai_responses.previous_call(body, caller.attempt and caller.attempt[1]):
            call, instructed = previous
            assert caller.attempt
            store = self._policy_for("previous_response_id", body).store
            try:
                history = without_schema(await store.get_call_messages(*caller.attempt, call))
            except UnknownIdError:
                raise openai_responses.unknown_response_error() from None
            if instructed:  # instructions are not inherited
                history = history[1:]
            for place, message in enumerate(history if self._takes_images else ()):
                if message["role"] in ("user", "tool") and (digests := MARK.findall(message["content"])):
                    history[place] = with_image_parts(message, await store.get_images(digests))
        chat = await caller.compute(openai_responses.to_chat, body, caller.notices, history)
        completion = await self.chat_completions(chat, replace(caller, is_large=caller.is_large or bool(history)))
        return openai_responses.from_chat(body, completion)

    def models(self, name: str) -> Json:
        """One model or the list, with the fields of both vendors."""

        def entry(name: str) -> Json:
            openai = {"id": name, "object": "model", "created": 0, "owned_by": "agl-ray"}
            return openai | {"type": "model", "display_name": name, "created_at": _EPOCH, "lifecycle": "active"}

        names = [*(self._policy.names if self._policy else []), *(self._hosted.names if self._hosted else [])]
        return entry(name) if name else {"object": "list", "data": list(map(entry, names)), "has_more": False}

    async def _with_images(self, chat: Json) -> Json:
        if not self._image_hosts:
            return chat
        from agl_ray.llm_proxy.images import with_fetched_images  # it loads transformers

        return await with_fetched_images(chat, self._image_hosts)

    async def _sample(self, wire_format: Any, route: str, body: Json, caller: Caller) -> Json:
        policy = self._policy_for(route, body)
        checked, requests = await caller.compute(wire_format.parse, body)
        recorded = {RECORDED: bool(caller.attempt)}

        def on_piece(index: int, piece: ChatResponse) -> None:
            assert caller.on_part
            caller.on_part(wire_format.part(checked, index, piece, policy.codec.decode) | recorded)

        responses = await policy.complete(checked.model, requests, caller, on_piece if caller.on_part else None)
        if requests[0].top_logprobs:  # decoding them all would hold up other calls
            whole = await asyncio.to_thread(wire_format.completion, checked, responses, policy.codec.decode)
        else:
            whole = wire_format.completion(checked, responses, policy.codec.decode)
        return whole | recorded

    def _is_hosted(self, body: Json) -> bool:
        if self._policy is None:
            return True
        if self._hosted is None:
            return False
        name = body.get("model")
        if self._hosted.replaces_policy:
            return not (isinstance(name, str) and self._policy.roles.get(name) == "frozen")
        return self._hosted.serves(name)

    def _policy_for(self, feature: str, body: Json) -> "Recorder":
        if self._policy is None or self._is_hosted(body):
            raise unsupported(feature, "It is only for the model being trained, not for a hosted one.")
        return self._policy


_ROUTES: dict[str, tuple[Any, Callable[[Json], EventWriter] | None]] = {
    "chat/completions": (Endpoint.chat_completions, ChatEvents),
    "completions": (Endpoint.completions, CompletionEvents),
    "responses": (Endpoint.responses, ResponseEvents),
    "messages": (Endpoint.messages, MessageEvents),
    "messages/count_tokens": (Endpoint.count_tokens, None),
}


def proxy_app(endpoint: Endpoint, max_calls: int = 4096, last_outage: Callable[[], float] = lambda: 0.0) -> Starlette:
    """`last_outage` returns when the sampler was last down, by `time.monotonic`."""
    return Starlette(routes=[Route("/{path:path}", _Routes(endpoint, max_calls, last_outage))])


class _Routes:
    """The ASGI app: it checks access, limits the calls in flight, and hands each body to the endpoint."""

    def __init__(self, endpoint: Endpoint, max_calls: int, last_outage: Callable[[], float]) -> None:
        self._endpoint, self._max_calls, self._calls = endpoint, max_calls, 0
        self._routes = _ROUTES | {route: (_as_method(answer), None) for route, answer in endpoint.extra_routes.items()}
        self._token, self._last_outage = access.token(), last_outage
        self._refused: deque[tuple[object, str]] = deque(maxlen=_REFUSALS_REMEMBERED)
        self._steady_since = time.monotonic()  # when a call was last refused with no record of it in the store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            response = await self._answer(request, send)
        except (ChatError, Refusal) as error:
            response = error_response(request, error)
        if response:
            await response(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        """The response to send, or None if the reply has been streamed already."""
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
        content = await read_body(request, self._endpoint.max_body_bytes)
        notices: Notices = {}
        body = _parse_json(content, notices)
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
        is_large = len(content) > _LARGE_BYTES
        caller = Caller(attempt, hung_up, asyncio.Event(), traced_as, in_judge, agent, sent, is_large, notices, body)
        method, writer = self._routes[route]
        self._calls += 1
        try:
            if not (writer and body.get("stream")):
                return _json(await self._call(method, body, caller))
            await _stream(request, send, lambda caller: self._call(method, body, caller), caller, writer(body))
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
    request: Request, send: Send, answer: Callable[[Caller], Awaitable[Json]], caller: Caller, writer: EventWriter
) -> None:
    """Sends the reply as it is sampled, and its end once it is recorded. A request that is refused gets its status."""
    begun, has_news = False, asyncio.Event()
    parts: deque[Json] = deque()  # they wait here, so that a slow reader does not hold up the sampler

    def on_part(part: Json) -> None:
        parts.append(part)
        has_news.set()

    def new_events() -> str:
        has_news.clear()
        return "".join(event for _ in range(len(parts)) for event in writer.add(parts.popleft()))

    async def write(text: str, more: bool) -> None:
        nonlocal begun
        if not begun:
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            begun = True
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    work = asyncio.ensure_future(answer(replace(caller, on_part=on_part)))
    work.add_done_callback(lambda _: has_news.set())
    try:
        while not work.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(has_news.wait(), KEEP_ALIVE_S)
            if not work.done() and caller.accepted.is_set():
                keep_alive = named_event("ping") if _is_anthropic_client(request) else ": keep-alive\n\n"
                await write(new_events() or keep_alive, more=True)
        whole = work.result()
        await write(new_events() + "".join(writer.finish(whole)), more=False)
    except ChatError as error:
        if not begun:
            raise
        await write(writer.fail(error), more=False)
    finally:
        work.cancel()


def _call_try(retry: str, content: bytes, traced_as: str | None) -> CallTry | None:
    """Identifies a call across its retries. The tracer's span, if there is one, tells two identical calls apart."""
    if not re.fullmatch(r"[0-9]{1,6}", retry):
        return None
    return CallTry(traced_as or hashlib.blake2b(content, digest_size=16).hexdigest(), int(retry))


def _parse_json(content: bytes, notices: Notices) -> Json:
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        if (body := _parse_with_lone_surrogates(content)) is None:
            raise ChatError(400, "invalid_request", f"The body is not JSON: {error}.") from None
        notices["lone_surrogate"] = "A request held half of a surrogate pair, which is replaced by U+FFFD."
    if not isinstance(body, dict):
        raise ChatError(400, "invalid_request", "The body must be a JSON object.")
    return body


def _parse_with_lone_surrogates(content: bytes) -> Any:
    """JavaScript leaves half a pair when it cuts a tool's output inside an emoji. None if that is not the fault."""
    try:
        text, count = _SURROGATE.subn("\ufffd", json.dumps(json.loads(content.decode()), ensure_ascii=False))
        return from_json(text, allow_inf_nan=False) if count else None
    except (ValueError, RecursionError):
        return None


def _json(value: Any) -> Response:
    return Response(json.dumps(value), media_type="application/json")


def _is_anthropic_client(request: Request) -> bool:
    return "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers


def _error_body(request: Request, error: ChatError) -> Json:
    return anthropic_messages.error_body(error) if _is_anthropic_client(request) else openai_chat.error_body(error)


def error_response(request: Request, error: ChatError | Refusal) -> JSONResponse:
    """The error in the format of the vendor whose SDK is calling, so that its retries work."""
    if isinstance(error, Refusal):
        error = ChatError(error.status, _REFUSAL_CODES.get(error.status, "invalid_request"), str(error))
    headers = {"Retry-After": "2"} if error.status in (429, 503) else None
    return JSONResponse(_error_body(request, error), error.status, headers)
