"""Anthropic's Messages format, translated to and from chat completions by LiteLLM."""

import json
from collections.abc import Iterator
from typing import Any

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.lite import import_litellm

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


def _adapter() -> Any:
    import_litellm()
    from litellm.llms.anthropic.messages.adapters.transformation import LiteLLMAnthropicMessagesAdapter

    return LiteLLMAnthropicMessagesAdapter()


def to_chat(body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The request as a chat completion's, and the tool names that had to be shortened."""
    if not isinstance(body.get("messages"), list):
        raise ChatError(400, "invalid_request", "messages: it must be a list.", "messages")
    try:
        chat, tool_names = _adapter().translate_anthropic_to_openai({"model": ""} | body)[:2]
    except Exception as error:
        raise ChatError(400, "invalid_request", f"This is not a Messages request: {error!r}") from None
    return dict(chat), tool_names


def from_chat(completion: dict[str, Any], tool_names: dict[str, str]) -> dict[str, Any]:
    response = import_litellm().ModelResponse(**completion)
    return dict(_adapter().translate_openai_response_to_anthropic(response, tool_names))


def as_events(message: dict[str, Any]) -> Iterator[str]:
    """A finished message, replayed as server-sent events."""

    def event(kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    yield event("message_start", message=message | {"content": [], "stop_reason": None})
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            yield event("content_block_start", index=index, content_block=block | {"input": {}})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield event("content_block_delta", index=index, delta=delta)
        elif kind in ("text", "thinking"):
            yield event("content_block_start", index=index, content_block=block | {kind: ""})
            yield event("content_block_delta", index=index, delta={"type": f"{kind}_delta", kind: block[kind]})
        else:
            yield event("content_block_start", index=index, content_block=block)
        yield event("content_block_stop", index=index)
    ending = {name: message.get(name) for name in ("stop_reason", "stop_sequence")}
    yield event("message_delta", delta=ending, usage=message["usage"])
    yield event("message_stop")


def error_body(error: ChatError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
