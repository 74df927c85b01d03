"""Reads the tools of a chat completions request. The model knows only functions, so other kinds become functions."""

import json
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from agl_ray.llm_proxy.formats.fields import Fields, Json, Notices, check, invalid, unsupported
from agl_ray.llm_proxy.formats.schemas import check_schema, object_schema
from agl_ray.types.calls import Tool

MAX_TOOLS = 512
ToolMode = Literal["none", "auto", "required"]
_TEXT_INPUT = object_schema({"input": {"type": "string"}}, "input")


class _Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None


class _Custom(Fields):
    name: str
    description: str | None = None
    format: Json | None = None


def function_tool(name: str, description: str, parameters: Json, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def read_tools(given: list[Json], notices: Notices) -> list[Tool]:
    tools = []
    for index, tool in enumerate(given):
        if tool.get("type") == "custom":
            tool = custom_as_function(tool.get("custom"), f"tools.{index}.custom", notices)
        elif tool.get("type") != "function":
            raise unsupported(f"tools.{index}.type={tool.get('type')}", "Give only tools that the agent runs itself.")
        function = check(_Function, tool.get("function"), f"tools.{index}.function")
        function.refuse_others(f"tools.{index}.function", "strict")
        parameters = function.parameters or {"type": "object", "properties": {}}
        check_schema(parameters, f"tools.{index}.function.parameters")
        if parameters.get("type", "object") != "object":
            raise invalid(f"tools.{index}.function.parameters", "its type must be 'object'")
        tools.append(Tool(function.name, function.description or "", parameters))
    if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise invalid("tools", f"two are called {repeated[0]}")
    return tools


def read_tool_choice(given: str | Json | None, tools: list[Tool]) -> tuple[list[Tool], ToolMode, str | None]:
    """Returns the tools to show to the model, the mode, and the tool's name if one tool must be called."""
    match given:
        case None | "auto":
            return tools, "auto", None
        case "none":
            return tools, "none", None
        case "required":
            if not tools:
                raise invalid("tool_choice", "there are no tools to choose from")
            return tools, "required", None
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            # A model learns which tools it may call only from its prompt, so the others are not shown.
            names = {_chosen(each, tools) for each in allowed}
            return read_tool_choice(mode, [tool for tool in tools if tool.name in names])
        case dict():
            return tools, "required", _chosen(given, tools)
    raise invalid("tool_choice", "it must be none, auto, required, allowed_tools or one tool")


def _chosen(given: Any, tools: list[Tool]) -> str:
    kind = given.get("type") if isinstance(given, dict) else None
    if kind not in ("function", "custom"):
        fix = "Use none, auto, required, one tool, or allowed_tools with a mode and tools."
        raise unsupported(f"tool_choice.type={kind}", fix)
    name = check(_Function, given.get(kind), f"tool_choice.{kind}").name
    if all(tool.name != name for tool in tools):
        raise invalid("tool_choice", f"{name} is not among the tools")
    return name


def custom_as_function(given: Any, param: str, notices: Notices) -> Json:
    """A custom tool takes free text. It becomes a function whose only argument is that text."""
    tool = check(_Custom, given, param)
    tool.refuse_others(param)
    text_format = tool.format or {"type": "text"}
    match text_format.get("grammar", text_format):  # Responses does not nest it
        case {"type": "text"}:
            rule = None
        case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            rule = f"The input must follow this {syntax} grammar:\n{definition}"
            notices["custom_grammar"] = "A custom tool's grammar is shown to the model, but is not enforced."
        case _:
            raise invalid(f"{param}.format", "it must be text, or a grammar with a syntax and a definition")
    return function_tool(tool.name, paragraphs(tool.description, rule), _TEXT_INPUT)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool. If the model wrote other arguments, the tool gets them as they are."""
    with suppress(ValueError):
        match json.loads(arguments):
            case {"input": str(text), **others} if not others:
                return text
    return arguments
