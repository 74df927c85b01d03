"""Converts the tools of OpenAI's Responses API, with their calls and results, to and from functions."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agl_ray.llm_proxy.formats.chat_tools import (
    custom_arguments,
    custom_as_function,
    custom_input,
    function_tool,
    paragraphs,
)
from agl_ray.llm_proxy.formats.fields import Fields, Json, Notices, check, invalid, unsupported
from agl_ray.llm_proxy.formats.openai_chat import tool_call
from agl_ray.llm_proxy.formats.schemas import object_schema

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
_RUN_IT_YOURSELF = "Give only tools that the agent runs itself, and that return text."


@dataclass(frozen=True)
class _BuiltIn:
    """A tool that the agent runs, and whose schema OpenAI's models know from their training."""

    description: str
    parameters: Json
    arguments_field: str  # of the item that calls it


_BUILT_IN = {
    "shell": _BuiltIn(
        "Runs shell commands, one after another.",
        object_schema({"commands": _TEXTS, "timeout_ms": _NUMBER, "max_output_length": _NUMBER}, "commands"),
        "action",
    ),
    "local_shell": _BuiltIn(
        "Runs a program. The command is a list of the program and its arguments.",
        object_schema({"command": _TEXTS, "timeout_ms": _NUMBER, "working_directory": _TEXT}, "command"),
        "action",
    ),
    "apply_patch": _BuiltIn(
        "Creates, updates or deletes a file. Each line of the diff starts with + to add it, - to remove it, or a space "
        "for context. In an update, each hunk starts with a line @@.",
        object_schema(
            {"type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT, "diff": _TEXT},
            "type",
            "path",
        ),
        "operation",
    ),
    "tool_search": _BuiltIn("Finds more tools.", object_schema({"query": _TEXT}, "query"), "arguments"),
}
_LOCAL_SHELL_DEFAULTS: Json = {"type": "exec", "env": {}}  # the API requires these, and the model need not write them
CALLS = ("function_call", "custom_tool_call", *(f"{kind}_call" for kind in _BUILT_IN))


class _Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None
    format: Json | None = None
    tools: list[Json] | None = None
    environment: Json | None = None
    execution: str | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None


class Tools:
    """A request's tools, with those that its input adds. The model calls a tool in a namespace `namespace.name`."""

    def __init__(self, given: list[Json], items: list[Json], notices: Notices) -> None:
        self._notices = notices
        self._origins: dict[str, tuple[str, str]] = {}  # by the function's name: its kind of tool, and its namespace
        self.functions = [each for index, tool in enumerate(given) for each in self._read(tool, f"tools.{index}")]
        for index, item in enumerate(items):
            if item.get("type") in ("additional_tools", "tool_search_output"):
                self._add(item.get("tools"), f"input.{index}.tools")

    def choice(self, given: Any) -> Any:
        """A `tool_choice` as chat completions write it."""
        match given:
            case {"type": "allowed_tools", "tools": list(allowed)}:
                tools = [chosen for each in allowed for chosen in self._members(each)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": given.get("mode"), "tools": tools}}
            case {"type": "function" | "custom"}:
                return _function_choice(_full_name(given.get("namespace"), given.get("name")))
            case {"type": str(kind)} if kind in _BUILT_IN:
                return _function_choice(kind)
        return given

    def call_item(self, call: Json) -> Json:
        """A function call of the model, as the item that its tool expects."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        kind, namespace = self._origins.get(name, ("function", ""))
        item = {"id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
        if kind in _BUILT_IN:
            with suppress(ValueError, TypeError):  # a hosted model may write what is no JSON object
                fields = (_LOCAL_SHELL_DEFAULTS if kind == "local_shell" else {}) | json.loads(arguments)
                runs_at = {"execution": "client"} if kind == "tool_search" else {}
                return {"type": f"{kind}_call", **item, _BUILT_IN[kind].arguments_field: fields, **runs_at}
        item |= {"name": name.removeprefix(f"{namespace}."), "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": custom_input(arguments)}
        return {"type": "function_call", **item, "arguments": arguments}

    def _members(self, given: Any) -> list[Any]:
        match given:
            case {"type": "namespace", "name": str(wanted)}:
                return [_function_choice(name) for name, (_, space) in self._origins.items() if space == wanted]
        return [self.choice(given)]

    def _add(self, given: Any, param: str) -> None:
        if not isinstance(given, list):
            raise invalid(param, "it must be a list of tools")
        added = [each for index, tool in enumerate(given) for each in self._read(tool, f"{param}.{index}")]
        self.functions = list({each["function"]["name"]: each for each in [*self.functions, *added]}.values())

    def _read(self, given: Any, param: str, namespace: _Tool | None = None) -> list[Json]:
        tool = self._checked(given, param)
        if tool.type == "namespace" and namespace is None:
            members = enumerate(tool.tools or ())
            return [each for index, member in members for each in self._read(member, f"{param}.tools.{index}", tool)]
        name = _full_name(namespace.name if namespace else None, tool.name)
        returns = f"It returns JSON with this schema: {json.dumps(tool.output_schema)}" if tool.output_schema else None
        description = paragraphs(namespace.description if namespace else None, tool.description, returns)
        if tool.type == "function":
            parameters = tool.parameters or {"type": "object", "properties": {}}
            function = function_tool(name, description, parameters, tool.strict)
        elif tool.type == "custom":
            custom = {"name": name, "description": description, "format": tool.format}
            function = custom_as_function(custom, param, self._notices)
        elif namespace is None:
            name, built_in = tool.type, _BUILT_IN[tool.type]
            description = paragraphs(description or built_in.description, _skills(tool.environment or {}, param))
            function = function_tool(name, description, tool.parameters or built_in.parameters)
        else:
            raise invalid(param, "a namespace holds only functions and custom tools")
        self._origins[name] = (tool.type, namespace.name if namespace else "")
        return [function]

    def _checked(self, given: Any, param: str) -> _Tool:
        tool = check(_Tool, given, param)
        if "function" in given:
            raise invalid(param, "in Responses, name and parameters stand beside type, not under function")
        if tool.type not in ("function", "custom", "namespace", *_BUILT_IN):
            raise unsupported(f"{param}.type={tool.type}", _RUN_IT_YOURSELF)
        tool.refuse_others(param, "async")
        if tool.type == "tool_search" and tool.execution != "client":
            raise unsupported(f"{param}.execution={tool.execution or 'server'}", _RUN_IT_YOURSELF)
        if tool.environment and tool.environment.get("type") != "local":
            raise unsupported(f"{param}.environment.type={tool.environment.get('type')}", _RUN_IT_YOURSELF)
        if "direct" not in (tool.allowed_callers or ["direct"]):
            raise unsupported(f"{param}.allowed_callers", "Only the model calls tools here, so add `direct`.")
        if tool.defer_loading:
            self._notices["defer_loading"] = "A tool's defer_loading is not applied: the model sees it from the start."
        if given.get("async"):
            self._notices["async"] = "A tool's async is not applied: the model's reply ends with its calls."
        return tool


def read_call(item: Json, param: str) -> Json:
    """An item of one of the types in `CALLS`, as a function call."""
    name, kind = _full_name(item.get("namespace"), item.get("name")), item["type"].removesuffix("_call")
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
            return tool_call(call_id, name, arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(), "input": str(text)}:
            return tool_call(call_id, name, custom_arguments(text))
    if kind not in _BUILT_IN or not isinstance(fields := item.get(_BUILT_IN[kind].arguments_field), dict):
        raise invalid(param, f"it must be a whole {item['type']}")
    unwritten = _LOCAL_SHELL_DEFAULTS if kind == "local_shell" else {}
    written = {key: value for key, value in fields.items() if value not in (None, unwritten.get(key))}
    return tool_call(item.get("call_id") or "", kind, json.dumps(written, ensure_ascii=False))


def result_text(item: Json) -> str | None:
    """The result of a built-in tool as text, or None if the item is no such result."""
    match item:
        case {"type": "local_shell_call_output", "output": str(output)}:
            return output
        case {"type": "shell_call_output", "output": list(outputs)}:
            return json.dumps(outputs, ensure_ascii=False)
        case {"type": "apply_patch_call_output", "status": str(status)}:
            return f"{status}: {item['output']}" if item.get("output") else status
        case {"type": "tool_search_output", "tools": list(tools)}:
            return f"Loaded: {', '.join(tool.get('name') or tool['type'] for tool in tools) or 'nothing'}"
    return None


def _skills(environment: Json, param: str) -> str:
    skills = environment.get("skills") or []
    try:
        return "\n".join(f"Skill {each['name']}, in {each['path']}: {each['description']}" for each in skills)
    except (KeyError, TypeError):
        raise invalid(f"{param}.environment.skills", "each needs a name, a path and a description") from None


def _full_name(namespace: Any, name: Any) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
