"""Finds out what a chat template can do, by rendering small conversations and looking for their text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from agl_ray.model.chat.markup import Markup, markup_of
from agl_ray.model.chat.tool_parsers import HERMES, TOOL_PARSERS, TagPerArgument, ToolParser
from agl_ray.types.calls import Message, Tool

HELLO = [{"role": "user", "content": "Hello"}]
_PREAMBLE = Path(__file__).with_name("tool_preamble.jinja")
_TOOL = Tool("probe_tool", "probe description", {"type": "object", "properties": {"word": {"type": "string"}}})
_ANSWER, _THOUGHT, _RESULT = "probe answer", "probe thought", "probe result"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINKING_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
)


@dataclass(frozen=True)
class CallStyle:
    """How a template writes the tool calls of one message."""

    parser: ToolParser = HERMES
    takes_json_text: bool = False  # it wants arguments as text, and not as an object
    are_parallel: bool = True
    before: str = ""  # these three are the text round the calls
    between: str = "\n"
    after: str = ""


@dataclass(frozen=True)
class Traits:
    """What a template writes, and which messages it takes without refusing or dropping them."""

    markup: Markup
    calls: CallStyle
    writes_calls: bool  # in the family's own format
    preamble: str | None  # the template behind our lines that describe tools, if it needs those
    turn_end: str | None  # these two are tokens
    call_end: str | None
    end_tokens: frozenset[str]  # those two, and the one that ends an earlier turn if it is another
    reasoning_key: str | None
    thinking_switch: tuple[str, Any, Any] | None  # a variable, with its values for on and off
    has_system_role: bool
    takes_any_system: bool  # several system messages, and late ones
    must_alternate: bool
    needs_user_first: bool
    takes_empty_replies: bool
    takes_stray_results: bool
    takes_text_beside_calls: bool
    takes_broken_arguments: bool
    shows_names: bool
    shows_whole_schemas: bool
    image_text: str  # what it writes for an image, if anything


def apply_template(
    tokenizer: Any, messages: Sequence[Message], add_generation_prompt: bool = True, **options: Any
) -> str:
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )
    except (TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"The model's chat template refuses these messages: {error}.") from None


def probe_template(tokenizer: Any, image_token: str | None = None) -> Traits:
    """Raises ValueError for a template that cannot render one message of a user."""
    probe = _Probe(tokenizer)
    markup = probe.with_padding(markup_of(str(tokenizer.chat_template)))
    has_system_role = probe.keeps("system", "user")
    must_alternate = not probe.keeps("user", "user", "assistant", "assistant", "user")
    takes_any_system = probe.keeps("system", "system", "user", "assistant", "system", "user", "system")
    own_style, image_text = probe.call_style(), probe.image_text(image_token) if image_token else ""
    describes_tools = _TOOL.description in probe.render(HELLO, tools=[_TOOL.as_openai()])
    if own_style and not describes_tools and not own_style.parser.example:
        own_style = None
    style = own_style or CallStyle()
    if not (own_style and describes_tools):
        probe.add_preamble(
            HAS_SYSTEM_ROLE=has_system_role,
            MUST_ALTERNATE=must_alternate,
            WRITES_CALLS=own_style is not None,
            EXAMPLE_CALL=style.parser.example,
            IMAGE_TEXT=image_text,
        )
    turn_ends = probe.turn_ends(markup)
    turn_end = turn_ends[0] if turn_ends else None
    call_end = probe.call_end(style, markup) if own_style else turn_end
    reasoning_key = probe.reasoning_key(style)
    broken: list[Any] = [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [_call(0, "{probe cut")]},
        _result(0),
    ]
    return Traits(
        markup=markup,
        calls=style,
        writes_calls=own_style is not None,
        preamble=probe.preamble,
        turn_end=turn_end,
        call_end=call_end,
        end_tokens=frozenset(token for token in (*turn_ends, call_end) if token),
        reasoning_key=reasoning_key,
        thinking_switch=probe.thinking_switch(),
        has_system_role=has_system_role,
        takes_any_system=takes_any_system and not must_alternate,
        must_alternate=must_alternate,
        needs_user_first=not probe.takes_any_start(style),
        takes_empty_replies=bool(probe.render([*HELLO, {"role": "assistant", "content": ""}, *HELLO])),
        takes_stray_results=probe.keeps("user", "tool", "assistant", "tool", "user"),
        takes_text_beside_calls=probe.takes_text_beside_calls(style, reasoning_key),
        takes_broken_arguments="{probe cut" in probe.render(broken),
        shows_names="probe_name" in probe.render([HELLO[0] | {"name": "probe_name"}]),
        shows_whole_schemas=probe.shows_whole_schemas(),
        image_text=image_text,
    )


class _Probe:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.preamble: str | None = None
        # The templates of vision models drop text that is not in a list of parts.
        self._needs_parts = "Hello" not in self._render_as_given(HELLO)
        if self._needs_parts and "Hello" not in self.render(HELLO):
            self._needs_parts = False
            apply_template(tokenizer, HELLO)

    def add_preamble(self, **settings: Any) -> None:
        lines = _PREAMBLE.read_text(encoding="utf-8")
        for name, value in (settings | {"NEEDS_PARTS": self._needs_parts}).items():
            lines = lines.replace(name, json.dumps(value, ensure_ascii=False))
        self.preamble, self._needs_parts = lines.rstrip() + self._tokenizer.get_chat_template(), False

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """The rendered text, which is empty if the template refuses."""
        if self._needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._render_as_given(messages, **options)

    def _render_as_given(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return apply_template(self._tokenizer, messages, chat_template=self.preamble, **options)
        except ValueError:
            return ""

    def image_text(self, token: str) -> str:
        parts = [{"type": "text", "text": "probe-before"}, {"type": "image"}, {"type": "text", "text": "probe-after"}]
        text = self._render_as_given([{"role": "user", "content": parts}])
        between = text.partition("probe-before")[2].partition("probe-after")[0]
        return between if token in between else ""

    def keeps(self, *roles: str) -> bool:
        """Whether messages of these roles are all in the prompt, in their order."""
        messages = [{"role": role, "content": f"probe {place}"} for place, role in enumerate(roles)]
        return re.findall(r"probe \d", self.render(messages)) == [message["content"] for message in messages]

    def takes_any_start(self, style: CallStyle) -> bool:
        call_first = _call_turn(style.takes_json_text, 1)
        shows_call = "seven" in self.render(call_first, tools=[_TOOL.as_openai()])
        only_system = self.render([{"role": "system", "content": _ANSWER}], tools=[_TOOL.as_openai()])
        return shows_call and self.keeps("assistant", "user") and _ANSWER in only_system and _TOOL.name in only_system

    def takes_text_beside_calls(self, style: CallStyle, reasoning_key: str | None) -> bool:
        """Whether such text comes before the call's result, in later turns too."""
        thought = {reasoning_key: _THOUGHT} if reasoning_key else {}
        turn = _call_turn(style.takes_json_text, 1, content=_ANSWER, **thought)
        text = self.render([*HELLO, *turn, *turn], tools=[_TOOL.as_openai()])
        return re.findall(f"{_ANSWER}|{_RESULT}", text) == [_ANSWER, _RESULT] * 2

    def render_calls(self, as_text: bool, count: int, **fields: Any) -> str:
        """What the template writes between the user's message and the first result of `count` calls."""
        whole = self.render([*HELLO, *_call_turn(as_text, count, **fields)], tools=[_TOOL.as_openai()])
        written, result, _ = whole.partition("Hello")[2].partition(_RESULT)
        return written if result else ""

    def call_style(self) -> CallStyle | None:
        """The style of the parser that reads back a probe call. None if none does, or if results are dropped."""
        for as_text in (False, True):
            one = self.render_calls(as_text, 1)
            for parser in TOOL_PARSERS:
                if not (spans := _call_spans(parser, one, 1)):
                    continue
                start, end = spans[0]
                if isinstance(parser, TagPerArgument) and not any(tag in one for tag in parser.after_key):
                    continue  # the same tags with other line breaks
                before = one[parser.find(one, 0) : start] if parser.block[0] else ""
                after = _leading_space(one[end:]) + parser.block[1]
                two = self.render_calls(as_text, 2)
                both = _call_spans(parser, two, 2)
                between = two[both[0][1] : both[1][0]] if both else ""
                return CallStyle(parser, as_text, bool(both), before, between, after)
        return None

    def with_padding(self, markup: Markup) -> Markup:
        """Left in the content, padding would be doubled when the reply is rendered again."""
        answered = self.render([*HELLO, {"role": "assistant", "content": _ANSWER}], add_generation_prompt=False)
        before, _, after = answered.partition(_ANSWER)
        has_line_break = after.startswith("\n") and self._first_token(after, markup) is not None
        return replace(markup, space_before=before == self.render(HELLO) + " ", line_break_after=has_line_break)

    def turn_ends(self, markup: Markup) -> list[str]:
        """The tokens after the last answer and after an earlier one. GLM has only the next turn's first token."""
        answered = [*HELLO, {"role": "assistant", "content": _ANSWER}]
        texts = [self.render(answered, add_generation_prompt=False)]
        if not markup.answer_end:  # or that tag alone may end an earlier turn, and the next token is no end
            texts.append(self.render([*answered, *HELLO]))
        return [token for text in texts if (token := self._first_token(text.partition(_ANSWER)[2], markup))]

    def call_end(self, style: CallStyle, markup: Markup) -> str | None:
        written = self.render_calls(style.takes_json_text, 1)
        ((_, end),) = _call_spans(style.parser, written, 1)
        return self._first_token(written[end:].removeprefix(style.after), markup)

    def _first_token(self, text: str, markup: Markup) -> str | None:
        text = text.lstrip().removeprefix(markup.answer_end).lstrip()
        tokens = (token for token in self._tokenizer.get_added_vocab() if token.strip() and text.startswith(token))
        return max(tokens, key=len, default=None)

    def reasoning_key(self, style: CallStyle) -> str | None:
        for key in _REASONING_KEYS:
            answered = [*HELLO, {"role": "assistant", "content": _ANSWER, key: _THOUGHT}]
            written = self.render(answered, add_generation_prompt=False, enable_thinking=True)
            if _THOUGHT in written or _THOUGHT in self.render_calls(style.takes_json_text, 1, **{key: _THOUGHT}):
                return key
        return None

    def thinking_switch(self) -> tuple[str, Any, Any] | None:
        for name, on, off in _THINKING_SWITCHES:
            if self.render(HELLO, **{name: on}) != self.render(HELLO, **{name: off}):
                return name, on, off
        return None

    def shows_whole_schemas(self) -> bool:
        properties = {"a": {"$ref": "#/$defs/a"}, "b": {"oneOf": [{"const": "probe one"}, {"type": "null"}]}}
        schema = {"type": "object", "properties": properties, "$defs": {"a": {"enum": ["probe two"]}}}
        text = self.render(HELLO, tools=[Tool(_TOOL.name, _TOOL.description, schema).as_openai()])
        return "probe one" in text and "probe two" in text


