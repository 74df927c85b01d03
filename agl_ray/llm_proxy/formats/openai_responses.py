"""Converts OpenAI's Responses API to and from chat completions."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import MAX_MESSAGES, Fields, Json, check, invalid, named_event, unsupported
from agl_ray.llm_proxy.formats.openai_chat import tool_call
from agl_ray.types.calls import Message

_LOGPROBS = "message.output_text.logprobs"
_INSTRUCTED = "-i"  # ends the id of a response whose first message is its instructions, which are not inherited
_ID = re.compile(rf"resp_(?P<attempt>.+)-(?P<call>[0-9]{{1,9}})(?P<instructed>{_INSTRUCTED})?")


class _Reasoning(Fields):
    effort: str | None = None


class _Text(Fields):
    format: Json | None = None
    verbosity: str | None = None


class _Body(Fields):
    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    stream_options: Json | None = None


def previous_call(fields: Json, attempt_id: str | None) -> tuple[int, bool] | None:
    """The call that `previous_response_id` names, and whether its first message is its instructions."""
    if (given := fields.get("previous_response_id")) is None:
        return None
    if not (match := _ID.fullmatch(str(given))) or match["attempt"] != attempt_id:
        raise unknown_response_error()
    return int(match["call"]), bool(match["instructed"])


def unknown_response_error() -> ChatError:
    message = "previous_response_id: it is no response of the trained model in this episode. Send the history as input."
    return ChatError(400, "previous_response_not_found", message, "previous_response_id")


def to_chat(fields: Json, history: Sequence[Message] = ()) -> Json:
    """The same request as a chat completion. Fields that are not named here pass through unchanged."""
    body = check(_Body, fields)
    if chat_only := [name for name in ("n", "messages") if name in body.others()]:
        raise unsupported(chat_only[0])
    if nested := [index for index, tool in enumerate(body.tools or ()) if "function" in tool]:
        raise invalid(f"tools.{nested[0]}", "in Responses, name and parameters stand beside type, not under function")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    text, reasoning = body.text or _Text(), body.reasoning or _Reasoning()
    text.refuse_others("text")
    # Reasoning comes back whole and in plain text, which serves for a summary and for encrypted content alike.
    reasoning.refuse_others("reasoning", "summary", "generate_summary")
    if unknown := set(body.include or ()) - {_LOGPROBS, "reasoning.encrypted_content"}:
        raise unsupported(f"include={min(unknown)}")
    chat = {
        "messages": [*instructions, *history, *_messages(items)],
        "max_tokens": body.max_output_tokens,
        "tools": [_nested(tool, "function") for tool in body.tools or ()] or None,
        "tool_choice": _nested(body.tool_choice, "function"),
        "response_format": _nested(text.format, "json_schema"),
        "verbosity": text.verbosity,
        "reasoning_effort": reasoning.effort,
        "logprobs": True if _LOGPROBS in (body.include or ()) else None,
    }
    return body.others() | {name: value for name, value in chat.items() if value is not None}


def _nested(value: Any, kind: str) -> Any:
    """Turns Responses' `{"type": kind, ...}` into a chat completion's `{"type": kind, kind: {...}}`."""
    if isinstance(value, dict) and value.get("type") == kind:
        return {"type": kind, kind: {name: field for name, field in value.items() if name != "type"}}
    return value


def _messages(items: list[Json]) -> list[Message]:
    messages: list[Message] = []

    def reply(*closed_by: str) -> Message:
        """The items of one reply make one message: its reasoning, then its text, then its calls."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        param = f"input.{index}"
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                reply("content", "tool_calls")["content"] = _content(content, param)
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _content(content, param)})
            case {"type": "message"}:
                raise invalid(param, "a message needs content, and the role user, assistant, system or developer")
            case {"type": "reasoning"}:
                thought = _content(item.get("content") or item.get("summary") or "", param)
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                reply().setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output, param)})
            case _:
                raise invalid(param, "it must be a whole message, reasoning, function_call or function_call_output")
    return messages


def _content(given: Any, param: str) -> Any:
    if isinstance(given, str):
        return given
    parts: list[Json] = []
    for part in given if isinstance(given, list) else [None]:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise invalid(param, "its content must be text, or a list of text and image parts")
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def from_chat(body: Json, completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    message, cut = choice["message"], choice["finish_reason"] == "length"
    name, status = completion["id"].removeprefix("chatcmpl-"), "incomplete" if cut else "completed"
    output: list[Json] = []
    if thought := message.get("reasoning_content"):
        part: Json = {"type": "reasoning_text", "text": thought}
        output.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [part]})
    if message.get("content") or not message.get("tool_calls"):
        logprobs = (choice.get("logprobs") or {}).get("content") or []
        part = {"type": "output_text", "text": message.get("content") or "", "annotations": [], "logprobs": logprobs}
        item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [part]}
        output.append(item)
    for call in message.get("tool_calls") or ():
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        output.append({"type": "function_call", **ids, **call["function"], "status": "completed"})
    reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        **{key: body.get(key) for key in ("instructions", "max_output_tokens", "metadata", "previous_response_id")},
        "id": f"resp_{name}{_INSTRUCTED if body.get('instructions') else ''}",
        "object": "response",
        "created_at": completion["created"],
        "model": completion.get("model") or "",
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": output,
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": usage.get("prompt_tokens", 0),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.get("completion_tokens", 0),
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.get("total_tokens", 0),
        },
    }


def as_events(body: Json, response: Json) -> Iterator[str]:
    """A finished response, replayed as server-sent events."""
    numbers = count()

    def event(kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(numbers), **fields)

    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield event("created", response=begun)
    yield event("in_progress", response=begun)
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield event("output_item.added", output_index=index, item=item | empty | {"status": "in_progress"})
        if item["type"] == "function_call":
            yield event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
        for part in item.get("content", ()):
            place["content_index"] = 0
            logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield event("content_part.added", **place, part=part | {"text": ""} | {name: [] for name in logprobs})
            yield event(f"{part['type']}.delta", **place, **logprobs, delta=part["text"])
            yield event(f"{part['type']}.done", **place, **logprobs, text=part["text"])
            yield event("content_part.done", **place, part=part)
        yield event("output_item.done", output_index=index, item=item)
    # Also for a reply that was cut, as its status says: the SDK's stream helper raises on any other last event.
    yield event("completed", response=response)
