"""Renders a model's chat template, and makes the parser and the grammar of its replies."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from agl_ray.model.chat.fitting import fit_messages, fit_tools, for_template
from agl_ray.model.chat.grammar import Marker, json_rule, text_until
from agl_ray.model.chat.images import NO_IMAGES, PromptImages, as_template_parts
from agl_ray.model.chat.markup import THINK
from agl_ray.model.chat.probes import HELLO, apply_template, probe_template
from agl_ray.model.chat.replies import ParsedReply, ReplyParser
from agl_ray.types.calls import Message, Tool
from agl_ray.types.images import mark_of

BREAK = "\ud800"  # half of a surrogate pair, which no valid text has
_GAP = r"/\n{1,2}/?"


class ChatTemplate:
    """A model's chat template, with its tool parser. Rendering raises ValueError for messages that it refuses."""

    def __init__(self, tokenizer: Any, image_tokens: Sequence[str] = ()) -> None:
        """`image_tokens` are the one that the template writes for an image, and then any others of images."""
        self._tokenizer, self._image_tokens = tokenizer, image_tokens
        self._source = str(tokenizer.chat_template)
        self.traits = probe_template(tokenizer, *image_tokens[:1])
        self.markup, self.thinks = self.traits.markup, bool(self.traits.markup.thought_start)
        self.knows_tools = self.traits.preamble is None
        # The template that we render, which an export must ship too.
        self.source = self.traits.preamble or tokenizer.chat_template
        self.escaped = Escaper(self._control_tokens() | set(image_tokens)).escaped

    def takes(self, option: str) -> bool:
        return option in self._source or (option == "enable_thinking" and self.traits.thinking_switch is not None)

    @property
    def image_frame(self) -> tuple[str, str]:
        """What the template writes before and after an image's token. Raises ValueError if it writes none."""
        before, token, after = self.traits.image_text.partition(self._image_tokens[0])
        if not token:
            raise ValueError("The model's chat template has no place for an image.")
        return before, after

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        images: PromptImages = NO_IMAGES,
    ) -> str:
        """The prompt's text, escaped for `ChatCodec.encode`. Each image is still a mark in it."""
        return self.render_fitted(fit_messages(messages, self.traits), tools, options, images=images)

    def render_fitted(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        images: PromptImages = NO_IMAGES,
    ) -> str:
        """Renders messages whose roles are in an order that the template takes."""
        options = self.escaped(dict(options or {}))
        if "enable_thinking" in options and self.traits.thinking_switch:
            name, on, off = self.traits.thinking_switch
            options = {name: on if options["enable_thinking"] else off} | options
        messages = self.escaped([for_template(message, self.traits) for message in messages])
        options["tools"] = self.escaped(fit_tools(tools, self.traits)) or None
        if self.traits.preamble:
            options["chat_template"] = self.traits.preamble
        # Our lines that describe tools make text of parts. Elsewhere the template gets parts, as in transformers.
        if images and not (self.traits.preamble and (tools or any(each["role"] == "tool" for each in messages))):
            messages = [as_template_parts(each, images) if each["role"] == "user" else each for each in messages]
        text = apply_template(self._tokenizer, messages, add_generation_prompt, **options)
        for mark in map(mark_of, images):
            text = text.replace(self._image_tokens[0].join(self.image_frame) + mark, mark)
        return text

    def begun_reply(self, prompt: str, message: Message) -> str:
        """The escaped text that follows `prompt`, for a reply that the client has begun with `message`."""
        start, end, content = self.markup.thought_start, self.markup.thought_end, message["content"]
        reasoning = message.get("reasoning_content") if self.thinks else None
        if self.thinks and not reasoning and content.lstrip().startswith(start):
            reasoning, ended, content = content.lstrip()[len(start) :].partition(end)
        elif reasoning:
            ended = end + self.markup.next_section if content else ""
        else:
            return (self._answer_start() if content else "") + self.escaped(content)
        if self.markup.is_in_thought(prompt):
            start, reasoning = "", reasoning.lstrip("\n")
        answer = self._answer_start() + self.escaped(content) if content else ""
        return start + self.escaped(reasoning) + ended + answer

    def reply_parser(self, prompt: str, tools: Sequence[Tool], several: bool = True, begun: str = "") -> ReplyParser:
        """A parser for the reply to `prompt`, which ends with `begun` if the client has begun the reply."""
        parser = ReplyParser(self.markup, self.traits.calls.parser, tools, several)
        parser.follow(prompt, begun)
        return parser

    def parse(self, prompt: str, text: str, tools: Sequence[Tool]) -> ParsedReply:
        """Parses the whole reply `text`. Tool calls are looked for only if there are `tools`."""
        parser = self.reply_parser(prompt, tools)
        parser.feed(text)
        return parser.finish()[1]

    def grammar(
        self,
        prompt: str,
        tools: Sequence[Tool],
        several: bool,
        schema: dict[str, Any] | None,
        marker: Marker,
        begun: str = "",
    ) -> str:
        """The grammar of a reply that calls one of `tools`, or is JSON that fits `schema`. It may think first."""
        markup, calls = self.markup, self.traits.calls
        answers, rules = [], []
        if tools:
            more = f"({marker(calls.between)} call)*" if several and calls.are_parallel else ""
            # The line break is a symbol of its own, or the lexer could not tell it from the one between two calls.
            closing = " ".join(map(marker, calls.after.partition("\n")))
            whole = f"{marker(calls.before)} call {more} {closing}"
            if calls.parser.is_whole_answer:
                answers.append(f"{whole} {self._end_rule(self.traits.call_end, marker)}")
            else:
                answers.append(self._answer_rule(whole, self.traits.call_end, marker))
            rules.append(calls.parser.rules(tools, marker))
        if schema is not None:
            answers.append(self._answer_rule(json_rule(schema), self.traits.turn_end, marker))
        # Families differ in the line breaks round a thought, so up to two are allowed.
        thought = '" "?' if markup.space_before else ""
        if markup.is_past_thought(prompt):
            thought = "" if prompt[-1].isspace() else _GAP
        elif self.thinks:
            thought = f"thought {marker(markup.next_section) or _GAP}"
            if not self.reply_parser(prompt, (), begun=begun).is_in_thought:
                gap = "" if prompt[-1].isspace() or markup.next_section else _GAP
                thought = f"{gap} ({marker(markup.thought_start)} {thought})?"
            rules.append(text_until("thought", markup.thought_end, marker))
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _answer_start(self) -> str:
        return self.markup.answer_starts[0] if self.markup.answer_starts else ""

    def _answer_rule(self, body: str, end: str | None, marker: Marker) -> str:
        closing = f"({marker(self.markup.answer_end)})?" if self.markup.answer_end else ""
        return f"{marker(self._answer_start())} {body} {closing} {self._end_rule(end, marker)}"

    def _end_rule(self, end: str | None, marker: Marker) -> str:
        """A grammar ends with the tokenizer's end token unless it names another."""
        return "" if end in (None, self._tokenizer.eos_token) else marker(end or "")

    def _control_tokens(self) -> set[str]:
        """Special tokens, and added tokens that mark turns. Not `<think>`, since replies contain that."""
        turns = apply_template(self._tokenizer, HELLO, chat_template=self.traits.preamble)
        with suppress(ValueError):
            longer = [*HELLO, {"role": "assistant", "content": "Hello"}, *HELLO]
            turns += apply_template(self._tokenizer, longer, chat_template=self.traits.preamble)
        added = self._tokenizer.added_tokens_decoder.values()
        marking = {token.content for token in added if token.special or token.content in turns}
        return {token for token in marking | self.traits.end_tokens if token.strip()} - set(THINK.tags)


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
