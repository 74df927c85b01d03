"""Converts Anthropic's Messages API to and from chat completions."""

import json
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import Field

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.anthropic_tools import Tools
from agl_ray.llm_proxy.formats.content import document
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


class _OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None
    task_budget: Json | None = None


class _TurnConfig(Fields):
    effort: str | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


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


def to_chat(fields: Json, notices: Notices) -> Json:
    """The same request as a chat completion. Fields that are not named here pass through unchanged."""
    body = check(_Body, fields)
    if body.thread and body.thread.type == "continue":  # on this error, the SDK sends the history by itself
        raise ChatError(404, _NO_THREAD, "thread: this endpoint keeps no threads. Send the whole history.", "thread")
    output_config = body.output_config or _OutputConfig()
    output_config.refuse_others("output_config")
    if body.tool_choice:
        body.tool_choice.refuse_others("tool_choice")
    if output_config.task_budget:
        notices |= not_applied("task_budget")
    tools = Tools(body.tools or [])
    messages = _Conversation(tools, notices).messages(body)
    efforts = [each.output_config.effort for each in _this_turn(body.messages) if each.output_config]
    chat: Json = {
        "messages": messages,
        "continue_final_message": True if body.messages[-1].role == "assistant" else None,
        "stop": body.stop_sequences,
        "tools": tools.offered or None,
        "reasoning_effort": next(filter(None, reversed(efforts)), output_config.effort),
    }
    if choice := body.tool_choice:
        chat["tool_choice"] = _TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}})
        chat["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
    chat["response_format"] = output = output_config.format or body.output_format
    if output:
        schema = {"name": "reply", "schema": output.get("schema")}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if chat_only := [
        name for name in ("n", "logprobs", "top_logprobs", "functions", "function_call") if name in body.others()
    ]:
        raise unsupported(chat_only[0])
    return body.others() | {name: value for name, value in chat.items() if value is not None}


def _this_turn(messages: list[_Message]) -> list[_Message]:
    """The messages after the last one of the user."""
    return list(takewhile(lambda message: message.role != "user", reversed(messages)))[::-1]


def _reply(blocks: list[Json], param: str) -> Json:
    message: Json = {"role": "assistant"}
    texts: list[str] = []
    for index, block in enumerate(blocks):
        match block:
            case {"type": "text", "text": str(text)} if texts and blocks[index - 1]["type"] == "thinking":
                texts[-1] += text  # a stream splits one text where the model went back to reasoning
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


class _Conversation:
    """Reads a request's messages in order, and applies to its tools the changes that they make."""

    def __init__(self, tools: Tools, notices: Notices) -> None:
        self._tools, self._notices = tools, notices

    def messages(self, body: _Body) -> list[Json]:
        messages = [{"role": "system", "content": self._content(body.system, "system")}] if body.system else []
        turn_start = len(body.messages) - len(_this_turn(body.messages))
        for index, message in enumerate(body.messages):
            message.refuse_others(f"messages.{index}")
            if message.content is None and not message.output_config:
                raise invalid(f"messages.{index}.content", "Field required")
            content, param = message.content or "", f"messages.{index}.content"
            if isinstance(content, str):
                turn = [{"role": message.role, "content": content}]
            elif message.role == "assistant":
                turn = [_reply(content, param)]
            else:
                turn = self._turn(message.role, content, param)
            is_cleared = message.clear_at == "next_user_message" and index < turn_start
            if message.role != "system" or (turn[-1]["content"] and not is_cleared):
                messages += turn
        return messages

    def _turn(self, role: str, blocks: list[Json], param: str) -> list[Json]:
        results, rest = [], []
        for index, block in enumerate(blocks):
            if block.get("type") == "tool_result":
                results.append(self._result(block, f"{param}.{index}"))
            elif block.get("type") in ("tool_addition", "tool_removal"):
                self._tools.change(block, f"{param}.{index}")
            else:
                rest.append(block)
        if rest or not results:
            results.append({"role": role, "content": self._content(rest, param)})
        return results

    def _result(self, block: Json, param: str) -> Json:
        if block.get("status") == "running":
            raise unsupported(f"{param}.status=running", "Send the result once the tool has finished.")
        content = self._content(block.get("content") or "", f"{param}.content")
        if block.get("is_error") or block.get("status") == "failed":  # a chat has no such flag
            label = {"type": "text", "text": "Error:"}
            content = f"Error: {content}" if isinstance(content, str) else [label, *content]
        return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}

    def _content(self, blocks: Any, param: str) -> Any:
        if isinstance(blocks, str):
            return blocks
        parts = [self._part(block, param) for block in (blocks if isinstance(blocks, list) else [blocks])]
        return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts

    def _part(self, block: Any, param: str) -> Json:
        match block:
            case {"type": "image", "source": dict(source)}:
                url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
                return {"type": "image_url", "image_url": {"url": url}}
            case {"type": "text", "text": str(text)}:
                pass
            case {
                "type": "document",
                "source": {"type": "text", "data": content} | {"type": "content", "content": content},
            }:
                text = self._document(block, content, param, context=block.get("context"))
            case {"type": "search_result", "source": str(source), "content": content}:
                text = self._document(block, content, param, source=source)
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._tools.offer(name, param)
                text = f"Loaded: {name}"
            case _:
                kinds = "text, an image, a text document, a search_result, a tool_reference or a tool_result"
                raise invalid(param, f"each block must be {kinds}")
        return {"type": "text", "text": text}

    def _document(self, block: Json, content: Any, param: str, **labels: Any) -> str:
        if block.get("citations") not in (None, {}, {"enabled": False}):
            self._notices |= not_applied("citations", "the model's replies are plain text")
        text = self._content(content, param)
        if not isinstance(text, str):
            if not all("text" in part for part in text):
                raise invalid(param, "a document must hold only text")
            text = "\n".join(part["text"] for part in text)
        return document(text, title=block.get("title"), **labels)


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


def error_body(error: ChatError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Clients know this error by its first words, and compact their history on it.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    details = {"details": {"error_code": error.code}} if error.code == _NO_THREAD else {}
    return {"type": "error", "error": {"type": kind, "message": start + str(error), **details}}
