"""Streams a response of OpenAI's Responses API as events."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.events import token_logprobs, unsent
from agl_ray.llm_proxy.formats.fields import Json, named_event
from agl_ray.llm_proxy.formats.openai_chat import error_body
from agl_ray.llm_proxy.formats.openai_responses import PART, from_chat

_STREAMED_FIELDS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponseEvents:
    """One item is open at a time. Text of another kind closes it, and opens the next."""

    def __init__(self, body: Json) -> None:
        self._body, self._numbers = body, count()
        self._created_at: int | None = None
        self._output: list[Json] = []  # the items that are done
        self._open: Json | None = None  # the item that is being written
        self._sent = {"reasoning": "", "message": ""}
        self._logprobs: list[Json] = []  # a message has those of the reasoning too, so they wait for its text
        self._sent_logprobs = 0

    def add(self, part: Json) -> Iterator[str]:
        response = from_chat(self._body, part)
        yield from self._begin(response)
        self._logprobs += token_logprobs(part["choices"][0])
        for item in response["output"]:
            if text := item["content"][0]["text"]:
                yield from self._write(item, text)

    def finish(self, whole: Json) -> Iterator[str]:
        yield from self._begin(whole)
        for item in whole["output"]:
            if item["type"] not in self._sent:
                yield from self._close()
                yield from self._call(item)
                continue
            part, sent = item["content"][0], self._sent[item["type"]]
            self._logprobs = part.get("logprobs", self._logprobs)
            rest = unsent(part["text"], sent)
            if rest or not sent or len(part.get("logprobs", ())) > self._sent_logprobs:
                yield from self._write(item, rest)
            if self._open and self._open["type"] == "message" == item["type"]:
                self._open["status"] = item["status"]
        yield from self._close()
        # Also for a reply that was cut, as its status says: the SDK's stream helper raises on any other last event.
        yield self._event("completed", response=whole | {"created_at": self._created_at, "output": self._output})

    def fail(self, error: ChatError) -> str:
        fields = {"code": error.code, "message": str(error), "param": error.param}
        # The SDK raises only for an event that has `error`.
        return named_event("error", sequence_number=next(self._numbers), **fields, **error_body(error))

    def _begin(self, response: Json) -> Iterator[str]:
        if self._created_at is None:
            self._created_at = response["created_at"]
            begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
            yield self._event("created", response=begun)
            yield self._event("in_progress", response=begun)

    def _write(self, item: Json, text: str) -> Iterator[str]:
        if not self._open or self._open["type"] != item["type"]:
            yield from self._start(item)
        assert self._open
        part, more = self._open["content"][0], {}
        part["text"] += text
        self._sent[item["type"]] += text
        if "logprobs" in part:
            more["logprobs"] = self._logprobs[self._sent_logprobs :]
            part["logprobs"] += more["logprobs"]
            self._sent_logprobs = len(self._logprobs)
        yield self._event(f"{part['type']}.delta", **self._place(self._open), content_index=0, delta=text, **more)

    def _start(self, item: Json) -> Iterator[str]:
        yield from self._close()
        part = item["content"][0] | {"text": ""} | ({"logprobs": []} if item["type"] == "message" else {})
        if self._sent[item["type"]]:  # a model may go back to reasoning, and each item needs an id of its own
            item = item | {"id": f"{item['id']}{PART}{len(self._output)}"}
        self._open = item | {"content": [part]}
        yield self._added(item | {"content": []})
        yield self._event("content_part.added", **self._place(item), content_index=0, part=part)

    def _close(self) -> Iterator[str]:
        item, self._open = self._open, None
        if item:
            part, place = item["content"][0], self._place(item) | {"content_index": 0}
            logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._event(f"{part['type']}.done", **place, **logprobs, text=part["text"])
            yield self._event("content_part.done", **place, part=part)
            yield self._done(item)

    def _call(self, item: Json) -> Iterator[str]:
        if item["type"] in _STREAMED_FIELDS:
            field, name = _STREAMED_FIELDS[item["type"]]
            yield self._added(item | {field: ""})
            yield self._event(f"{name}.delta", **self._place(item), delta=item[field])
            yield self._event(f"{name}.done", **self._place(item), name=item["name"], **{field: item[field]})
        else:
            yield self._added(item)
        yield self._done(item)

    def _added(self, item: Json) -> str:
        return self._event("output_item.added", output_index=len(self._output), item=item | {"status": "in_progress"})

    def _done(self, item: Json) -> str:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self, item: Json) -> Json:
        return {"output_index": len(self._output), "item_id": item["id"]}

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)
