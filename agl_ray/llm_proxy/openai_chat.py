"""OpenAI's chat completions format. A field is honoured, overridden with a notice, or refused; never ignored."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agl_ray.llm_proxy.chat import ChatError, ChatRequest, ChatResponse
from agl_ray.tracer.chat_spans import RECORDED
from agl_ray.types.training import Message

MAX_MESSAGES = 10_000

# Each table maps a field to the values that mean "not used".
_OVERRIDDEN: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "seed": (),
}
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "top_logprobs": (0,),
    "modalities": (["text"],),
}
# These say nothing about the reply.
_WITHOUT_EFFECT = {
    "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier", "parallel_tool_calls",
    "return_token_ids",
}  # fmt: skip


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


def parse(fields: dict[str, Any]) -> tuple[Body, ChatRequest]:
    try:
        body = Body.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"]))
        raise ChatError(400, "invalid_request", f"{param or 'The body'}: {problem['msg']}.", param or None) from None
    extras = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name in extras.keys() - _OVERRIDDEN.keys() - _WITHOUT_EFFECT:
        if extras[name] not in _REFUSED.get(name, ()):
            raise _unsupported(name)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    return body, ChatRequest(
        messages=[_message(message, f"messages.{index}") for index, message in enumerate(body.messages)],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        stops=[stop for stop in stops if stop],
        overridden=[name for name, unused in _OVERRIDDEN.items() if name in extras and extras[name] not in unused],
    )


def _unsupported(param: str) -> ChatError:
    return ChatError(400, "unsupported_parameter", f"This endpoint does not support `{param}`. Leave it out.", param)


def _message(message: _Message, param: str) -> Message:
    if used := [name for name, value in (message.model_extra or {}).items() if value]:
        raise _unsupported(f"{param}.{used[0]}")
    content = message.content or ""
    if isinstance(content, list):
        if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in content):
            raise ChatError(400, "unsupported_content", f"{param}.content: only text parts are supported.", param)
        content = "\n".join(part["text"] for part in content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def completion(body: Body, response: ChatResponse, decode: Callable[[list[int]], str]) -> dict[str, Any]:
    reply = response.reply
    logprobs = None
    if body.logprobs:
        tokens = [decode([token]) for token in reply.ids]
        logprobs = {
            "content": [
                {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
                for token, logprob in zip(tokens, reply.logprobs, strict=True)
            ]
        }
    message = {"role": "assistant", "content": response.text}
    return {
        "id": response.id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.model,
        "choices": [{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}],
        "usage": {
            "prompt_tokens": response.prompt_tokens,
            "completion_tokens": len(reply.ids),
            "total_tokens": response.prompt_tokens + len(reply.ids),
        },
    }


def as_events(body: dict[str, Any], whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion, replayed as server-sent events."""
    head = {name: whole.get(name) for name in ("id", "created", "model", RECORDED)} | {
        "object": "chat.completion.chunk"
    }
    chunks: list[dict[str, Any]] = []
    for choice in whole["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        place = {"index": choice["index"], "finish_reason": None}
        chunks.append({"choices": [place | {"delta": delta, "logprobs": choice.get("logprobs")}]})
        chunks.append({"choices": [place | {"delta": {}, "finish_reason": choice["finish_reason"]}]})
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append({"choices": [], "usage": whole.get("usage")})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def error_body(error: ChatError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
