"""The proxy's HTTP routes."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from agl_ray.llm_proxy import openai_chat
from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.recorder import Recorder

MAX_BODY_BYTES = 16 * 2**20


def proxy_app(recorder: Recorder) -> FastAPI:
    async def chat_completions(request: Request) -> Response:
        body, chat = openai_chat.parse(await _read_body(request))
        ids = request.path_params
        hung_up = asyncio.create_task(_disconnect(request))
        try:
            response = await recorder.complete(chat, (ids["rollout"], ids["attempt"]) if ids else None, hung_up)
        finally:
            hung_up.cancel()
        whole = openai_chat.completion(body, response, recorder.codec.decode)
        if body.stream:
            return Response("".join(openai_chat.as_events(body, whole)), media_type="text/event-stream")
        return JSONResponse(whole)

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, ChatError):
            message = f"There is no {request.method} {request.url.path}. This endpoint serves POST chat/completions."
            error = ChatError(404, "unknown_route", message)
        return JSONResponse(openai_chat.error_body(error), error.status)

    app = FastAPI(openapi_url=None, exception_handlers={ChatError: refuse, 404: refuse, 405: refuse})
    for attempt in ("/rollout/{rollout}/attempt/{attempt}", ""):
        for version in ("/v1", ""):
            app.add_route(f"{attempt}{version}/chat/completions", chat_completions, methods=["POST"])
    return app


async def _read_body(request: Request) -> bytes:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise ChatError(413, "request_too_large", f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ChatError(400, "invalid_request", "The body ended early.") from None
    return bytes(data)


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
