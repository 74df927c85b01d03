"""The tools and reply schemas of a chat completions request."""

import functools
import json
from collections import Counter
from typing import Annotated, Any

from jsonschema import Draft7Validator, SchemaError
from pydantic import Field

from agl_ray.llm_proxy.formats.fields import Fields, Json, check, invalid, unsupported
from agl_ray.types.calls import Tool

MAX_TOOLS = 512


class _Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None


def read_tools(given: list[Json]) -> list[Tool]:
    tools = []
    for index, tool in enumerate(given):
        if tool.get("type") != "function":
            raise unsupported(f"tools.{index}.type={tool.get('type')}", "Give only tools that the agent runs itself.")
        function = check(_Function, tool.get("function"), f"tools.{index}.function")
        function.refuse_others(f"tools.{index}.function", "strict")
        parameters = function.parameters or {"type": "object", "properties": {}}
        _check_schema(parameters, f"tools.{index}.function.parameters")
        if parameters.get("type", "object") != "object":
            raise invalid(f"tools.{index}.function.parameters", "its type must be 'object'")
        tools.append(Tool(function.name, function.description or "", parameters))
    if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise invalid("tools", f"two are called {repeated[0]}")
    return tools


def read_tool_choice(given: str | Json | None, tools: list[Tool]) -> tuple[Any, str | None]:
    """Returns the mode (none, auto or required), and the tool's name if one tool must be called."""
    if isinstance(given, dict):
        if given.get("type") != "function":
            raise unsupported(f"tool_choice.type={given.get('type')}", "Use none, auto, required or one function.")
        name = check(_Function, given.get("function"), "tool_choice.function").name
        if all(tool.name != name for tool in tools):
            raise invalid("tool_choice", f"{name} is not among the tools")
        return "required", name
    if given not in (None, "none", "auto", "required"):
        raise invalid("tool_choice", "it must be none, auto, required or one function")
    if given == "required" and not tools:
        raise invalid("tool_choice", "there are no tools to choose from")
    return given or "auto", None


def read_response_format(given: Json | None) -> Json | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            _check_schema(schema, "response_format.json_schema.schema")
            return schema
    raise invalid("response_format", "its type must be text, json_object, or json_schema with a schema")


def _check_schema(schema: Json, param: str) -> None:
    if problem := _schema_problem(json.dumps(schema)):
        raise invalid(param, f"it is no JSON schema: {problem}")


@functools.lru_cache(1024)  # an agent sends the same tools with every call
def _schema_problem(text: str) -> str | None:
    try:
        Draft7Validator.check_schema(json.loads(text), format_checker=None)  # patterns are JavaScript's
    except SchemaError as error:
        return f"at {error.json_path:.200}, {error.message:.200}"
    except RecursionError:
        return "it is nested too deeply"
    return None