def _call(place: int, arguments: Any) -> dict[str, Any]:
    return {"id": f"call_{place:016}", "type": "function", "function": {"name": _TOOL.name, "arguments": arguments}}


def _result(place: int) -> Message:
    return {"role": "tool", "tool_call_id": f"call_{place:016}", "name": _TOOL.name, "content": _RESULT}


def _call_turn(as_text: bool, count: int, **fields: Any) -> list[Message]:
    """A message with `count` calls, and their results."""
    calls = [_call(place, '{"word": "seven"}' if as_text else {"word": "seven"}) for place in range(count)]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *map(_result, range(count))]


def _call_spans(parser: ToolParser, text: str, count: int) -> list[tuple[int, int]]:
    """Where `count` probe calls begin and end in `text`. Empty unless the parser reads them all back."""
    spans: list[tuple[int, int]] = []
    if (place := parser.find(text, 0)) < 0:
        return []
    place += len(parser.block[0])
    with suppress(ValueError):
        while len(spans) < count:
            start = place + len(_leading_space(text[place:]))
            call = parser.read_call(text, start, [_TOOL])
            if (call.name, call.arguments) != (_TOOL.name, '{"word": "seven"}'):
                return []
            spans.append((start, call.end))
            place = call.end
        return spans if parser.block[1] in text[place:] else []
    return []


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]
