"""Rearranges messages and tools that a chat template would refuse or drop, so that all their text is in the prompt."""

import json
from collections.abc import Sequence
from typing import Any

from agl_ray.model.chat.probes import Traits
from agl_ray.types.calls import Message, Tool

_SIMPLE_SCHEMA_KEYS = {"type", "description", "title", "enum"}


def fit_messages(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """The messages in roles and an order that the template takes. Those that it takes already are unchanged."""
    fitted = _with_fitting_roles(messages, traits)
    if not traits.takes_empty_replies:
        fitted = [message for message in fitted if not _is_empty_reply(message, traits)]
    if not traits.takes_text_beside_calls:
        fitted = [part for message in fitted for part in text_before_calls(message)]
    if not traits.calls.are_parallel:
        fitted = one_call_each(fitted)
    if traits.must_alternate:
        fitted = _merge_neighbours(fitted)
    if traits.needs_user_first:
        first = next((place for place, each in enumerate(fitted) if each["role"] != "system"), len(fitted))
        if first == len(fitted) or fitted[first]["role"] != "user":
            fitted.insert(first, {"role": "user", "content": ""})
    return fitted


def for_template(message: Message, traits: Traits) -> Message:
    """The message with its reasoning and arguments in the form in which the template looks for them."""
    if message.get("reasoning_content") and traits.reasoning_key:
        message = message | {traits.reasoning_key: message["reasoning_content"]}
    if message.get("tool_calls") and not traits.calls.takes_json_text:
        message = message | {"tool_calls": [_with_parsed_arguments(call, traits) for call in message["tool_calls"]]}
    return message


def fit_tools(tools: Sequence[Tool], traits: Traits) -> list[dict[str, Any]]:
    """Templates that rewrite schemas in a notation of their own drop what it lacks, so the description repeats it."""
    fitted = []
    for tool in tools:
        if not traits.shows_whole_schemas and not _is_simple(tool.parameters):
            schema = json.dumps(tool.parameters, ensure_ascii=False)
            tool = Tool(tool.name, f"{tool.description} JSON schema of the arguments: {schema}", tool.parameters)
        fitted.append(tool.as_openai())
    return fitted


def text_before_calls(message: Message) -> list[Message]:
    if message.get("tool_calls") and message["content"]:
        return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
    return [message]


def one_call_each(messages: list[Message]) -> list[Message]:
    """Rewrites a message with parallel tool calls as one message for each call, followed by that call's result."""
    split: list[Message] = []
    waiting: list[Message] = []
    first: Message = {}  # the text and reasoning, which go with the call that comes first
    for message in messages:
        if message["role"] != "tool" and waiting:
            split += [waiting[0] | first, *waiting[1:]]
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            first = {key: message[key] for key in ("content", "reasoning_content") if key in message}
            rest = {key: value for key, value in message.items() if key not in first}
            waiting = [rest | {"content": "", "tool_calls": [call]} for call in calls]
            continue
        if waiting:
            place = _place_of_call(message, [each["tool_calls"][0] for each in waiting])
            split.append(waiting.pop(place) | first)
            first = {}
        split.append(message)
    return [*split, waiting[0] | first, *waiting[1:]] if waiting else split


def _with_fitting_roles(messages: Sequence[Message], traits: Traits) -> list[Message]:
    fitted: list[Message] = []
    unanswered: list[dict[str, Any]] = []  # the calls that a result may now belong to
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        if role != "tool":
            unanswered = list(message.get("tool_calls", ()))
        elif unanswered:
            call = unanswered.pop(_place_of_call(message, unanswered))
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        elif not traits.takes_stray_results:
            role = "user"
        # Not an assistant's name: its turn would differ from what was sampled, and the model would copy the habit.
        if role in ("system", "user") and message.get("name") and not (traits.shows_names and role == "user"):
            message = message | {"content": f"{message['name']}: {message['content']}"}
        if role == "system" and not traits.takes_any_system:
            if len(fitted) == 1 and fitted[0]["role"] == "system":
                fitted[0] = _merged(fitted[0], message)
                continue
            if fitted or not traits.has_system_role:
                role = "user"
        fitted.append(message if role == message["role"] else message | {"role": role})
    return fitted


def _is_empty_reply(message: Message, traits: Traits) -> bool:
    has_thought = traits.reasoning_key and message.get("reasoning_content")
    return message["role"] == "assistant" and not (message["content"] or message.get("tool_calls") or has_thought)


def _place_of_call(result: Message, calls: list[dict[str, Any]]) -> int:
    """A result whose id matches no call answers the first."""
    return next((place for place, call in enumerate(calls) if call["id"] == result.get("tool_call_id")), 0)


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool":
            merged[-1] = _merged(merged[-1], message)
        else:
            merged.append(message)
    return merged


def _merged(first: Message, second: Message) -> Message:
    merged = second | first
    for key in ("content", "reasoning_content"):
        if key in merged:
            merged[key] = "\n\n".join(each[key] for each in (first, second) if each.get(key))
    if "tool_calls" in merged:
        merged["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return merged


def _with_parsed_arguments(call: dict[str, Any], traits: Traits) -> dict[str, Any]:
    """Arguments that are not a JSON object stay text, so that the model sees what it wrote."""
    from pydantic_core import from_json  # here, so that an engine can run without pydantic

    text = call["function"]["arguments"]
    try:
        arguments = from_json(text or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = text if traits.takes_broken_arguments else {"invalid_arguments": text}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _is_simple(schema: dict[str, Any]) -> bool:
    """Whether the schema is an object of plain values, which every template shows in full."""
    properties = schema.get("properties", {})
    if not isinstance(properties, dict) or schema.keys() & {"$ref", "oneOf", "anyOf", "allOf"}:
        return False
    return all(isinstance(each, dict) and each.keys() <= _SIMPLE_SCHEMA_KEYS for each in properties.values())
