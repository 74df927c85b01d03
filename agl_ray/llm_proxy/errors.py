"""Error responses in the format of the vendor whose SDK is calling, so that its retries work."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats import anthropic_messages, openai_chat
from agl_ray.utils.access import Refusal

_CODES = {401: "invalid_api_key", 403: "browser_request", 413: "request_too_large"}


def is_anthropics(request: Request) -> bool:
    return "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers


def error_body(request: Request, error: ChatError) -> dict[str, Any]:
    return anthropic_messages.error_body(error) if is_anthropics(request) else openai_chat.error_body(error)


def error_response(request: Request, error: ChatError | Refusal) -> JSONResponse:
    if isinstance(error, Refusal):
        error = ChatError(error.status, _CODES.get(error.status, "invalid_request"), str(error))
    headers = {"Retry-After": "2"} if error.status in (429, 503) else None
    return JSONResponse(error_body(request, error), error.status, headers)
