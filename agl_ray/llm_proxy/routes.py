"""The proxy's HTTP routes."""

import asyncio
import json
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from pydantic_core import from_json

from agl_ray.llm_proxy import anthropic_messages, openai_chat
from agl_ray.llm_proxy.chat import Caller, ChatError
from agl_ray.llm_proxy.hosted import HostedModels
from agl_ray.serving import BodyError, read_body
from agl_ray.tracer.chat_spans import RECORDED, SPAN_HEADER, span_identity

if TYPE_CHECKING:
    from agl_ray.llm_proxy.recorder import Recorder

MAX_BODY_BYTES = 16 * 2**20


def proxy_app(policy: "Recorder | None", hosted: HostedModels | None = None) -> FastAPI:
    """A call goes to a hosted model if it names one, and otherwise to the policy."""

    async def complete(request: Request, body: dict[str, Any]) -> dict[str, Any]:
        ids, traced_as = request.path_params, request.headers.get(SPAN_HEADER)
        hung_up = asyncio.create_task(_disconnect(request))
        caller = Caller(
            (ids["rollout"], ids["attempt"]) if ids else None, hung_up, traced_as if span_identity(traced_as) else None
        )
        try:
            if hosted and (policy is None or hosted.serves(body.get("model"))):
                return await hosted.complete(body, caller)
            assert policy
            checked, chat = openai_chat.parse(body)
            response = await policy.complete(chat, caller)
            return openai_chat.completion(checked, response, policy.codec.decode) | {RECORDED: bool(ids)}
        except ConnectionError as error:
            raise ChatError(503, "store_error", f"The call could not be recorded. {error}") from None
        finally:
            hung_up.cancel()

    async def chat_completions(request: Request) -> Response:
        body = await _read_json(request)
        whole = await complete(request, body)
        return _events(openai_chat.as_events(body, whole)) if body.get("stream") else _json(whole)

    async def messages(request: Request) -> Response:
        body = await _read_json(request)
        chat, tool_names = await asyncio.to_thread(anthropic_messages.to_chat, body)  # it may import LiteLLM
        whole = anthropic_messages.from_chat(await complete(request, chat), tool_names)
        return _events(anthropic_messages.as_events(whole)) if body.get("stream") else _json(whole)

    async def models(request: Request) -> Response:
        names = [*([policy.model_name] if policy else []), *(hosted.names if hosted else [])]
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "agl-ray"} for name in names]
        return _json({"object": "list", "data": listed})

    async def health(request: Request) -> Response:
        return _json({"status": "ok"})

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, ChatError):
            message = f"There is no {request.method} {request.url.path}. This endpoint serves POST chat/completions."
            error = ChatError(404, "unknown_route", message)
        vendor = anthropic_messages if request.url.path.endswith("/messages") else openai_chat
        return _json(vendor.error_body(error), error.status)

    app = FastAPI(openapi_url=None, exception_handlers={ChatError: refuse, 404: refuse, 405: refuse})
    for root in ("/rollout/{rollout}/attempt/{attempt}", ""):
        for base in (f"{root}/v1", root):
            app.add_route(f"{base}/chat/completions", chat_completions, methods=["POST"])
            app.add_route(f"{base}/v1/messages", messages, methods=["POST"])  # Anthropic's client adds a /v1 itself
            app.add_route(f"{base}/models", models)
    app.add_route("/health", health)
    return app


async def _read_json(request: Request) -> dict[str, Any]:
    if "origin" in request.headers:
        raise ChatError(403, "browser_request", "The proxy does not answer web pages.")
    try:
        body = from_json(await read_body(request, MAX_BODY_BYTES), allow_inf_nan=False)
    except BodyError as error:
        raise ChatError(
            error.status, "request_too_large" if error.status == 413 else "invalid_request", str(error)
        ) from None
    except ValueError as error:
        raise ChatError(400, "invalid_request", f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ChatError(400, "invalid_request", "The body must be a JSON object.")
    return body


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


def _events(events: Any) -> Response:
    return Response("".join(events), media_type="text/event-stream")


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
