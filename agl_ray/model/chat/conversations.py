"""Turns the conversations of an SFT data set into call records, as if the model had written their replies."""

import json
import time
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import numpy as np

from agl_ray.config.tasks import is_conversation
from agl_ray.model.chat.codec import ChatCodec, Prompt
from agl_ray.model.chat.fitting import one_call_each, text_before_calls
from agl_ray.model.chat.markup import Markup
from agl_ray.model.chat.targets import write_target
from agl_ray.model.chat.template import ChatTemplate, unescaped
from agl_ray.types.calls import Call, CallRecord, FinishReason, Message, Reply, Tool

_ROLES = ("system", "developer", "user", "assistant", "tool")


def as_calls(codec: ChatCodec, task: Any) -> list[CallRecord]:
    """One call for each reply to train on. Raises ValueError, saying why, for a task that cannot be trained on."""
    if not is_conversation(task):
        raise ValueError('it must be {"messages": [...]}, and end with a message of the assistant')
    template, tools = codec.template, _read_tools(task.get("tools"))
    options = _decoded(task.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ValueError("its chat_template_kwargs must be an object")
    messages = [_read_message(number, message) for number, message in enumerate(task["messages"], 1)]
    messages = _as_replies([_with_thought_apart(template, message) for message in messages], template)
    weights = [message.pop("weight", 1) for message in messages]
    are_cut = [message.pop("finish_reason", None) == "length" for message in messages]
    records: list[CallRecord] = []
    for place, message in enumerate(messages):
        if message["role"] != "assistant" or place == 0 or not weights[place]:
            continue
        target = write_target(template, messages[:place], message, tools, options)
        prompt = Prompt(unescaped(target.prompt), codec.encode(target.prompt), messages[:place])
        reply = target.reply + (target.end or codec.end_token)
        if is_cut := are_cut[place] and not message.get("tool_calls"):
            reply = _up_to_the_cut(template.markup, target.reply, message)
        ids = codec.encode_after(prompt.ids, reply)
        if len(prompt.ids) + len(ids) > codec.max_context:
            raise ValueError(f"it has {len(prompt.ids) + len(ids)} tokens, and the context holds {codec.max_context}")
        finish_reason: FinishReason = "length" if is_cut else "stop"
        call = Call(prompt.ids, ids, np.zeros(len(ids), np.float32), 1.0, 0, finish_reason)
        transcript, now = codec.transcript(prompt, Reply(ids.tolist(), [], finish_reason)), time.time()
        text = codec.decode_after(prompt.ids, (ids if is_cut else ids[:-1]).tolist())
        parsed = None if message == {"role": "assistant", "content": text} else message
        number = len(records) + 1
        records.append(
            CallRecord(number, call, prompt.messages, text, transcript, False, now, now, reply=parsed, tools=tools)
        )
    if not records:
        raise ValueError("it has no reply to train on: each has weight 0, or no message before it")
    return records


def _up_to_the_cut(markup: Markup, reply: str, message: Message) -> str:
    """Leaves off the closing tags, which would teach the model to stop in mid-sentence."""
    if message["content"]:
        return reply.rstrip().removesuffix(markup.answer_end)
    if message.get("reasoning_content"):
        return reply.partition(markup.thought_end)[0].rstrip()
    raise ValueError('a reply was cut short before its first word. Give it "weight": 0')


def _as_replies(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Splits the messages that the model could not write as one reply."""
    calls = template.traits.calls
    if calls.parser.text_before is None:
        split = []
        for message in messages:
            *text, last = text_before_calls(message)
            # Training on the text alone would teach the model to stop before its call.
            split += [*(each | {"weight": 0} for each in text), last]
        messages = split
    return messages if calls.are_parallel else one_call_each(messages)


def _with_thought_apart(template: ChatTemplate, message: Message) -> Message:
    """Moves a thought that is written into the content to `reasoning_content`."""
    if message["role"] != "assistant" or "reasoning_content" in message or not template.thinks:
        return message
    thought, end, answer = message["content"].partition("</think>")
    if not end:
        return message
    reasoning = thought.lstrip().removeprefix("<think>").strip("\n")
    return message | {"content": answer.lstrip("\n")} | ({"reasoning_content": reasoning} if reasoning else {})


def _read_message(number: int, given: Any) -> Message:
    """A message in the proxy's form. A table gives each message every key, so a null counts as absent."""
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise ValueError(f"message {number} must have a role of {', '.join(_ROLES)}")
    given = {key: value for key, value in given.items() if value is not None}
    message = {key: given[key] for key in ("role", "name", "tool_call_id", "weight", "finish_reason") if key in given}
    # Data sets have many keys of their own, but ignoring this one would train on what was meant to be left out.
    if "weight" not in given and (misspelt := get_close_matches("weight", list(map(str, given)), cutoff=0.8)):
        raise ValueError(f"message {number} has the key {misspelt[0]!r}. Name it 'weight', or remove it")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"message {number} must have a weight of 0 or 1")
    if reasoning := given.get("reasoning_content") or given.get("reasoning") or given.get("thinking"):
        message["reasoning_content"] = _read_text(number, reasoning)
    if calls := _decoded(given.get("tool_calls", [])):
        if not isinstance(calls, list) or given["role"] != "assistant":
            raise ValueError(f"message {number} must be the assistant's, with a list as its tool_calls")
        message["tool_calls"] = [_read_call(number, place, call) for place, call in enumerate(calls)]
        if message.get("weight", 1) and not all(map(_has_valid_arguments, message["tool_calls"])):
            raise ValueError(f'message {number} has arguments that are not a JSON object. Give it "weight": 0')
    message["content"] = _read_text(number, given.get("content", "" if calls or reasoning else None))
    return message


def _read_text(number: int, content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(each, dict) and isinstance(each.get("text"), str) for each in content
    ):
        return "\n".join(part["text"] for part in content)  # as the endpoint joins them
    raise ValueError(f"message {number} must have text as its content")


def _read_call(number: int, place: int, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"message {number} has a tool call without a function's name")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call_id = call.get("id") or f"call_{number}_{place}"
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": text}}


def _has_valid_arguments(call: dict[str, Any]) -> bool:
    try:
        return isinstance(json.loads(call["function"]["arguments"]), dict)
    except (ValueError, RecursionError):
        return False


def _read_tools(given: Any) -> list[Tool]:
    listed, tools = _decoded(given or []), []
    for tool in listed if isinstance(listed, list) else [None]:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("its tools must be a list of functions with names, or that list as JSON text")
        if not isinstance(parameters := _decoded(function.get("parameters") or {}), dict):
            raise ValueError(f"the parameters of its tool {function['name']} must be a JSON schema")
        tools.append(Tool(function["name"], function.get("description") or "", parameters))
    return tools


def _decoded(value: Any) -> Any:
    """Data sets keep nested values as JSON text, since a table needs the same keys in every row."""
    if isinstance(value, str):
        with suppress(ValueError):  # the caller refuses what is still text, and says what it should be
            return json.loads(value)
    return value
