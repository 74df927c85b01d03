"""One parser for each format in which models write tool calls. Each also gives the grammar that forces a call."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agl_ray.model.chat.grammar import json_rule
from agl_ray.types.calls import Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
Marker = Callable[[str], str]  # turns a tag into a grammar symbol; the tag may be a special token
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    """A tool call that was parsed from a reply."""

    name: str
    arguments: str  # a JSON object
    end: int  # the offset in the reply at which the call's text ends


class Hermes:
    """JSON between tags, as Qwen2.5 and Qwen3 write it. Also the format for models that have none of their own."""

    allows_parallel_calls = True

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Splits a reply into its other text and its tool calls. Raises ValueError if a call is malformed."""
        prose, calls, place = [], [], 0
        while (start := text.find(OPEN, place)) >= 0:
            prose.append(text[place:start])
            name, arguments, end = self._read_one(text, start + len(OPEN), tools)
            place = _expect(CLOSE, text, end)
            calls.append(ToolCall(name, arguments, place))
        if not calls:
            return text, []
        return "\n".join(part.strip("\n") for part in [*prose, text[place:]] if part.strip()), calls

    def _read_one(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[str, str, int]:
        return _read_json_call(text, start, "arguments")

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        """Lark rules that define `call`."""
        return f'call: {marker(OPEN)} "\\n" function "\\n" {marker(CLOSE)}\n{self._function_rules(tools)}'

    def _function_rules(self, tools: Sequence[Tool]) -> str:
        return _json_call_rules(tools, "arguments")


class Xml(Hermes):
    """A tag for each argument, as Qwen3-Coder and Qwen3.5 write it. Only the schema tells "7" from 7."""

    def _read_one(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[str, str, int]:
        if not (head := re.compile(r"\s*<function=([^>\n]+)>").match(text, start)):
            raise ValueError("no function is named")
        schema = next((tool.parameters for tool in tools if tool.name == head[1]), {})
        arguments, place = {}, head.end()
        while found := _PARAMETER.match(text, place):
            name, value = found.groups()
            arguments[name] = _typed(value, schema.get("properties", {}).get(name))
            place = found.end()
        return head[1], _dumps(arguments), _expect("</function>", text, place)

    def _function_rules(self, tools: Sequence[Tool]) -> str:
        heads = " | ".join(json.dumps(f"<function={tool.name}>\n") for tool in tools)
        return (
            f'function: ({heads}) parameter* "</function>"\nparameter: /<parameter=[^>\\n]+>\\n/ value\n'
            'value[lazy]: /(.|\\n)*/ "\\n</parameter>\\n"'
        )


class Llama:
    """The whole reply is one JSON object, as Llama 3.1 and later write it."""

    allows_parallel_calls = False

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        head = re.match(r'\s*(<\|python_tag\|>)?\s*(?=\{\s*("type":\s*"function",\s*)?"name")', text)
        if not head or '"parameters"' not in text:
            return text, []
        calls, place = [], head.end()
        while place < len(text):
            calls.append(ToolCall(*_read_json_call(text, place, "parameters")))
            place = len(text) - len(text[calls[-1].end :].lstrip("; \n"))
        return "", calls

    def rules(self, tools: Sequence[Tool], marker: Marker) -> str:
        return f"call: function\n{_json_call_rules(tools, 'parameters')}"


ToolParser = Hermes | Llama
TOOL_PARSERS: tuple[ToolParser, ...] = (Hermes(), Xml(), Llama())


def _read_json_call(text: str, start: int, key: str) -> tuple[str, str, int]:
    try:
        value, end = json.JSONDecoder().raw_decode(text, len(text) - len(text[start:].lstrip()))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"].isprintable()):
        raise ValueError("no function is named")
    arguments = value.get(key, {})
    if value.keys() - {"name", "type", key} or not isinstance(arguments, dict):
        raise ValueError(f"its {key} are not an object")
    return value["name"], _dumps(arguments), end


def _json_call_rules(tools: Sequence[Tool], key: str) -> str:
    def one(tool: Tool) -> str:
        head = json.dumps(f'{{"name": {_dumps(tool.name)}, "{key}": ')
        closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
        return f'{head} {json_rule({"type": "object"} | closed | tool.parameters)} "}}"'

    return "function: " + " | ".join(map(one, tools))


def _expect(marker: str, text: str, start: int) -> int:
    rest = text[start:].lstrip()
    if not rest.startswith(marker):
        raise ValueError(f"{marker} is missing")
    return len(text) - len(rest) + len(marker)


def _typed(text: str, schema: Any) -> Any:
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    if not any("string" in option.get("type", ()) for option in options if isinstance(option, dict)):
        with suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _dumps(value: Any) -> str:
    """JSON as a template's `tojson` writes it. Raises ValueError for NaN or a lone surrogate: clients refuse them."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
