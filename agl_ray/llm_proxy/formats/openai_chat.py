"""Parses and answers OpenAI's chat completions API."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from agl_ray.llm_proxy.chat import ChatError, ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.chat_tools import MAX_TOOLS, custom_arguments, custom_input, read_tool_choice, read_tools
from agl_ray.llm_proxy.formats.content import part_text, without_bookkeeping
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
from agl_ray.llm_proxy.formats.logprobs import Decode, chat_logprobs
from agl_ray.llm_proxy.formats.schemas import read_response_format, with_schema
from agl_ray.types.calls import MAX_TOP_LOGPROBS, Message
from agl_ray.types.images import join_parts

MAX_CHOICES = 64
_PLAIN = {"role", "content"}  # most messages have only these fields
# Arguments of `apply_chat_template` itself, which are no variables of the template.
_NOT_OPTIONS = {
    "conversation", "messages", "tools", "documents", "chat_template", "add_generation_prompt", "tokenize", "self",
    "continue_final_message", "padding", "truncation", "max_length", "tokenizer_kwargs",
}  # fmt: skip
# A client sends these back with a reply. They repeat what its other fields say.
_ECHOED = {"parsed", "thinking_blocks", "provider_specific_fields", "id", "annotations"}


class _Function(Fields):
    name: str
    arguments: str = ""


class _CustomCall(Fields):
    name: str
    input: str = ""


class _ToolCall(Fields):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: _Function | None = None
    custom: _CustomCall | None = None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Json] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class SamplingFields(Fields):
    """The fields that chat completions and completions share."""

    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    stream: StrictBool | None = None
    stream_options: Json | None = None
    skip_special_tokens: bool | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))


class Body(SamplingFields):
    """The body of a chat completions request."""

    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    train_messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | Json | None = None
    functions: Annotated[list[Json], Field(max_length=MAX_TOOLS)] | None = None  # the older form of `tools`
    function_call: Literal["none", "auto"] | Json | None = None  # and of `tool_choice`
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    thinking: _Thinking | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None
    continue_final_message: bool | None = None


def parse(fields: Json) -> tuple[Body, list[ChatRequest]]:
    """Checks a body, and returns it with one request for each of its `n` choices."""
    body = check(Body, fields)
    notices = body.notices()
    given_tools, given_choice = _given_tools(body)
    tools, tool_choice, forced_tool = read_tool_choice(given_choice, read_tools(given_tools, notices))
    schema = read_response_format(body.response_format)
    images: dict[str, bytes] = {}
    messages = with_schema(_messages(body.messages, "messages", notices, images), schema)
    if body.continue_final_message:
        if len(messages) < 2 or messages[-1].keys() != {"role", "content"} or messages[-1]["role"] != "assistant":
            raise invalid("messages", "a reply that is to be continued must be plain text, after another message")
        if schema is not None or tool_choice == "required":
            raise invalid("messages", "a reply that has been begun cannot be forced to be JSON or a tool call")
    if tool_choice == "auto" and schema is None and any(map(_is_strict, given_tools)):
        notices["strict"] = "A strict tool's schema is enforced only where tool_choice forces a call."
    if body.thinking and body.thinking.budget_tokens:
        notices |= not_applied("budget_tokens", "thinking ends only at max_tokens")
    if body.thinking and body.thinking.type == "between_tools":
        notices |= not_applied("between_tools", "the model may think at the start of every reply")
    trained = None
    if body.train_messages:
        trained = with_schema(_messages(body.train_messages, "train_messages", notices, images), schema)
    request = ChatRequest(
        messages=messages,
        train_messages=None if trained == messages else trained,
        images=images,
        continues=bool(body.continue_final_message),
        tools=tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        several_calls=body.parallel_tool_calls is not False and forced_tool is None and not body.functions,
        schema=schema,
        template_options=_template_options(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        stops=body.stops,
        top_logprobs=body.top_logprobs or 0,
        skips_special_tokens=bool(body.skip_special_tokens),
        notices=notices,
    )
    return body, [request] * (body.n or 1)


def _given_tools(body: Body) -> tuple[list[Json], str | Json | None]:
    """The tools and the choice among them, also where the request has them in their older form."""
    if body.functions and body.tools:
        raise invalid("functions", "give either functions or tools")
    if body.function_call and body.tool_choice:
        raise invalid("function_call", "give either function_call or tool_choice")
    tools = body.tools or [{"type": "function", "function": each} for each in body.functions or ()]
    if isinstance(body.function_call, dict):
        return tools, {"type": "function", "function": body.function_call}
    return tools, body.function_call or body.tool_choice


def _is_strict(tool: Json) -> bool:
    return tool["type"] == "function" and bool(tool["function"].get("strict"))


def _template_options(body: Body) -> Json:
    options: Json = dict(body.chat_template_kwargs or {})
    if reserved := [name for name in options if name in _NOT_OPTIONS or name.startswith("return_")]:
        raise unsupported(f"chat_template_kwargs.{reserved[0]}")
    if body.thinking:
        body.thinking.refuse_others("thinking", "display", "block_binding")  # all of it is returned, unsigned
        options.setdefault("enable_thinking", body.thinking.type != "disabled")
    if body.reasoning_effort == "none":
        options.setdefault("enable_thinking", False)
    elif body.reasoning_effort:
        options.setdefault("reasoning_effort", body.reasoning_effort)
    return options


def _messages(given: list[_Message], param: str, notices: Notices, images: dict[str, bytes]) -> list[Message]:
    messages = []
    call_id = ""  # the older form has no ids: a result answers the last call
    for index, message in enumerate(given):
        if message.function_call:
            call_id = f"call{index:05}"
            message.tool_calls = [*(message.tool_calls or ()), _ToolCall(id=call_id, function=message.function_call)]
        if message.role == "function":
            message.role, message.tool_call_id = "tool", call_id
        if isinstance(message.content, list) and any(map(_asks_for_detail, message.content)):
            notices |= not_applied("detail", "images.processor sets the resolution of images")
        if isinstance(message.content, str) and message.content.startswith("data:image/"):
            notices["image_as_text"] = "A message's text is a data URL. To show that image, send it as an image part."
        messages.append(_message(message, f"{param}.{index}", images))
    return without_bookkeeping(messages, notices)


def _asks_for_detail(part: Json) -> bool:
    return isinstance(image := part.get("image_url"), dict) and image.get("detail") not in (None, "auto")


def _message(message: _Message, param: str, images: dict[str, bytes]) -> Message:
    message.refuse_others(param, *_ECHOED)
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only the assistant calls tools")
    content = message.content or ""
    if isinstance(content, list):
        content = join_parts(
            [part_text(part, param, images if message.role in ("user", "tool") else None) for part in content]
        )
    if message.refusal:
        content = f"{content}\n{message.refusal}" if content else message.refusal
    role = "system" if message.role == "developer" else message.role
    if message.model_fields_set == _PLAIN:
        return {"role": role, "content": content}
    calls = [_past_call(call, f"{param}.tool_calls.{index}") for index, call in enumerate(message.tool_calls or ())]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": role, "content": content} | {name: value for name, value in optional.items() if value}


def _past_call(call: _ToolCall, param: str) -> Json:
    if call.type == "function" and call.function:
        return tool_call(call.id, call.function.name, call.function.arguments)
    if call.type == "custom" and call.custom:
        return tool_call(call.id, call.custom.name, custom_arguments(call.custom.input))
    raise invalid(f"{param}.{call.type}", "Field required")


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def completion(body: Body, responses: Sequence[ChatResponse], decode: Decode) -> Json:
    choices = [_choice(index, response, body, decode) for index, response in enumerate(responses)]
    return envelope("chat.completion", body, responses, choices)


def part(body: Body, index: int, piece: ChatResponse, decode: Decode) -> Json:
    """A completion that holds only the next piece of one choice."""
    return envelope("chat.completion", body, [piece], [_choice(index, piece, body, decode) | {"finish_reason": None}])


def _choice(index: int, response: ChatResponse, body: Body, decode: Decode) -> Json:
    message, reason = response.message, str(response.reply.finish_reason)
    if "tool_calls" in message:
        field, calls = _calls_as_asked(message["tool_calls"], body)
        message = {name: value for name, value in message.items() if name != "tool_calls"}
        message |= {"content": message["content"] or None, field: calls}
        reason = field if reason == "stop" else reason
    return {
        "index": index,
        "message": message,
        "logprobs": {"content": chat_logprobs(response.reply, decode)} if body.logprobs or body.top_logprobs else None,
        "finish_reason": reason,
        "stop_reason": response.stop_string,
    }


def _calls_as_asked(calls: list[Json], body: Body) -> tuple[str, Any]:
    """The field of the message that holds the calls, and the calls in the form that their tools were given in."""
    if body.functions:
        return "function_call", calls[0]["function"]
    custom = {tool["custom"]["name"] for tool in body.tools or () if tool["type"] == "custom"}
    return "tool_calls", [_custom_call(call) if call["function"]["name"] in custom else call for call in calls]


def _custom_call(call: Json) -> Json:
    custom = {"name": call["function"]["name"], "input": custom_input(call["function"]["arguments"])}
    return {"id": call["id"], "type": "custom", "custom": custom}


def envelope(kind: str, body: SamplingFields, responses: Sequence[ChatResponse], choices: list[Json]) -> Json:
    prompt_tokens = sum(response.prompt_tokens for response in responses[:: body.n or 1])
    completion_tokens = sum(len(response.reply.ids) for response in responses)
    return {
        "id": responses[0].id,
        "object": kind,
        "created": int(time.time()),
        "model": body.model,
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in responses)},
        },
    }


def error_body(error: ChatError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
