"""Splits the text of a reply into reasoning, content and tool calls, piece by piece or all at once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from agl_ray.model.chat.markup import Markup
from agl_ray.model.chat.tool_parsers import ToolCall, ToolParser
from agl_ray.types.calls import Tool


@dataclass(frozen=True)
class Delta:
    """The next piece of a reply. A `call` has the tool's name as its text, and `arguments` belong to the last call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class ParsedReply:
    """The text of a reply, split into the fields of an assistant message."""

    content: str
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # what could not be parsed
    cut_at: int | None = None  # the end of the first call, if further calls were not allowed


class ReplyParser:
    """Parses one reply. The result does not depend on how its text is split among the calls of `feed`.

    Everything from the first tool call on is held until `finish`, because one malformed call makes all of it content.
    Calls are looked for only if there are `tools`.
    """

    def __init__(self, markup: Markup, parser: ToolParser, tools: Sequence[Tool], several_calls: bool = True) -> None:
        self._markup, self._parser, self._tools, self._several_calls = markup, parser, tools, several_calls
        self._state: Literal["start", "thought", "answer", "calls"] = "start"
        self._held = ""  # not yet given out
        self._length = 0  # of all that was fed
        self._may_think = bool(markup.thought_start)
        self._skips_newlines, self._skips_space = False, markup.space_before
        self._deltas: list[Delta] = []
        self._given = 0  # how many deltas have been returned

    @property
    def is_in_thought(self) -> bool:
        return self._state == "thought"

    def follow(self, prompt: str, begun: str = "") -> None:
        """Takes up the reply where the prompt leaves it. `begun` is the end of the prompt that the client wrote."""
        if self._markup.is_in_thought(prompt.removesuffix(begun)):
            self._state, self._skips_newlines = "thought", True
        elif self._markup.thought_end and prompt.endswith(self._markup.thought_end):
            self._skips_newlines = True
        if begun:
            tools, self._tools = self._tools, ()
            self.feed(begun)
            self._tools, self._held, self._length, self._deltas, self._given = tools, "", 0, [], 0

    def feed(self, text: str) -> list[Delta]:
        self._length += len(text)
        if self._skips_space and text:
            text, self._skips_space = text.removeprefix(" "), False
        self._held += text
        self._advance(is_last=False)
        return self._new_deltas()

    def finish(self, stop_string: str | None = None) -> tuple[list[Delta], ParsedReply]:
        """The last deltas, and the whole reply. A stop string that ended the reply may be a call's closing tag."""
        self._advance(is_last=True)
        notices: dict[str, str] = {}
        calls = self._read_calls(stop_string or "", notices) if self._state == "calls" else []
        cut_at = None
        if len(calls) > 1 and not self._several_calls:
            calls, cut_at = calls[:1], calls[0].end
        for call in calls:
            self._deltas += [Delta("call", call.name), Delta("arguments", call.arguments)]
        reasoning, content = self._joined("reasoning"), self._joined("content")
        if not calls and not notices:
            notices = self._unparsed(reasoning, content)
        return self._new_deltas(), ParsedReply(content, reasoning or None, calls, notices, cut_at)

    def _advance(self, is_last: bool) -> None:
        steps = {"start": self._begin_section, "thought": self._read_thought, "answer": self._read_answer}
        while self._state != "calls":
            if self._skips_newlines:
                self._held = self._held.lstrip("\n")
                self._skips_newlines = not self._held
            if not self._held or not steps[self._state](is_last):
                return

    def _begin_section(self, is_last: bool) -> bool:
        """This and the next two return whether they got further, and False if they need more text."""
        markup, text = self._markup, self._held.lstrip()
        thought = [markup.thought_start.lstrip()] if self._may_think else []
        answers = [tag.lstrip() for tag in markup.answer_starts]
        headers = [markup.next_section] if markup.next_section else []
        calls = [tag.lstrip() for tag in self._parser.starts] if self._tools else []
        tags = [*thought, *answers, *headers, *calls]
        tag = next((tag for tag in tags if text.startswith(tag)), None)
        if tag is None:
            if not is_last and any(tag.startswith(text) for tag in tags):
                return False
            self._state = "answer"
        elif tag in calls:
            self._state = "calls"
        else:
            self._held = text[len(tag) :]
            if tag not in headers:
                self._state, self._skips_newlines = ("thought", True) if tag in thought else ("answer", False)
        return True

    def _read_thought(self, is_last: bool) -> bool:
        start, end = self._markup.thought_start, self._markup.thought_end
        if not self._deltas:  # a model may repeat the tag that its prompt ends with
            if self._held.startswith(start):
                self._held, self._skips_newlines = self._held[len(start) :], True
                return True
            if start.startswith(self._held) and not is_last:
                return False
        thought, found, rest = self._held.partition(end)
        if not found and not is_last:
            thought = thought[: len(thought) - partial_length(thought, [end])]
        self._give("reasoning", len(thought.rstrip("\n")))
        if found:
            self._held, self._state, self._skips_newlines = rest, "start", True
            self._may_think = bool(self._markup.answer_starts)
        return bool(found)

    def _read_answer(self, is_last: bool) -> bool:
        end = self._markup.answer_end
        calls = self._parser.starts if self._tools and not self._parser.is_whole_answer else ()
        tags = [*calls, end] if end else calls
        place, tag = min(((self._held.find(tag), tag) for tag in tags if tag in self._held), default=(-1, None))
        if tag == end:
            self._give("content", place)
            self._held, self._state = self._held[len(end) :], "start"
            return True
        if tag is None:
            place = len(self._held) - (0 if is_last else partial_length(self._held, tags))
        # The line breaks in front of a call belong to its markup.
        if self._markup.line_break_after or (calls and (tag or not is_last)):
            place = len(self._held[:place].rstrip("\n"))
        self._give("content", place)
        if tag:
            self._state = "calls"
        return False

    def _read_calls(self, stop_string: str, notices: dict[str, str]) -> list[ToolCall]:
        offset = self._length - len(self._held)
        try:
            prose, calls = self._read_held(stop_string)
        except ValueError as error:
            prose, calls = self._held, []
            notices["broken_tool_call"] = (
                f"A tool call could not be read ({error}). It went back as content, and is trained on."
            )
        if calls and self._markup.answer_end:
            prose = prose.replace(self._markup.answer_end, "").replace(self._markup.next_section, "").strip("\n")
        if prose and (self._several_calls or len(calls) < 2):
            self._deltas.append(Delta("content", "\n" + prose if calls and self._joined("content") else prose))
        return [ToolCall(call.name, call.arguments, offset + call.end) for call in calls]

    def _read_held(self, stop_string: str) -> tuple[str, list[ToolCall]]:
        if stop_string:
            with suppress(ValueError):
                prose, calls = self._parser.read(self._held + stop_string, self._tools)
                if calls and calls[-1].end > len(self._held):
                    return prose.removesuffix((self._held + stop_string)[calls[-1].end :].strip("\n")), calls
        return self._parser.read(self._held, self._tools)

    def _unparsed(self, reasoning: str, content: str) -> dict[str, str]:
        if self._tools and not content.strip() and not self._parser.is_whole_answer:
            with suppress(ValueError):
                if self._parser.read(reasoning, self._tools)[1]:
                    problem = "A reply's only tool call is inside its reasoning, so the agent got no call."
                    return {"tool_call_in_reasoning": problem}
        if tag := next((tag for tag in [*self._markup.tags, *self._markup.header_ends] if tag in content), None):
            return {"stray_markup": f"A reply has {tag} out of place. It went back as content, and is trained on."}
        return {}

    def _give(self, kind: Literal["reasoning", "content"], length: int) -> None:
        if length:
            self._deltas.append(Delta(kind, self._held[:length]))
            self._held = self._held[length:]

    def _joined(self, kind: str) -> str:
        return "".join(delta.text for delta in self._deltas if delta.kind == kind)

    def _new_deltas(self) -> list[Delta]:
        new, self._given = self._deltas[self._given :], len(self._deltas)
        return new


def partial_length(text: str, tags: Iterable[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of the tags."""
    longest = 0
    for tag in tags:
        place = text.find(tag[:1], max(0, len(text) - len(tag) + 1))
        while place >= 0 and not tag.startswith(text[place:]):
            place = text.find(tag[:1], place + 1)
        if place >= 0:
            longest = max(longest, len(text) - place)
    return longest
