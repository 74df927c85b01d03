"""One parser for each format in which models write tool calls. Each also gives the grammar that forces a call.

transformers' `parse_response` ends a call at the first closing tag, even inside a string, so it cannot do this job.
"""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agl_ray.model.chat.arguments import GEMMA_QUOTE, dumps, read_gemma_object, typed_value
from agl_ray.model.chat.grammar import Marker, json_rule, text_until
from agl_ray.types.calls import Tool

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class ToolCall:
    """A tool call that was parsed from a reply."""

    name: str
    arguments: str  # a JSON object
    end: int  # the offset in the reply at which the call's text ends


class ToolParser:
    """A format of tool calls. Reading raises ValueError for a call that is malformed."""

    name: str
    starts: tuple[str, ...]  # how the calls of a reply may begin; templates write the first
    is_whole_answer = False  # calls cannot follow text in the same section of a reply
    block = ("", "")  # the tags round all the calls of a reply
    text_before: str | None = "{}"  # how text is written in front of calls, if it can be
    example = ""  # shown to the model if the template does not describe the tools

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Splits a reply into its other text and its tool calls."""
        prose, calls, place = [], [], 0
        opening, closing = self.block
        while (start := self.find(text, place)) >= 0:
            prose.append(text[place:start])
            place = start + len(opening)
            while True:
                calls.append(self.read_call(text, _skip_space(text, place), tools))
                place = calls[-1].end
                if not closing or text.startswith(closing, _skip_space(text, place)) or not text[place:].strip():
                    break
            if closing:
                place = _skip_space(text, place) + len(closing)
        if not calls:
            return text, []
        return "\n".join(part.strip("\n") for part in [*prose, text[place:]] if part.strip()), calls

    def find(self, text: str, place: int) -> int:
        return min((found for start in self.starts if (found := text.find(start, place)) >= 0), default=-1)

    def read_call(self, text: str, start: int, tools: Sequence[Tool]) -> ToolCall:
        try:
            name, arguments, end = self._read_call(text, start, tools)
            if not (isinstance(name, str) and name.isprintable()):
                raise ValueError("no function is named")
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are not an object")
            return ToolCall(name, dumps(arguments), end)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        """The name, the arguments and the end of the call at `start`."""
        raise NotImplementedError

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        """Lark rules that define `call`."""
        raise NotImplementedError


class Hermes(ToolParser):
    """JSON between tags, as Qwen2.5 and Qwen3 write it. Also the format for models that have none of their own."""

    name = "Hermes JSON"
    starts = ("<tool_call>",)
    example = '<tool_call>\n{"name": "the tool", "arguments": {...}}\n</tool_call>'

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        name, arguments, end = _read_json_call(text, _expect("<tool_call>", text, start), "arguments")
        return name, arguments, _expect("</tool_call>", text, end)

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        opening, closing = marker("<tool_call>\n"), marker("\n</tool_call>")
        return f"call: {opening} ({_json_calls(tools, 'arguments')}) {closing}"


class Llama(ToolParser):
    """The whole reply is one JSON object, as Llama 3.1 and later write it."""

    name = "Llama JSON"
    starts = ("{", "<|python_tag|>")
    is_whole_answer = True
    text_before = None

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        head = re.match(r'\s*(<\|python_tag\|>)?\s*(?=\{\s*("type":\s*"function",\s*)?"name")', text)
        if not head or '"parameters"' not in text:
            if text.lstrip().startswith("<|python_tag|>"):
                raise ValueError("it is not JSON with a name and parameters")
            return text, []
        calls, place = [], head.end()
        while place < len(text):
            calls.append(self.read_call(text, place, tools))
            place = len(text) - len(text[calls[-1].end :].lstrip("; \n"))
        return "", calls

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        return _read_json_call(text, start, "parameters")

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        return f"call: {_json_calls(tools, 'parameters')}"


@dataclass
class NameThenJson(ToolParser):
    """The tool's name between two tags, and then its arguments as JSON."""

    name: str
    before_name: str
    after_name: str
    closing: str = ""
    block: tuple[str, str] = ("", "")

    def __post_init__(self) -> None:
        self.starts = (self.block[0] or self.before_name,)
        self.example = f"{self.before_name}the_tool{self.after_name}{{...}}{self.closing}".join(self.block)

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        head = _match(rf"{re.escape(self.before_name)}([^\s<\[]+){re.escape(self.after_name)}", text, start)
        arguments, end = _read_json(text, head.end())
        return head[1], arguments, _expect(self.closing.lstrip(), text, end) if self.closing else end

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        calls = (f"{marker(self.before_name + tool.name + self.after_name)} {_arguments_rule(tool)}" for tool in tools)
        return f"call: ({' | '.join(calls)}) {marker(self.closing)}"


