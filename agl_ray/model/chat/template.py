"""A model's chat template, and the reading of its replies: reasoning, content and tool calls."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from agl_ray.model.chat.dialects import DIALECTS, Dialect, Hermes, Marker, ToolCall
from agl_ray.model.chat.escaping import Escaper
from agl_ray.model.chat.grammar import json_rule
from agl_ray.types.calls import Message, Tool

_THINK, _END_THINK = "<think>", "</think>"
_HELLO = [{"role": "user", "content": "Hello"}]
_PROBE = Tool("probe_tool", "probe description", {"type": "object", "properties": {"word": {"type": "string"}}})
_TOOL_PREAMBLE = Path(__file__).with_name("tool_preamble.jinja")


@dataclass(frozen=True)
class Reading:
    content: str
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    broken_call: str | None = None  # why text that began like a tool call is content


class ChatTemplate:
    """Raises ValueError for messages that the template refuses."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._apply(_HELLO)
        self.escaped = Escaper(self._control_tokens()).escaped
        self._source = str(tokenizer.chat_template)
        self.thinks = _END_THINK in self._source
        own = self._own_dialect()
        self.knows_tools, self._dialect = own is not None, own or Hermes()
        # What we render, and so what an export must have.
        self.source = tokenizer.chat_template if self.knows_tools else self._with_tool_preamble()

    def takes(self, option: str) -> bool:
        return option in self._source

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Mapping[str, Any] | None = None
    ) -> str:
        """The result is escaped: it is for `ChatCodec.encode`."""
        options = self.escaped(dict(options or {}))
        messages = self.escaped([_with_parsed_arguments(message) for message in messages])
        offered = self.escaped([tool.as_openai() for tool in tools]) or None
        if not self.knows_tools:
            return self._apply(messages, tools=offered, chat_template=self.source, **options)
        return self._apply(messages if self._dialect.several else _one_call_each(messages), tools=offered, **options)

    def read(self, prompt: str, text: str, tools: Sequence[Tool]) -> Reading:
        """Without `tools`, nothing is taken for a call. The `end` of a call counts from the start of `text`."""
        reasoning, rest = None, text
        if self.thinks and (self._is_thinking(prompt) or text.lstrip().startswith(_THINK)):
            thought, _, rest = text.partition(_END_THINK)
            reasoning, rest = thought.lstrip().removeprefix(_THINK).strip("\n"), rest.lstrip("\n")
        try:
            content, calls = self._dialect.read(rest, tools) if tools else (rest, [])
        except ValueError as error:
            return Reading(rest, reasoning, broken_call=str(error))
        skipped = len(text) - len(rest)
        return Reading(content, reasoning, [ToolCall(each.name, each.arguments, skipped + each.end) for each in calls])

    def grammar(
        self, prompt: str, tools: Sequence[Tool], several: bool, schema: dict[str, Any] | None, marker: Marker
    ) -> str:
        """For a reply that calls one of `tools` or is JSON that fits `schema`. The model may think first."""
        answers, rules = [], []
        if tools:
            answers.append('call ("\\n" call)*' if several and self._dialect.several else "call")
            rules.append(self._dialect.rules(tools, marker))
        if schema is not None:
            answers.append(json_rule(schema))
        thought = ""
        if self.thinks and not prompt.rstrip().endswith(_END_THINK):
            thought = 'thought "\\n\\n"' if self._is_thinking(prompt) else f'({marker(_THINK)} thought "\\n\\n")?'
            end = marker(_END_THINK)
            rules.append(f"thought{'[lazy]' * end.startswith(chr(34))}: /(.|\\n)*/ {end}")
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _is_thinking(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(_THINK)

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool = True, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}.") from None

    def _control_tokens(self) -> set[str]:
        """The special ones, and others that mark turns. Replies spell out their reasoning, so its tags are left."""
        turns = self._apply(_HELLO)
        with suppress(ValueError):
            turns += self._apply([*_HELLO, {"role": "assistant", "content": "Hello"}, *_HELLO])
        added = self._tokenizer.added_tokens_decoder.values()
        marking = {token.content for token in added if token.special or token.content in turns}
        return {token for token in marking if token.strip()} - {_THINK, _END_THINK}

    def _own_dialect(self) -> Dialect | None:
        """None unless the template shows the tools and their results, and writes calls in a way that we can read."""
        function = {"name": _PROBE.name, "arguments": {"word": "seven"}}
        call = {"id": "call00001", "type": "function", "function": function}
        asked: list[Any] = [*_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result: Message = {"role": "tool", "tool_call_id": call["id"], "content": "probe result"}
        with suppress(ValueError):
            whole = self._apply([*asked, result], tools=[_PROBE.as_openai()])
            if _PROBE.description not in whole or result["content"] not in whole:
                return None
            written = whole.partition("Hello")[2].partition(result["content"])[0]
            for dialect in DIALECTS:
                bare = written[written.find("{") : written.rfind("}") + 1]
                with suppress(ValueError):
                    calls = dialect.read(written if isinstance(dialect, Hermes) else bare, [_PROBE])[1]
                    if [(each.name, json.loads(each.arguments)) for each in calls] == [tuple(function.values())]:
                        return dialect
        return None

    def _with_tool_preamble(self) -> str:
        """The template, after lines that turn tools, calls and results into plain messages."""
        has_system_role = False
        with suppress(ValueError):
            has_system_role = "probe" in self._apply([{"role": "system", "content": "probe"}, *_HELLO])
        preamble = _TOOL_PREAMBLE.read_text(encoding="utf-8").replace("HAS_SYSTEM_ROLE", json.dumps(has_system_role))
        return preamble.rstrip() + self._tokenizer.get_chat_template()


def _with_parsed_arguments(message: Message) -> Message:
    """Templates expect objects. Arguments that are none stay text, so that the model sees what it wrote."""
    from pydantic_core import from_json  # here, so that an engine can run without pydantic

    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Several calls at once become a call and its result in turn."""
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [message | {"tool_calls": [call]} for call in calls]
            continue
        if waiting:
            wanted = message.get("tool_call_id")
            place = next((place for place, each in enumerate(waiting) if each["tool_calls"][0]["id"] == wanted), 0)
            split.append(waiting.pop(place))
        split.append(message)
    return split + waiting
