"""JSON schemas: checking them, reading a `response_format`, and showing its descriptions to the model."""

import functools
import json
from typing import Any

from jsonschema import Draft7Validator, SchemaError

from agl_ray.llm_proxy.formats.fields import Json, invalid
from agl_ray.types.calls import Message

_HEADING = "# Response format\n\nReply with JSON that fits this schema:\n"


def object_schema(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def read_response_format(given: Json | None) -> Json | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **others}}:
            check_schema(schema, "response_format.json_schema.schema")
            if not (description := others.get("description")) or description == schema.get("description"):
                return schema
            return schema | {"description": f"{description}\n{schema.get('description', '')}".strip()}
    raise invalid("response_format", "its type must be text, json_object, or json_schema with a schema")


def with_schema(messages: list[Message], schema: Json | None) -> list[Message]:
    """Adds a schema to the system message if it has descriptions, which a grammar cannot convey."""
    if not messages or not _has_description(schema):
        return messages
    text, first = _HEADING + json.dumps(schema, ensure_ascii=False), messages[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def without_schema(messages: list[Message]) -> list[Message]:
    """Undoes `with_schema`, for a recorded history that a request with its own format continues."""
    first = messages[0]
    if first["role"] != "system" or _HEADING not in first["content"]:
        return messages
    before = first["content"].rpartition(_HEADING)[0]
    return [first | {"content": before.removesuffix("\n\n")}, *messages[1:]] if before else messages[1:]


def _has_description(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("description"), str) or any(map(_has_description, value.values()))
    return isinstance(value, list) and any(map(_has_description, value))


def check_schema(schema: Json, param: str) -> None:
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
