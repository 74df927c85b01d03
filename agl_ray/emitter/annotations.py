"""Spans that mark an instant: annotations, messages, objects and exceptions."""

import base64
import json
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agl_ray.tracer.active import active_trace
from agl_ray.traces.rewards import ANNOTATION, TIPS
from agl_ray.types import Attributes, SpanCoreFields
from agl_ray.types.attributes import as_attributes

MESSAGE, OBJECT, EXCEPTION = "agentlightning.message", "agentlightning.object", "agentlightning.exception"
MESSAGE_BODY = f"{MESSAGE}.body"
OBJECT_TYPE, OBJECT_LITERAL, OBJECT_JSON = f"{OBJECT}.type", f"{OBJECT}.literal", f"{OBJECT}.json"
_LITERALS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": "True".__eq__,
    "bytes": base64.b64decode,
}


def emit(name: str, attributes: Attributes, propagate: bool) -> SpanCoreFields:
    now = time.time_ns()
    fields = SpanCoreFields(name=name, attributes=attributes, start_time=now / 1e9, end_time=now / 1e9)
    if propagate:
        from agl_ray.tracer.sdk import record_instant

        record_instant(active_trace(), name, attributes, now)
    return fields


def emit_annotation(annotation: Mapping[str, Any], propagate: bool = True) -> SpanCoreFields:
    """Stores a dict, flattened. With `propagate=False` every emitter only builds its span."""
    return emit(ANNOTATION, as_attributes(annotation), propagate)


def emit_message(message: str, attributes: Mapping[str, Any] | None = None, propagate: bool = True) -> None:
    if not isinstance(message, str):
        raise TypeError(f"A message must be a string, not {type(message).__name__}. Use emit_object for others.")
    emit(MESSAGE, {MESSAGE_BODY: message} | as_attributes(attributes), propagate)


def get_message_value(span: SpanCoreFields) -> str | None:
    body = (span.attributes or {}).get(MESSAGE_BODY)
    return None if body is None else str(body)


def emit_object(object: Any, attributes: Mapping[str, Any] | None = None, propagate: bool = True) -> SpanCoreFields:
    """Stores a scalar, bytes, or anything that JSON can hold."""
    if kind := next((kind for kind in (bool, int, float, str, bytes) if isinstance(object, kind)), None):
        literal = base64.b64encode(object).decode() if kind is bytes else str(kind(object))
        fields = {OBJECT_TYPE: kind.__name__, OBJECT_LITERAL: literal}
    else:
        name = f"{type(object).__module__}.{type(object).__qualname__}".removeprefix("builtins.")
        try:
            fields = {OBJECT_TYPE: name, OBJECT_JSON: json.dumps(object)}
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"emit_object cannot write a {name} as JSON: {error}.") from None
    return emit(OBJECT, as_attributes(fields) | as_attributes(attributes), propagate)


def get_object_value(span: SpanCoreFields) -> Any:
    fields: Mapping[str, Any] = span.attributes or {}
    if OBJECT_JSON in fields:
        return json.loads(fields[OBJECT_JSON])
    literal = fields.get(OBJECT_LITERAL)
    return None if literal is None else _LITERALS[fields.get(OBJECT_TYPE, "str")](literal)


def emit_exception(
    exception: BaseException, attributes: Mapping[str, Any] | None = None, propagate: bool = True
) -> None:
    """Notes an exception. The attempt goes on."""
    if not isinstance(exception, BaseException):
        raise TypeError(f"emit_exception takes an exception, not {type(exception).__name__}.")
    fields = {
        "type": type(exception).__name__,
        "message": str(exception),
        "escaped": True,
        "stacktrace": "".join(traceback.format_exception(exception)),
    }
    emit(EXCEPTION, as_attributes({"exception": fields}) | as_attributes(attributes), propagate)


def emit_tips(bucket: str, entries: Sequence[tuple[str, str]]) -> None:
    """Each entry is a situation and its tip. Later steps recall them for like situations in `bucket`."""
    pairs = all(isinstance(entry, tuple | list) and [*map(type, entry)] == [str, str] for entry in entries)
    if not (pairs and isinstance(bucket, str)):
        raise TypeError("emit_tips takes a bucket's name, and a list of (situation, tip), all of them strings.")
    emit(ANNOTATION, {TIPS: json.dumps({"bucket": bucket, "entries": list(entries)})}, propagate=True)
