"""Converts Anthropic's Messages API to and from chat completions."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import MAX_MESSAGES, Fields, Json, check, invalid, named_event, unsupported
from agl_ray.llm_proxy.formats.openai_chat import tool_call

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_NO_THREAD = "thread_not_found"
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_TOOL_CHOICES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none"}


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Fields):
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None


class _Thread(Fields):
    type: Literal["create", "continue"]


class _Body(Fields):
    thread: _Thread | None = None
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None


def to_chat(fields: Json) -> Json:
    """The same request as a chat completion. Fields that are not named here pass through unchanged."""
    body = check(_Body, fields)
    if body.thread and body.thread.type == "continue":  # on this error, the SDK sends the history by itself
        raise ChatError(404, _NO_THREAD, "thread: this endpoint keeps no threads. Send the whole history.", "thread")
    output_config = body.output_config or _OutputConfig()
    output_config.refuse_others("output_config")
    if body.tool_choice:
        body.tool_choice.refuse_others("tool_choice")
    messages = [{"role": "system", "content": _content(body.system, "system")}] if body.system else []
    for index, message in enumerate(body.messages):
        blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
        message.refuse_others(f"messages.{index}")
        param = f"messages.{index}.content"
        messages += [_reply(blocks, param)] if message.role == "assistant" else _turn(message.role, blocks, param)
    chat: Json = {
        "messages": messages,
        "continue_final_message": True if body.messages[-1].role == "assistant" else None,
        "stop": body.stop_sequences,
        "tools": [_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools or ())] or None,
        "reasoning_effort": output_config.effort,
    }
    if choice := body.tool_choice:
        chat["tool_choice"] = _TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}})
        chat["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
    chat["response_format"] = output = output_config.format or body.output_format
    if output:
        schema = {"name": "reply", "schema": output.get("schema")}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if chat_only := [name for name in ("n", "logprobs") if name in body.others()]:
        raise unsupported(chat_only[0])
    return body.others() | {name: value for name, value in chat.items() if value is not None}


def _tool(given: Json, param: str) -> Json:
    if given.get("type") not in (None, "custom"):
        raise unsupported(f"{param}.type={given['type']}", "Give only tools with an input_schema.")
    tool = check(_Tool, given, param)
    tool.refuse_others(param, "type", "eager_input_streaming")
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _reply(blocks: list[Json], param: str) -> Json:
    message: Json = {"role": "assistant"}
    texts = []
    for index, block in enumerate(blocks):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
                if block.get("signature"):  # a hosted model's, which wants it back
                    message.setdefault("thinking_blocks", []).append(block)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                call = tool_call(call_id, name, json.dumps(arguments, ensure_ascii=False))
                message.setdefault("tool_calls", []).append(call)
            case _:
                raise invalid(f"{param}.{index}", "it must be a whole text, thinking or tool_use block")
    return message | {"content": "\n".join(texts)}


def _turn(role: str, blocks: list[Json], param: str) -> list[Json]:
    results, rest = [], []
    for index, block in enumerate(blocks):
        if block.get("type") != "tool_result":
            rest.append(block)
            continue
        content = _content(block.get("content") or "", f"{param}.{index}.content")
        if block.get("is_error"):  # a chat has no such flag
            label = {"type": "text", "text": "Error:"}
            content = f"Error: {content}" if isinstance(content, str) else [label, *content]
        results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})
    if rest or not results:
        results.append({"role": role, "content": _content(rest, param)})
    return results


def _content(blocks: Any, param: str) -> Any:
    if isinstance(blocks, str):
        return blocks
    parts: list[Json] = []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "source": dict(source)}:
                url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise invalid(param, "each block must be text, an image or a tool_result")
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts


def from_chat(body: Json, completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    message, stop_string = choice["message"], choice.get("stop_reason")
    blocks = list(message.get("thinking_blocks") or ())
    if message.get("reasoning_content") and not blocks:
        blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": ""})
    if message.get("content") or not message.get("tool_calls"):
        blocks.append({"type": "text", "text": message.get("content") or ""})
    blocks += map(_tool_use, message.get("tool_calls") or ())
    return {
        "id": f"msg_{completion['id'].removeprefix('chatcmpl-')}",
        "type": "message",
        "role": "assistant",
        "model": completion.get("model") or "",
        "content": blocks,
        "stop_reason": _STOP_REASONS.get(choice["finish_reason"], "stop_sequence" if stop_string else "end_turn"),
        "stop_sequence": stop_string,
        "usage": {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)},
    }


def _tool_use(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = dict(json.loads(function["arguments"] or "{}"))
    except (ValueError, TypeError):  # a hosted model's
        return {"type": "text", "text": json.dumps(function)}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def as_events(body: Json, message: Json) -> Iterator[str]:
    """A finished message, replayed as server-sent events."""
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    yield named_event("message_start", message=message | empty | {"usage": message["usage"] | {"output_tokens": 0}})
    for index, block in enumerate(message["content"]):
        kind, deltas = block["type"], []
        if kind == "tool_use":
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            block = block | {"input": {}}
        for name in ("text", "thinking", "signature"):
            if name in block:
                deltas.append({"type": f"{name}_delta", name: block[name]})
                block = block | {name: ""}
        yield named_event("content_block_start", index=index, content_block=block)
        yield from (named_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield named_event("content_block_stop", index=index)
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    yield named_event("message_delta", delta=ending, usage=message["usage"])
    yield named_event("message_stop")


def error_body(error: ChatError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Clients know this error by its first words, and compact their history on it.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    details = {"details": {"error_code": error.code}} if error.code == _NO_THREAD else {}
    return {"type": "error", "error": {"type": kind, "message": start + str(error), **details}}
