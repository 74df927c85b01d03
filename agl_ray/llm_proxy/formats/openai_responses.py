"""Converts OpenAI's Responses API to and from chat completions."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import (
    MAX_MESSAGES,
    Fields,
    Json,
    Notices,
    check,
    invalid,
    not_applied,
    unsupported,
)
from agl_ray.llm_proxy.formats.responses_tools import CALLS, Tools, read_call, result_text
from agl_ray.types.calls import Message

_LOGPROBS = "message.output_text.logprobs"
# Each adds to items that are never in a reply of ours, but for reasoning, which is returned as plain text.
_IDLE_INCLUDES = {
    "reasoning.encrypted_content", "web_search_call.results", "web_search_call.action.sources",
    "message.input_image.image_url", "computer_call_output.output.image_url", "code_interpreter_call.outputs",
    "file_search_call.results",
}  # fmt: skip
_INSTRUCTED = "-i"  # ends the id of a response whose first message is its instructions, which are not inherited
_ID = re.compile(rf"resp_(?P<attempt>.+)-(?P<call>[0-9]{{1,9}})(?P<instructed>{_INSTRUCTED})?")
PART = "-part"  # with a number, ends the id of a streamed item that continues the reasoning or text of an earlier one
_ITEM_ID = re.compile(rf"(rs|msg)_(?P<reply>.+?)({PART}[0-9]+)?")


class _Reasoning(Fields):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None


class _Text(Fields):
    format: Json | None = None
    verbosity: str | None = None


class _Update(Fields):
    """An item of the input that changes the request's settings."""

    reasoning: _Reasoning | None = None
    text: _Text | None = None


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
    top_logprobs: int | None = None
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


def to_chat(fields: Json, notices: Notices, history: Sequence[Message] = ()) -> Json:
    """The same request as a chat completion. Fields that are not named here pass through unchanged."""
    body = check(_Body, fields)
    if chat_only := [name for name in ("n", "messages", "functions", "function_call") if name in body.others()]:
        raise unsupported(chat_only[0])
    if unknown := set(body.include or ()) - _IDLE_INCLUDES - {_LOGPROBS}:
        raise unsupported(f"include={min(unknown)}")
    if isinstance(cache := fields.get("prompt_cache_options"), dict) and cache.get("prewarm"):
        raise unsupported("prompt_cache_options.prewarm", "Leave this request out: prompts are cached as they come.")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    tools = Tools(body.tools or [], items, notices)
    text, reasoning = _settings(body, items, notices)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = [*instructions, *history, *_messages(items)]
    chat = {
        "messages": _without_earlier_reasoning(messages) if reasoning.context == "current_turn" else messages,
        "max_tokens": body.max_output_tokens,
        "tools": tools.functions or None,
        "tool_choice": tools.choice(body.tool_choice),
        "response_format": _nested(text.format, "json_schema"),
        "verbosity": text.verbosity,
        "reasoning_effort": reasoning.effort,
        "logprobs": True if body.top_logprobs or _LOGPROBS in (body.include or ()) else None,
        "top_logprobs": body.top_logprobs or None,
    }
    return body.others() | {name: value for name, value in chat.items() if value is not None}


def _settings(body: _Body, items: list[Json], notices: Notices) -> tuple[_Text, _Reasoning]:
    """The request's `text` and `reasoning`, after the updates in its input."""
    text, reasoning = body.text or _Text(), body.reasoning or _Reasoning()
    for index, item in enumerate(items):
        if item.get("type") == "configuration_update":
            update = check(_Update, item, f"input.{index}")
            if "tools" in update.others():
                raise unsupported(f"input.{index}.tools", "Send the new list as the request's tools.")
            update.refuse_others(f"input.{index}", "type", "id")
            if update.text:
                text = text.model_copy(update=update.text.model_dump(exclude_none=True))
            if update.reasoning:
                reasoning = reasoning.model_copy(update=update.reasoning.model_dump(exclude_none=True))
    text.refuse_others("text")
    # Reasoning comes back whole and in plain text, which serves for a summary too.
    reasoning.refuse_others("reasoning", "summary", "generate_summary")
    if reasoning.mode not in (None, "standard"):
        notices |= not_applied("reasoning.mode")
    if reasoning.context == "all_turns":
        notices |= not_applied("reasoning.context", "the chat template decides which earlier reasoning is shown")
    return text, reasoning


def _without_earlier_reasoning(messages: list[Message]) -> list[Message]:
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    earlier = [{key: value for key, value in each.items() if key != "reasoning_content"} for each in messages[:start]]
    return earlier + messages[start:]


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
        continues = index > 0 and _are_of_one_reply(items[index - 1], item)
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                message = reply() if continues else reply("content", "tool_calls")
                _extend(message, "content", _content(content, param))
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _content(content, param)})
            case {"type": "message"}:
                raise invalid(param, "a message needs content, and the role user, assistant, system or developer")
            case {"type": "reasoning"}:
                thought = _content(item.get("content") or item.get("summary") or "", param)
                message = reply() if continues else reply("reasoning_content", "content", "tool_calls")
                _extend(message, "reasoning_content", thought)
            case {"type": kind} if kind in CALLS:
                reply().setdefault("tool_calls", []).append(read_call(item, param))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                messages.append(_result(item, _content(output, param)))
            case {"type": "current_time_reminder", "current_time": now}:
                messages.append({"role": "system", "content": f"The current time is {now}."})
            case {"type": "additional_tools" | "configuration_update"}:
                pass  # read with the tools and the settings
            case _ if (text := result_text(item)) is not None:
                messages.append(_result(item, text))
            case _:
                raise invalid(param, "it must be a whole message, reasoning, or a call or output of the agent's tools")
    return messages


def _are_of_one_reply(first: Json, second: Json) -> bool:
    """By their ids, since a stream has an item for each change between reasoning and text, in any order."""
    one, other = (_ITEM_ID.fullmatch(str(item.get("id"))) for item in (first, second))
    return bool(one and other and one["reply"] == other["reply"] and first["id"] != second["id"])


def _extend(message: Message, field: str, content: Any) -> None:
    before = message.get(field) or ""
    if isinstance(before, str) and isinstance(content, str):
        message[field] = before + content
    elif before:
        raise invalid("input", "the items of one reply must hold only text")
    else:
        message[field] = content


def _result(item: Json, content: Any) -> Message:
    # A local shell's output has the id of its call in `id`.
    return {"role": "tool", "tool_call_id": item.get("call_id") or item.get("id"), "content": content}


def _content(given: Any, param: str) -> Any:
    if isinstance(given, str):
        return given
    parts: list[Json] = []
    for part in given if isinstance(given, list) else [None]:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_file", "file_data": str(data), **others}:
                parts.append({"type": "file", "file": {"file_data": data, "filename": others.get("filename")}})
            case {"type": "input_image", "image_url": str(url), **others}:
                detail = {"detail": others["detail"]} if others.get("detail") else {}
                parts.append({"type": "image_url", "image_url": {"url": url, **detail}})
            case _:
                raise invalid(param, "its content must be text, or a list of text, image and inline file parts")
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
    if calls := message.get("tool_calls"):
        tools = Tools(body.get("tools") or [], [] if isinstance(body["input"], str) else body["input"], {})
        output += map(tools.call_item, calls)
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
