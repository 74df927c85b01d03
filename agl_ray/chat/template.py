"""A model's chat template, and the reading of its replies: reasoning, content and tool calls."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from agl_ray.chat.dialects import CLOSE, DIALECTS, OPEN, Dialect, Hermes, Marker, ToolCall
from agl_ray.chat.grammar import json_rule
from agl_ray.types.training import Message, Tool

_THINK, _END_THINK = "<think>", "</think>"
_HELLO = [{"role": "user", "content": "Hello"}]
_PROBE = Tool("probe_tool", "probe description", {"type": "object", "properties": {"word": {"type": "string"}}})
_TOOL_GUIDE = (
    "You can use these tools:\n{}\n\nTo use one, write:\n"
    f'{OPEN}\n{{{{"name": "the tool", "arguments": {{{{...}}}}}}}}\n{CLOSE}'
)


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
        self._source = str(tokenizer.chat_template)
        self.thinks = _END_THINK in self._source
        own = self._own_dialect()
        self.knows_tools, self._dialect = own is not None, own or Hermes()

    def takes(self, option: str) -> bool:
        return option in self._source

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Mapping[str, Any] | None = None
    ) -> str:
        options = dict(options or {})
        if not self.knows_tools:
            return self._apply(self._with_guide(_in_plain_text(messages), tools), **options)
        messages = [_with_parsed_arguments(message) for message in messages]
        offered = [tool.as_openai() for tool in tools] or None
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

    def _with_guide(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if not tools:
            return messages
        listed = (json.dumps(tool.as_openai()["function"], ensure_ascii=False) for tool in tools)
        guide, first = _TOOL_GUIDE.format("\n".join(listed)), messages[0]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{guide}"}, *messages[1:]]
        with suppress(ValueError):
            if "probe" in self._apply([{"role": "system", "content": "probe"}, *_HELLO]):
                return [{"role": "system", "content": guide}, *messages]
        return [first | {"content": f"{guide}\n\n{first['content']}"}, *messages[1:]]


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


def _in_plain_text(messages: Sequence[Message]) -> list[Message]:
    """For a template without tools: calls become the assistant's text, and results the user's."""
    plain = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in map(_with_parsed_arguments, run):
            if calls := message.get("tool_calls"):
                blocks = [f"{OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSE}" for call in calls]
                message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *blocks]))}
            plain.append(message)
    return plain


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
