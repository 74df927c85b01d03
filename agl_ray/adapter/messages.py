"""From spans to conversations in OpenAI's format."""

import json
from collections.abc import Sequence
from typing import Any, TypedDict

from agl_ray.adapter.base import TraceAdapter, as_spans, unique_calls
from agl_ray.traces.chat_spans import read_messages
from agl_ray.types import Span
from agl_ray.types.spans import filter_and_unflatten_attributes, filter_attributes


class OpenAIMessages(TypedDict):
    """One conversation and its tools, in OpenAI's format."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None


class TraceToMessages(TraceAdapter[list[OpenAIMessages]]):
    """Gives a conversation for each model call: its prompt, followed by its reply."""

    def adapt(self, source: Sequence[Span], /) -> list[OpenAIMessages]:
        spans = as_spans(source)
        calls = unique_calls([span for span in spans if filter_attributes(span.attributes, "gen_ai.completion")])
        return [_conversation(call, [span for span in spans if span.parent_id == call.span_id]) for call in calls]


def _conversation(call: Span, children: list[Span]) -> OpenAIMessages:
    replies = read_messages(call.attributes, "gen_ai.completion")
    # Some instrumentation writes each tool call as a child span.
    child_tools = [filter_and_unflatten_attributes(child.attributes, "tool") for child in children]
    if used := [tool for tool in child_tools if "call" in tool]:
        replies[0]["tool_calls"] = [
            tool["call"] | {"function": {"name": tool["name"], "arguments": tool["parameters"]}} for tool in used
        ]
    tools = [
        {"type": "function", "function": {"description": "", **function, "parameters": _schema(function)}}
        for function in filter_and_unflatten_attributes(call.attributes, "gen_ai.request.functions")
    ]
    return {"messages": read_messages(call.attributes, "gen_ai.prompt") + replies, "tools": tools or None}


def _schema(function: dict[str, Any]) -> Any:
    parameters = function.get("parameters", {})
    return json.loads(parameters) if isinstance(parameters, str) else parameters
