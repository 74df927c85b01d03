"""Parses and answers OpenAI's chat completions API."""

import functools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from jsonschema import Draft7Validator, SchemaError
from pydantic import Field, StrictBool

from agl_ray.llm_proxy.chat import ChatError, ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.fields import MAX_MESSAGES, Fields, Json, check, data_event, invalid, unsupported
from agl_ray.traces.chat_spans import RECORDED
from agl_ray.types.calls import Message, Tool

MAX_CHOICES = 64
Decode = Callable[[list[int]], str]
# Arguments of `apply_chat_template` itself, which are no variables of the template.
_NOT_OPTIONS = {
    "conversation", "messages", "tools", "documents", "chat_template", "add_generation_prompt", "tokenize", "self",
    "continue_final_message", "padding", "truncation", "max_length", "tokenizer_kwargs",
}  # fmt: skip
# A client sends these back with a reply. They repeat what its other fields say.
_ECHOED = {"parsed", "thinking_blocks", "provider_specific_fields", "id"}
MAX_TOOLS = 512


class _Function(Fields):
    name: str
    arguments: str = ""


class _ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _ToolDefinition(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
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

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))


class Body(SamplingFields):
    """The body of a chat completions request."""

    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    train_messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | Json | None = None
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
    tools = _read_tools(body.tools or [])
    tool_choice, forced_tool = _read_tool_choice(body.tool_choice, tools)
    schema = _read_response_format(body.response_format)
    messages = [_message(message, f"messages.{index}") for index, message in enumerate(body.messages)]
    if body.continue_final_message:
        if len(messages) < 2 or messages[-1].keys() != {"role", "content"} or messages[-1]["role"] != "assistant":
            raise invalid("messages", "a reply that is to be continued must be plain text, after another message")
        if schema is not None or tool_choice == "required":
            raise invalid("messages", "a reply that has been begun cannot be forced to be JSON or a tool call")
    if tool_choice == "auto" and schema is None and any(tool["function"].get("strict") for tool in body.tools or ()):
        notices["strict"] = "A strict tool's schema is enforced only where tool_choice forces a call."
    if body.thinking and body.thinking.budget_tokens:
        notices["budget_tokens"] = "The agent's budget_tokens is not applied: thinking ends only at max_tokens."
    trained = [_message(each, f"train_messages.{index}") for index, each in enumerate(body.train_messages or ())]
    request = ChatRequest(
        messages=messages,
        train_messages=trained if trained and trained != messages else None,
        continues=bool(body.continue_final_message),
        tools=tools,
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        several_calls=body.parallel_tool_calls is not False and forced_tool is None,
        schema=schema,
        template_options=_template_options(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        stops=body.stops,
        notices=notices,
    )
    return body, [request] * (body.n or 1)


def _template_options(body: Body) -> Json:
    options: Json = dict(body.chat_template_kwargs or {})
    if reserved := [name for name in options if name in _NOT_OPTIONS or name.startswith("return_")]:
        raise unsupported(f"chat_template_kwargs.{reserved[0]}")
    if body.thinking:
        body.thinking.refuse_others("thinking", "display")  # all of it is returned
        options.setdefault("enable_thinking", body.thinking.type != "disabled")
    if body.reasoning_effort == "none":
        options.setdefault("enable_thinking", False)
    elif body.reasoning_effort:
        options.setdefault("reasoning_effort", body.reasoning_effort)
    return options


def _message(message: _Message, param: str) -> Message:
    message.refuse_others(param, *_ECHOED)
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only the assistant calls tools")
    content = message.content or ""
    if isinstance(content, list):
        if others := [part for part in content if part.get("type") != "text" or not isinstance(part.get("text"), str)]:
            kind = str(others[0].get("type")).removesuffix("_url")  # each format has its own name for an image
            reason = f"the model reads only text parts, and this one is {kind!r:.40}. Leave it out."
            raise ChatError(400, "unsupported_content", f"{param}.content: {reason}", param)
        content = "\n".join(part["text"] for part in content)
    calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | {name: value for name, value in optional.items() if value}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def completion(body: Body, responses: Sequence[ChatResponse], decode: Decode) -> Json:
    choices = [_choice(index, response, body, decode) for index, response in enumerate(responses)]
    return envelope("chat.completion", body, responses, choices)


def _choice(index: int, response: ChatResponse, body: Body, decode: Decode) -> Json:
    message, reason = response.message, response.reply.finish_reason
    has_calls = "tool_calls" in message
    return {
        "index": index,
        "message": message | {"content": message["content"] or None} if has_calls else message,
        "logprobs": {"content": _logprobs(response, decode)} if body.logprobs else None,
        "finish_reason": "tool_calls" if has_calls and reason == "stop" else reason,
        "stop_reason": response.stop_string,
    }


def _logprobs(response: ChatResponse, decode: Decode) -> list[Json]:
    tokens = [decode([token]) for token in response.reply.ids]
    return [
        {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
        for token, logprob in zip(tokens, response.reply.logprobs, strict=True)
    ]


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


def as_events(body: Json, whole: Json) -> Iterator[str]:
    """A finished completion, replayed as server-sent events."""
    parts = []
    for choice in whole["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        place = {"index": choice["index"], "finish_reason": None}
        parts.append(place | {"delta": {"role": delta.pop("role", "assistant")}})
        parts.append(place | {"delta": delta, "logprobs": choice.get("logprobs")})
        parts.append(place | {"delta": {}, "finish_reason": choice["finish_reason"]})
    return chunks("chat.completion.chunk", body, whole, parts)


def chunks(kind: str, body: Json, whole: Json, parts: Sequence[Json]) -> Iterator[str]:
    head = {name: whole.get(name) for name in ("id", "created", "model", RECORDED)} | {"object": kind}
    yield from (data_event(head | {"choices": [part]}) for part in parts)
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        yield data_event(head | {"choices": [], "usage": whole.get("usage")})
    yield "data: [DONE]\n\n"


def error_body(error: ChatError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _read_tools(given: list[Json]) -> list[Tool]:
    tools = []
    for index, tool in enumerate(given):
        if tool.get("type") != "function":
            raise unsupported(f"tools.{index}.type={tool.get('type')}", "Give only tools that the agent runs itself.")
        function = check(_ToolDefinition, tool.get("function"), f"tools.{index}.function")
        function.refuse_others(f"tools.{index}.function", "strict")
        parameters = function.parameters or {"type": "object", "properties": {}}
        _check_schema(parameters, f"tools.{index}.function.parameters")
        if parameters.get("type", "object") != "object":
            raise invalid(f"tools.{index}.function.parameters", "its type must be 'object'")
        tools.append(Tool(function.name, function.description or "", parameters))
    if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise invalid("tools", f"two are called {repeated[0]}")
    return tools


def _read_tool_choice(given: str | Json | None, tools: list[Tool]) -> tuple[Any, str | None]:
    """Returns the mode (none, auto or required), and the tool's name if one tool must be called."""
    if isinstance(given, dict):
        if given.get("type") != "function":
            raise unsupported(f"tool_choice.type={given.get('type')}", "Use none, auto, required or one function.")
        name = check(_ToolDefinition, given.get("function"), "tool_choice.function").name
        if all(tool.name != name for tool in tools):
            raise invalid("tool_choice", f"{name} is not among the tools")
        return "required", name
    if given not in (None, "none", "auto", "required"):
        raise invalid("tool_choice", "it must be none, auto, required or one function")
    if given == "required" and not tools:
        raise invalid("tool_choice", "there are no tools to choose from")
    return given or "auto", None


def _read_response_format(given: Json | None) -> Json | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            _check_schema(schema, "response_format.json_schema.schema")
            return schema
    raise invalid("response_format", "its type must be text, json_object, or json_schema with a schema")


def _check_schema(schema: Json, param: str) -> None:
    if problem := _schema_problem(json.dumps(schema)):
        raise invalid(param, f"it is no JSON schema: {problem}")


@functools.lru_cache(1024)  # an agent sends the same tools with every call
def _schema_problem(text: str) -> str | None:
    try:
        Draft7Validator.check_schema(json.loads(text), format_checker=None)  # patterns are JavaScript's
    except SchemaError as error:
        return f"at {error.json_path:.200}, {error.message:.200}"
    except RecursionError:
        return "it is nested too deeply"
    return None
