"""Turns the conversations of an SFT data set into call records, as if the model had written their replies."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from agl_ray.config.tasks import is_conversation
from agl_ray.model.chat.codec import ChatCodec, Prompt
from agl_ray.model.chat.fitting import one_call_each, text_before_calls
from agl_ray.model.chat.images import NO_IMAGES, PromptImage, PromptImages, read_images
from agl_ray.model.chat.markup import Markup
from agl_ray.model.chat.targets import write_target
from agl_ray.model.chat.template import ChatTemplate, unescaped
from agl_ray.model.images import FAMILY_NAMES
from agl_ray.types.calls import Call, CallRecord, FinishReason, Message, Reply, Tool
from agl_ray.types.images import DATA_URL, bytes_of, digest_of, join_parts, mark_of

MarkImage = Callable[[int, dict[str, Any]], str]  # from the number of a message, and a part of it
_ROLES = ("system", "developer", "user", "assistant", "tool")


def images_of(codec: ChatCodec, task: Any) -> dict[str, PromptImage]:
    """The images of a conversation, by digest and still without ids. Raises ValueError like `as_calls`."""
    files = _read_messages(task)[1]
    if not files:
        return {}
    if codec.images is None:
        raise ValueError(f"it has an image, and the model reads only text. Train {FAMILY_NAMES}")
    return read_images(codec.images, files)


def as_calls(codec: ChatCodec, task: Any, images: PromptImages = NO_IMAGES) -> list[CallRecord]:
    """One call for each reply to train on. Raises ValueError, saying why, for a task that cannot be trained on."""
    messages, files = _read_messages(task)
    assert files.keys() == images.keys(), "they come from `images_of`"
    template, tools = codec.template, _read_tools(task.get("tools"))
    options = _decoded(task.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ValueError("its chat_template_kwargs must be an object")
    messages = _as_replies([_with_thought_apart(template, message) for message in messages], template)
    weights = [message.pop("weight", 1) for message in messages]
    are_cut = [message.pop("finish_reason", None) == "length" for message in messages]
    records: list[CallRecord] = []
    for place, message in enumerate(messages):
        if message["role"] != "assistant" or place == 0 or not weights[place]:
            continue
        target = write_target(template, messages[:place], message, tools, options, images)
        prompt = Prompt(unescaped(target.prompt), codec.encode(target.prompt, images), messages[:place])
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
        record = CallRecord(number, call, prompt.messages, text, transcript, False, now, now, reply=parsed, tools=tools)
        records.append(
            replace(record, placeholder_id=codec.images.placeholder_id) if images and codec.images else record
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


def _read_messages(task: Any) -> tuple[list[Message], dict[str, bytes]]:
    """The messages, and the files of the images that they mark."""
    if not is_conversation(task):
        raise ValueError('it must be {"messages": [...]}, and end with a message of the assistant')
    files: dict[str, bytes] = {}
    # A data set may keep the images in a column of their own, and leave the parts empty.
    column = task.get("images") or task.get("image") or []
    unused, are_used = list(column) if isinstance(column, list) else [column], False

    def mark(number: int, part: dict[str, Any]) -> str:
        nonlocal are_used
        url = part.get("image_url") or part.get("image") or part.get("url")
        if url is None and unused:
            url, are_used = unused.pop(0), True
        if url is None:
            raise ValueError(f"message {number} has an image part with no URL, and the task's `images` has none left")
        try:
            data = bytes_of(str(url.get("url") if isinstance(url, dict) else url))
        except ValueError as error:
            raise ValueError(f"an image of message {number} cannot be used: {error}") from None
        files[digest_of(data)] = data
        return mark_of(digest_of(data))

    messages = [_read_message(number, message, mark) for number, message in enumerate(task["messages"], 1)]
    if unused and (are_used or DATA_URL.match(str(unused[0]))):
        raise ValueError(f'{len(unused)} of its images are in no message. Put a part {{"type": "image"}} for each')
    return messages, files


def _read_message(number: int, given: Any, mark: MarkImage) -> Message:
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
    content = given.get("content", "" if calls or reasoning else None)
    message["content"] = _read_text(number, content, mark if given["role"] in ("user", "tool") else None)
    return message


def _read_text(number: int, content: Any, mark: MarkImage | None = None) -> str:
    def read(part: Any) -> str:
        match part:
            case {"type": "image" | "image_url"} if mark:
                return mark(number, part)
            case {"text": str(text)}:
                return text
        raise ValueError(f"message {number} must have text as its content. Only a user's or a tool's may have images")

    if isinstance(content, str):
        return content
    return join_parts(list(map(read, content if isinstance(content, list) else [None])))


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
