"""Streams chat completions and completions as chunks."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.events import token_logprobs, unsent
from agl_ray.llm_proxy.formats.fields import Json, data_event
from agl_ray.llm_proxy.formats.openai_chat import error_body
from agl_ray.traces.chat_spans import RECORDED


class _Chunks(ABC):
    """Wraps the parts of choices in chunks that all have the same head."""

    kind: str

    def __init__(self, body: Json) -> None:
        self._options = body.get("stream_options")
        self._head: Json = {}
        self._texts: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))  # sent, by choice and field
        self._tokens: Counter[int] = Counter()  # how many logprobs have been sent, by choice

    def add(self, part: Json) -> Iterator[str]:
        for piece in self._new(part["choices"][0]):
            yield self._chunk(part, choices=[piece])

    def finish(self, whole: Json) -> Iterator[str]:
        for choice in whole["choices"]:
            for piece in self._rest(choice):
                yield self._chunk(whole, choices=[piece])
        if isinstance(self._options, dict) and self._options.get("include_usage"):
            yield self._chunk(whole, choices=[], usage=whole.get("usage"))
        yield "data: [DONE]\n\n"

    def fail(self, error: ChatError) -> str:
        return data_event(error_body(error))

    def _chunk(self, completion: Json, **fields: object) -> str:
        if not self._head:
            self._head = {name: completion.get(name) for name in ("id", "created", "model", RECORDED)}
        return data_event(self._head | {"object": self.kind} | fields)

    @abstractmethod
    def _new(self, choice: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _rest(self, choice: Json) -> Iterator[Json]: ...


class ChatEvents(_Chunks):
    """The chunks of a chat completion."""

    kind = "chat.completion.chunk"

    def _new(self, choice: Json) -> Iterator[Json]:
        index, delta = choice["index"], choice["message"]
        yield from self._opening(index)
        if any(delta.values()):
            for field, text in delta.items():
                self._texts[index][field] += text
            self._tokens[index] += len(token_logprobs(choice))
            yield {"index": index, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}

    def _rest(self, choice: Json) -> Iterator[Json]:
        index, logprobs = choice["index"], choice.get("logprobs")
        yield from self._opening(index)
        delta = {name: value for name, value in choice["message"].items() if value is not None and name != "role"}
        for field, sent in self._texts[index].items():
            if rest := unsent(delta.pop(field, ""), sent):
                delta[field] = rest
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(calls)]
        if self._tokens[index]:
            logprobs = {"content": token_logprobs(choice)[self._tokens[index] :]}
        if delta or logprobs:
            yield {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}

    def _opening(self, index: int) -> Iterator[Json]:
        if index not in self._texts:
            self._texts[index] = defaultdict(str)
            yield {"index": index, "delta": {"role": "assistant"}, "finish_reason": None}


class CompletionEvents(_Chunks):
    """The chunks of a completion of a bare prompt."""

    kind = "text_completion"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._offsets: Counter[int] = Counter()  # the length of the tokens that have been sent, by choice

    def _new(self, choice: Json) -> Iterator[Json]:
        index = choice["index"]
        if logprobs := choice["logprobs"]:
            offsets = [self._offsets[index] + offset for offset in logprobs["text_offset"]]
            choice = choice | {"logprobs": logprobs | {"text_offset": offsets}}
            self._offsets[index] += sum(map(len, logprobs["tokens"]))
            self._tokens[index] += len(logprobs["tokens"])
        if choice["text"]:
            self._texts[index]["text"] += choice["text"]
            yield choice

    def _rest(self, choice: Json) -> Iterator[Json]:
        index = choice["index"]
        if logprobs := choice["logprobs"]:
            logprobs = {name: values[self._tokens[index] :] for name, values in logprobs.items()}
        yield choice | {"text": unsent(choice["text"], self._texts[index]["text"]), "logprobs": logprobs}
