"""Converts the tools of Anthropic's Messages API to functions.

Claude knows the schemas of Anthropic's own client tools from its training. Any other model has to be shown them.
"""

import json
from dataclasses import dataclass
from typing import Any

from agl_ray.llm_proxy.formats.chat_tools import function_tool, paragraphs
from agl_ray.llm_proxy.formats.fields import Fields, Json, check, invalid, unsupported
from agl_ray.llm_proxy.formats.schemas import object_schema


def _field(kind: str, description: str, **more: Any) -> Json:
    return {"type": kind, "description": description, **more}


def _file_commands(*commands: str, **more: Json) -> Json:
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        "path": _field("string", "The file, or for view also a directory."),
        "view_range": _field("array", "For view: the first and last line, from 1.", items={"type": "integer"}),
        "file_text": _field("string", "For create: the whole text of the file."),
        "old_str": _field("string", "For str_replace: the text to replace, which must occur exactly once."),
        "new_str": _field("string", "For str_replace: the new text."),
        "insert_line": _field("integer", "For insert: the line to insert after, or 0 for the start."),
    }
    return object_schema(properties | more, "command")


_INSERT_TEXT = _field("string", "For insert: the text to insert.")
_NEW_OR_INSERTED = _field("string", "For str_replace: the new text. For insert: the text to insert.")
_EDITS = "Views, creates and edits files."
_BASH = (
    "Runs a command in a bash shell, whose state is kept between calls.",
    object_schema({"command": _field("string", "The command."), "restart": _field("boolean", "Restarts the shell.")}),
)
_EDITOR_WITH_UNDO = (_EDITS, _file_commands("undo_edit", new_str=_NEW_OR_INSERTED))
_MEMORY = (
    "Keeps notes between conversations, as files under /memories. View that directory before you start a task.",
    _file_commands(
        "delete",
        "rename",
        insert_text=_INSERT_TEXT,
        old_path=_field("string", "For rename: the present path."),
        new_path=_field("string", "For rename: the new path."),
    ),
)
_CLIENT_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _EDITOR_WITH_UNDO,
    "text_editor_20250124": _EDITOR_WITH_UNDO,
    "text_editor_20250429": (_EDITS, _file_commands(new_str=_NEW_OR_INSERTED)),
    "text_editor_20250728": (_EDITS, _file_commands(insert_text=_INSERT_TEXT)),
    "memory_20250818": _MEMORY,
}


class _Tool(Fields):
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] | None = None
    max_characters: int | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    strict: bool | None = None


@dataclass
class _Entry:
    function: Json
    is_offered: bool


class Tools:
    """A request's tools. Its messages may load a deferred tool, and add or remove others."""

    def __init__(self, given: list[Json]) -> None:
        self._entries = [_entry(tool, f"tools.{index}") for index, tool in enumerate(given)]

    @property
    def offered(self) -> list[Json]:
        return [entry.function for entry in self._entries if entry.is_offered]

    def offer(self, name: str, param: str, is_offered: bool = True) -> None:
        if not (named := [entry for entry in self._entries if entry.function["function"]["name"] == name]):
            raise invalid(param, f"{name:.200} is not among the tools")
        named[-1].is_offered = is_offered

    def change(self, block: Json, param: str) -> None:
        """Applies a `tool_addition` or `tool_removal` block."""
        adds = block["type"] == "tool_addition"
        match block.get("tool"):
            case {"type": "tool_reference", "name": str(name)}:
                self.offer(name, param, adds)
            case {"type": "tool_definition", "definition": dict(definition)} if adds:
                function = _entry(definition, f"{param}.tool.definition").function
                others = [each for each in self._entries if each.function["function"]["name"] != definition["name"]]
                self._entries = [*others, _Entry(function, is_offered=True)]
            case _:
                raise invalid(f"{param}.tool", "it must name or define a tool that the agent runs itself")


def _entry(given: Json, param: str) -> _Entry:
    if (kind := str(given.get("type") or "custom")) in _CLIENT_TOOLS:
        description, schema = _CLIENT_TOOLS[kind]
        given = {"description": description, "input_schema": schema} | given
    elif kind != "custom":
        raise unsupported(f"{param}.type={kind}", "Give only tools that the agent runs itself, and that return text.")
    tool = check(_Tool, given, param)
    tool.refuse_others(param, "type", "eager_input_streaming")
    if "direct" not in (tool.allowed_callers or ["direct"]):
        raise unsupported(f"{param}.allowed_callers", "Only the model calls tools here, so add `direct`.")
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()]
    limit = f"A view shows at most {tool.max_characters} characters." if tool.max_characters else None
    description = paragraphs(tool.description, limit, "\n".join(examples))
    return _Entry(function_tool(tool.name, description, tool.input_schema, tool.strict), not tool.defer_loading)
