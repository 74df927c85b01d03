"""Turns the conversations of an SFT data set into call records, as if the model had written their replies."""

import time
from typing import Any

import numpy as np

from agl_ray.config.tasks import is_conversation
from agl_ray.model.chat.codec import ChatCodec, Prompt
from agl_ray.model.chat.template import unescaped
from agl_ray.types.calls import Call, CallRecord, Reply

_ROLES = ("system", "user", "assistant", "tool")


def as_calls(codec: ChatCodec, task: Any) -> list[CallRecord]:
    """One call for each assistant message. Raises ValueError, saying why, for a task that cannot be trained on."""
    if not is_conversation(task):
        raise ValueError('it must be {"messages": [...]}, and end with a message of the assistant')
    for number, message in enumerate(task["messages"], 1):
        plain = isinstance(message, dict) and isinstance(message.get("content"), str) and not message.get("tool_calls")
        if not plain or message.get("role") not in _ROLES:
            raise ValueError(f"message {number} must have text as its content, and a role of {', '.join(_ROLES)}")
    messages = [{"role": message["role"], "content": message["content"]} for message in task["messages"]]
    records: list[CallRecord] = []
    for place, message in enumerate(messages):
        if message["role"] != "assistant" or place == 0:
            continue
        text = codec.template.render(messages[:place])
        prompt = Prompt(unescaped(text), codec.encode(text), messages[:place])
        ids = codec.encode_reply(prompt, message)
        if len(prompt.ids) + len(ids) > codec.max_context:
            raise ValueError(f"it has {len(prompt.ids) + len(ids)} tokens, and the context holds {codec.max_context}")
        call = Call(prompt.ids, ids, np.zeros(len(ids), np.float32), 1.0, 0, "stop")
        transcript, now = codec.transcript(prompt, Reply(ids.tolist(), [], "stop")), time.time()
        records.append(
            CallRecord(len(records) + 1, call, prompt.messages, message["content"], transcript, False, now, now)
        )
    if not records:
        raise ValueError("its reply has no message before it")
    return records