class Harmony(ToolParser):
    """A section addressed to the tool, as gpt-oss writes it. The address comes before or after the channel."""

    name = "Harmony"
    starts = (" to=", "<|channel|>commentary to=", "<|channel|>analysis to=")
    is_whole_answer = True
    text_before = "<|channel|>commentary<|message|>{}<|end|><|start|>assistant"

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        address = r"(?:<\|channel\|>\w+ )?to=(?:functions\.)?([^\s<]+)"
        head = _match(address + r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>", text, start)
        return head[1], *_read_json(text, head.end())

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        def one(tool: Tool) -> str:
            as_in_template = marker(f" to=functions.{tool.name}<|channel|>commentary json<|message|>")
            as_trained = marker(f"<|channel|>commentary to=functions.{tool.name} <|constrain|>json<|message|>")
            return f"({as_in_template} | {as_trained}) {_arguments_rule(tool)}"

        return "call: " + " | ".join(map(one, tools))


class Gemma(ToolParser):
    """`call:name{key:value}`, as Gemma 4 writes it."""

    name = "Gemma"
    starts = ("<|tool_call>",)

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        head = _match(r"<\|tool_call>\s*call:([^\s{]+)(?=\{)", text, start)
        arguments, end = read_gemma_object(text, head.end())
        return head[1], arguments, _expect("<tool_call|>", text, end)

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        names = " | ".join(marker(f"<|tool_call>call:{tool.name}") for tool in tools)
        rules = [
            f"call: ({names}) object {marker('<tool_call|>')}",
            'object: "{" (KEY value ("," KEY value)*)? "}"',
            f'value: object | "[" (value ("," value)*)? "]" | {marker(GEMMA_QUOTE)} string | WORD',
            r"KEY: /[\w$@.-][\w$@. -]*:/",
            r"WORD: /true|false|null|None|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]{1,2})?/",
            text_until("string", GEMMA_QUOTE, marker),
        ]
        return "\n".join(rules)


@dataclass
class TagPerArgument(ToolParser):
    """Each argument is bare text between tags. The tags are given as templates write them, with their line breaks."""

    name: str
    call_tags: tuple[str, str, str]  # before the tool's name, after it, and after the last argument
    before_key: str
    after_key: tuple[str, ...]  # if there are two, the first says that the value is a string and the second JSON
    after_value: str
    block: tuple[str, str] = ("", "")
    pads_values: bool = False  # a value stands on lines of its own

    def __post_init__(self) -> None:
        self.starts = (self.block[0] or self.call_tags[0].split("\n")[0],)

    def _read_call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[Any, Any, int]:
        before_name, after_name, closing = map(_loosely, self.call_tags)
        head = _match(rf'{before_name}([^<>"\n]+){after_name}', text, start)
        name = head[1].strip()
        schema = next((tool.parameters for tool in tools if tool.name == name), {})
        before_key, after_key = _loosely(self.before_key), "|".join(map(_loosely, self.after_key))
        pad = r"\n?" if self.pads_values else ""
        # A closing tag ends the value only if the next argument or the call's end follows it.
        value_end = rf"{pad}{_loosely(self.after_value)}(?=\s*(?:{before_key}|{closing}))"
        argument = re.compile(rf'\s*{before_key}([^<>"\n]+)({after_key}){pad}(.*?){value_end}', re.DOTALL)
        arguments, place = {}, head.end()
        while found := argument.match(text, place):
            key, kind, value = found.groups()
            if len(self.after_key) == 1:
                arguments[key] = typed_value(value, key, schema)
            else:
                arguments[key] = value if kind == self.after_key[0] else json.loads(value)
            place = found.end()
        if not (end := re.compile(rf"\s*{closing}").match(text, place)):
            raise ValueError("a closing tag is missing")
        return name, arguments, end.end()

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        before_name, after_name, closing = self.call_tags
        names = " | ".join(marker(before_name + tool.name + after_name) for tool in tools)
        values = f"{marker(self.after_key[0])} text"
        if len(self.after_key) > 1:
            values += f" | {marker(self.after_key[1])} {json_rule({})} {marker(self.after_value)}"
        arguments = r'(argument+ | "\n"?)' if self.block[0] else "argument*"  # DSML leaves a line for no arguments
        rules = [
            f"call: ({names}) {arguments} {marker(closing)}",
            rf'argument: {marker(self.before_key)} /[^<>"\n]+/ ({values})',
            text_until("text", self.after_value, marker),
        ]
        return "\n".join(rules)


_DEEPSEEK_BLOCK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
HERMES = Hermes()
TOOL_PARSERS: tuple[ToolParser, ...] = (
    HERMES,
    TagPerArgument(
        "Qwen XML",
        ("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
        "<parameter=",
        (">\n",),
        "\n</parameter>\n",
        pads_values=True,
    ),
    TagPerArgument(
        "GLM XML", ("<tool_call>", "\n", "</tool_call>"), "<arg_key>", ("</arg_key>\n<arg_value>",), "</arg_value>\n"
    ),
    TagPerArgument(
        "GLM XML", ("<tool_call>", "", "</tool_call>"), "<arg_key>", ("</arg_key><arg_value>",), "</arg_value>"
    ),
    TagPerArgument(
        "DeepSeek DSML",
        ('<｜DSML｜ invoke name="', '">\n', "</｜DSML｜ invoke>"),
        '<｜DSML｜ parameter name="',
        ('" string="true">', '" string="false">'),
        "</｜DSML｜ parameter>\n",
        ("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
    ),
    NameThenJson(
        "DeepSeek V3",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        "\n```json\n",
        "\n```<｜tool▁call▁end｜>",
        _DEEPSEEK_BLOCK,
    ),
    NameThenJson("DeepSeek V3.1", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", _DEEPSEEK_BLOCK),
    NameThenJson("Mistral", "[TOOL_CALLS]", "[ARGS]"),
    Harmony(),
    Gemma(),
    Llama(),
)


def _loosely(tags: str) -> str:
    """A regex for the tags, with any space between two of them."""
    return r"\s*".join(map(re.escape, re.split(r"(?<=>)\n?(?=<)", tags.strip("\n"))))


def _read_json(text: str, start: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, _skip_space(text, start))


def _read_json_call(text: str, start: int, key: str) -> tuple[Any, Any, int]:
    value, end = _read_json(text, start)
    if not isinstance(value, dict):
        raise ValueError("no function is named")
    if value.keys() - {"name", "type", key}:
        raise ValueError(f"it has keys other than name and {key}")
    return value.get("name"), value.get(key, {}), end


def _arguments_rule(tool: Tool) -> str:
    closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
    return json_rule({"type": "object"} | closed | tool.parameters)


def _json_calls(tools: Sequence[Tool], key: str) -> str:
    def one(tool: Tool) -> str:
        head = json.dumps(f'{{"name": {dumps(tool.name)}, "{key}": ')
        return f'{head} {_arguments_rule(tool)} "}}"'

    return " | ".join(map(one, tools))


def _skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _match(head: str, text: str, start: int) -> re.Match[str]:
    if found := re.compile(head).match(text, start):
        return found
    raise ValueError("no function is named")


def _expect(tag: str, text: str, start: int) -> int:
    start = _skip_space(text, start)
    if not text.startswith(tag, start):
        raise ValueError(f"{tag} is missing")
    return start + len(tag)
