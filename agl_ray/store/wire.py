"""An operation's arguments and result as JSON. Both are checked against the operation's own annotations."""

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Mapping, Sequence, Set
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model

from agl_ray.store.base import OPERATIONS
from agl_ray.store.database import Page, given

PREFIX = "/v1/agl"
MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 100
_TOO_DEEP = f"body: it is nested more than {MAX_DEPTH} deep."


def dumps(value: Any) -> str:
    return json.dumps(value, default=_plain, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return vars(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Set | range):
        return list(value)
    raise ValueError(f"{value!r:.80} is not JSON. Use strings, numbers, lists and dicts.")


def loads(data: bytes) -> Any:
    """Raises ValueError for a body that is not JSON, or is nested too deeply."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"body: it is not JSON ({error}).") from None
    level = [value] if _brackets(data) > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return value
    raise ValueError(_TOO_DEEP)


def write_request(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], request_id: str | None) -> bytes:
    """One item of a batch. The limits are checked here too, so that it cannot fail the whole batch."""
    _signature(name).bind(None, *args, **kwargs)
    named = dict(zip(list(_signature(name).parameters)[1:], args, strict=False)) | dict(kwargs)
    try:
        body = dumps({"name": name, "arguments": given(**named), "id": request_id}).encode()
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(body) + 2 > MAX_BODY_BYTES:
        raise ValueError(f"body: the request is larger than {MAX_BODY_BYTES >> 20} MiB. Split it.")
    if _brackets(body) >= MAX_DEPTH:
        loads(b"[%s]" % body)
    return body


def _brackets(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


def read_arguments(name: str, arguments: Any) -> dict[str, Any]:
    """Raises ValueError, naming the field."""
    try:
        # Spans and resources may carry fields of their own.
        checked = _arguments_model(name).model_validate(arguments, extra="forbid" if "rollout" in name else None)
    except ValidationError as error:
        raise ValueError(name_the_field(error)) from None
    return {key: getattr(checked, key) for key in checked.model_fields_set}


def name_the_field(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}."


def read_result(name: str, result: Any) -> Any:
    return _result_type(name).validate_python(result)


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(OPERATIONS[name])


@functools.cache
def _arguments_model(name: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for parameter in list(_signature(name).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            fields |= {key: (kind, None) for key, kind in typing.get_type_hints(Page).items()}
        else:
            fields[parameter.name] = (parameter.annotation, ... if parameter.default is parameter.empty else None)
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)


@functools.cache
def _result_type(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_signature(name).return_annotation)
