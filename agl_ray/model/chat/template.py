"""Renders a model's chat template, and parses its replies into reasoning, content and tool calls."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from agl_ray.model.chat.grammar import json_rule
from agl_ray.model.chat.tool_parsers import TOOL_PARSERS, Hermes, Marker, ToolCall, ToolParser
from agl_ray.types.calls import Message, Tool

_THINK, _END_THINK = "<think>", "</think>"
_HELLO = [{"role": "user", "content": "Hello"}]
_PROBE = Tool("probe_tool", "probe description", {"type": "object", "properties": {"word": {"type": "string"}}})
_TOOL_PREAMBLE = Path(__file__).with_name("tool_preamble.jinja")
BREAK = "\ud800"  # half of a surrogate pair, which no valid text has


@dataclass(frozen=True)
class ParsedReply:
    """The text of a reply, split into the fields of an assistant message."""

    content: str
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    broken_call: str | None = None  # why a tool call could not be parsed; its text is then in `content`


class ChatTemplate:
    """A model's chat template, with its tool parser. Rendering raises ValueError for messages that it refuses."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._apply(_HELLO)
        self.escaped = Escaper(self._control_tokens()).escaped
        self._source = str(tokenizer.chat_template)
        self.thinks = _END_THINK in self._source
        parser = self._detect_tool_parser()
        self.knows_tools = parser is not None
        self._parser = parser or Hermes()
        # The template that we render, which an export must ship too.
        self.source = tokenizer.chat_template if self.knows_tools else self._with_tool_preamble()

    def takes(self, option: str) -> bool:
        return option in self._source

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Mapping[str, Any] | None = None
    ) -> str:
        """The prompt's text, escaped for `ChatCodec.encode`."""
        options = self.escaped(dict(options or {}))
        messages = self.escaped([_with_parsed_arguments(message) for message in messages])
        offered = self.escaped([tool.as_openai() for tool in tools]) or None
        if not self.knows_tools:
            return self._apply(messages, tools=offered, chat_template=self.source, **options)
        if not self._parser.allows_parallel_calls:
            messages = _one_call_each(messages)
        return self._apply(messages, tools=offered, **options)

    def parse(self, prompt: str, text: str, tools: Sequence[Tool]) -> ParsedReply:
        """Parses the reply `text`. Tool calls are looked for only if there are `tools`."""
        reasoning, rest = None, text
        if self.thinks and (prompt.rstrip().endswith(_THINK) or text.lstrip().startswith(_THINK)):
            thought, _, rest = text.partition(_END_THINK)
            reasoning, rest = thought.lstrip().removeprefix(_THINK).strip("\n"), rest.lstrip("\n")
        try:
            content, calls = self._parser.read(rest, tools) if tools else (rest, [])
        except ValueError as error:
            return ParsedReply(rest, reasoning, broken_call=str(error))
        skipped = len(text) - len(rest)
        return ParsedReply(content, reasoning, [replace(call, end=skipped + call.end) for call in calls])

    def grammar(
        self, prompt: str, tools: Sequence[Tool], several: bool, schema: dict[str, Any] | None, marker: Marker
    ) -> str:
        """The grammar of a reply that calls one of `tools`, or is JSON that fits `schema`. It may think first."""
        answers, rules = [], []
        if tools:
            answers.append('call ("\\n" call)*' if several and self._parser.allows_parallel_calls else "call")
            rules.append(self._parser.rules(tools, marker))
        if schema is not None:
            answers.append(json_rule(schema))
        thought = ""
        if self.thinks and not prompt.rstrip().endswith(_END_THINK):
            has_begun = prompt.rstrip().endswith(_THINK)
            thought = 'thought "\\n\\n"' if has_begun else f'({marker(_THINK)} thought "\\n\\n")?'
            end = marker(_END_THINK)
            name = "thought[lazy]" if end.startswith('"') else "thought"  # plain text, unlike a token, could run on
            rules.append(f"{name}: /(.|\\n)*/ {end}")
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool = True, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}.") from None

    def _control_tokens(self) -> set[str]:
        """Special tokens, and added tokens that mark turns. Not the reasoning tags, since replies contain those."""
        turns = self._apply(_HELLO)
        with suppress(ValueError):
            turns += self._apply([*_HELLO, {"role": "assistant", "content": "Hello"}, *_HELLO])
        added = self._tokenizer.added_tokens_decoder.values()
        marking = {token.content for token in added if token.special or token.content in turns}
        return {token for token in marking if token.strip()} - {_THINK, _END_THINK}

    def _detect_tool_parser(self) -> ToolParser | None:
        """The parser that reads back a probe call. None if none does, or if the template drops tools or results."""
        function = {"name": _PROBE.name, "arguments": {"word": "seven"}}
        call = {"id": "call00001", "type": "function", "function": function}
        asked: list[Any] = [*_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result: Message = {"role": "tool", "tool_call_id": call["id"], "content": "probe result"}
        with suppress(ValueError):
            whole = self._apply([*asked, result], tools=[_PROBE.as_openai()])
            if _PROBE.description not in whole or result["content"] not in whole:
                return None
            written = whole.partition("Hello")[2].partition(result["content"])[0]
            bare = written[written.find("{") : written.rfind("}") + 1]
            for parser in TOOL_PARSERS:
                with suppress(ValueError):
                    _, calls = parser.read(written if isinstance(parser, Hermes) else bare, [_PROBE])
                    if [(each.name, json.loads(each.arguments)) for each in calls] == [tuple(function.values())]:
                        return parser
        return None

    def _with_tool_preamble(self) -> str:
        """The template, after lines that turn tools, calls and results into plain messages."""
        has_system_role = False
        with suppress(ValueError):
            has_system_role = "probe" in self._apply([{"role": "system", "content": "probe"}, *_HELLO])
        preamble = _TOOL_PREAMBLE.read_text(encoding="utf-8").replace("HAS_SYSTEM_ROLE", json.dumps(has_system_role))
        return preamble.rstrip() + self._tokenizer.get_chat_template()


def _with_parsed_arguments(message: Message) -> Message:
    """Templates expect a call's arguments as an object. Invalid JSON stays text, so the model sees what it wrote."""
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
    """Rewrites a message with parallel tool calls as one message for each call, followed by that call's result."""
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


class Escaper:
    """Keeps the text of a message from becoming a control token, such as the one that ends a turn.

    A chat template joins its own tokens and the messages into one string. So before that, a `BREAK` is put into each
    place where a message spells a control token, and the tokenizer gets the text on either side of it separately.
    """

    def __init__(self, control_tokens: Collection[str]) -> None:
        self._pattern = re.compile(_any_of(sorted(token for token in control_tokens if len(token) > 1)) or "(?!)")

    def escaped(self, value: Any) -> Any:
        """Escapes a string, or every string inside a message or a tool."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escaped(each) for each in value]
        while isinstance(value, str) and self._pattern.search(value):  # again, for a token inside another
            value = self._pattern.sub(lambda token: f"{token[0][0]}{BREAK}{token[0][1:]}", value)
        return value


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def after(text: str, length: int) -> str:
    """What follows the first `length` characters of an escaped text, which are counted without its breaks."""
    place = text.find(BREAK)
    while 0 <= place <= length:
        length, place = length + 1, text.find(BREAK, place + 1)
    return text[length:]


def _any_of(words: list[str]) -> str:
    """A regex for the sorted words, nested by common prefix for speed: some models have a thousand control tokens."""
    if "" in words or not words:
        return ""
    groups = groupby(words, key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
