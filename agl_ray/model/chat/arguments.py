"""Reads the arguments of tool calls that are not written as JSON."""

import ast
import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_GEMMA_PIECE = re.compile(
    r'\s*(?:<\|"\|>(?P<string>.*?)<\|"\|>|(?P<sign>[][{}:,])|(?P<word>[^][{}:,<]+)(?P<colon>:)?)', re.DOTALL
)


def dumps(value: Any) -> str:
    """JSON as a template's `tojson` writes it. Raises ValueError for NaN or a lone surrogate: clients refuse them."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def typed_value(text: str, name: str, schema: dict[str, Any]) -> Any:
    """The value of the argument `name`, which was written without quotes. Only the tool's schema tells "7" from 7."""
    wholes = _options(schema, schema)
    named = [each["properties"].get(name) for each in wholes if isinstance(each.get("properties"), dict)]
    if all(each is None for each in named):
        named = [each.get("additionalProperties") for each in wholes]
    options = [option for each in named for option in _options(each, schema)]
    listed = [value for option in options for value in _listed_values(option)]
    types = {_TYPE_NAMES.get(type(value)) for value in listed}
    for option in options:
        declared = option.get("type")
        types.update(map(str, declared) if isinstance(declared, list) else [str(declared)])
    if "number" in types:
        types.add("integer")
    if text in listed:
        return text
    value = _literal(text)
    if "string" not in types:
        return value
    return value if not isinstance(value, str) and _TYPE_NAMES[type(value)] in types else text


def read_gemma_object(text: str, start: int) -> tuple[Any, int]:
    """The object at `start` and its end. It is JSON with bare keys, and with a token in place of quotation marks."""
    pieces, depth, place = [], 0, start
    while piece := _GEMMA_PIECE.match(text, place):
        place = piece.end()
        if piece["string"] is not None:
            pieces.append(json.dumps(piece["string"]))
        elif piece["colon"]:
            pieces.append(json.dumps(piece["word"].strip()) + ":")
        elif piece["word"]:
            pieces.append(_PYTHON_WORDS.get(piece["word"].strip(), piece["word"]))
        else:
            pieces.append(piece["sign"])
            depth += (piece["sign"] in "[{") - (piece["sign"] in "]}")
        if depth == 0:
            return json.loads("".join(pieces)), place
    raise ValueError("its arguments do not end")


def _options(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and each one that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}  # by identity, since references may form a cycle
    waiting = [schema]
    while waiting:
        option = waiting.pop()
        if not isinstance(option, dict) or id(option) in found:
            continue
        found[id(option)] = option
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(option.get(key), list):
                waiting += option[key]
        if isinstance(option.get("$ref"), str):
            target: Any = root
            for step in option["$ref"].split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            waiting.append(target)
    return list(found.values())


def _listed_values(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _literal(text: str) -> Any:
    """The text as JSON, or as the Python that some templates write. If it is neither, the text itself."""
    try:
        return _finite(json.loads(_PYTHON_WORDS.get(text.strip(), text)))
    except (ValueError, RecursionError):
        if not text.startswith(("[", "{")):
            return text
    try:
        return _finite(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _finite(value: Any) -> Any:
    """The value in JSON's types. Raises ValueError for NaN and infinity, which Python reads and JSON lacks."""
    return json.loads(json.dumps(value, allow_nan=False))
