"""Streams a message of Anthropic's Messages API as events."""

import json
from collections.abc import Iterator

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.anthropic_messages import error_body, from_chat
from agl_ray.llm_proxy.formats.events import unsent
from agl_ray.llm_proxy.formats.fields import Json, data_event, named_event


class MessageEvents:
    """One block is open at a time. Text of another kind closes it, and opens the next."""

    def __init__(self, body: Json) -> None:
        self._body, self._has_begun = body, False
        self._index = -1  # of the newest block
        self._open: str | None = None  # its type, until it is closed
        self._sent = {"thinking": "", "text": ""}

    def add(self, part: Json) -> Iterator[str]:
        if not self._has_begun:
            yield self._begin(from_chat(self._body, part))
        message = part["choices"][0]["message"]
        yield from self._write("thinking", message.get("reasoning_content", ""))
        yield from self._write("text", message.get("content", ""))

    def finish(self, whole: Json) -> Iterator[str]:
        if not self._has_begun:
            yield self._begin(whole)
        for block in whole["content"]:
            if sent := self._sent.get(kind := block["type"]):
                yield from self._write(kind, unsent(block[kind], sent))
            else:
                yield from self._whole_block(block)
        yield from self._close()
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        yield named_event("message_delta", delta=ending, usage=whole["usage"])
        yield named_event("message_stop")

    def fail(self, error: ChatError) -> str:
        return f"event: error\n{data_event(error_body(error))}"

    def _begin(self, message: Json) -> str:
        self._has_begun = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = message["usage"] | {"output_tokens": 0}
        return named_event("message_start", message=message | empty | {"usage": usage})

    def _write(self, kind: str, text: str) -> Iterator[str]:
        if not text:
            return
        if self._open != kind:
            yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._sent[kind] += text
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _whole_block(self, block: Json) -> Iterator[str]:
        deltas = []
        if block["type"] == "tool_use":
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            block = block | {"input": {}}
        for name in ("text", "thinking", "signature"):
            if name in block:
                deltas.append({"type": f"{name}_delta", name: block[name]})
                block = block | {name: ""}
        yield from self._start(block)
        yield from map(self._delta, deltas)

    def _start(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._index, self._open = self._index + 1, block["type"]
        yield named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> str:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> Iterator[str]:
        if self._open:
            self._open = None
            yield named_event("content_block_stop", index=self._index)
