"""What an agent calls to report on its rollout, and the functions that read those spans back.

Each `emit_*` function records a span of one instant. `operation` and `reward` record a span round the agent's code.
"""

import base64
import functools
import inspect
import json
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agl_ray.tracer.active import active_trace
from agl_ray.traces.rewards import (
    ANNOTATION,
    OBSERVATION,
    RESPONSE_ID,
    REWARD,
    TIPS,
    find_final_reward as find_final_reward,
    find_reward_spans as find_reward_spans,
    get_reward_value as get_reward_value,
    get_rewards_from_span as get_rewards_from_span,
    is_reward_span as is_reward_span,
    make_link_attributes,
    reward_attributes,
)
from agl_ray.traces.tree import OPERATION, OPERATION_INPUT, OPERATION_NAME, OPERATION_OUTPUT
from agl_ray.types import Attributes, Span, SpanCoreFields
from agl_ray.types.errors import RewardError
from agl_ray.types.spans import as_attributes

MESSAGE, OBJECT, EXCEPTION = "agentlightning.message", "agentlightning.object", "agentlightning.exception"
MESSAGE_BODY = f"{MESSAGE}.body"
OBJECT_TYPE, OBJECT_LITERAL, OBJECT_JSON = f"{OBJECT}.type", f"{OBJECT}.literal", f"{OBJECT}.json"
_LITERALS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": lambda text: text == "True",
    "bytes": base64.b64decode,
}


def emit_reward(
    reward: float | Mapping[str, float],
    *,
    primary_key: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    propagate: bool = True,
    call: Any = None,
    observation: str | None = None,
) -> SpanCoreFields:
    """Rewards the running rollout. A dict gives named parts, of which `primary_key` is the one that counts.

    `call` is the reply that earned it, or that reply's id. `observation` is what the agent saw before that call.
    """
    if not isinstance(reward, Mapping):
        parts = {"primary": reward}
    elif primary_key is not None and primary_key in reward:
        parts = {primary_key: reward[primary_key], **reward}
    else:
        raise RewardError(f"A reward with parts needs primary_key, one of {list(reward)}; got {primary_key!r}.")
    fields = as_attributes(attributes) | reward_attributes(parts)
    if call is not None:
        fields |= make_link_attributes({RESPONSE_ID: _chat_id(call)})
    if observation is not None:
        if not isinstance(observation, str):
            raise RewardError(f"An observation must be a string, not {type(observation).__name__}.")
        fields[OBSERVATION] = observation
    return _emit(ANNOTATION, fields, propagate)


def _chat_id(call: Any) -> str:
    """The id that a reply has as a chat completion, whatever its wire format."""
    name = call.get("id") if isinstance(call, Mapping) else getattr(call, "id", call)
    if not isinstance(name, str):
        raise RewardError(f"call must be a reply of the model, or its id, not {call!r:.200}.")
    return re.sub(r"^(?:resp|msg)_(.+-\d+)(?:-i)?$", r"chatcmpl-\1", name)


def reward(function: Callable[..., Any]) -> Any:
    """Emits the function's result as a reward. Model calls inside it are a judge's, and are not trained on."""

    @contextmanager
    def around(*args: Any, **kwargs: Any) -> Iterator[Callable[[Any], None]]:
        with _enclosing(ANNOTATION, {}, propagate=True, is_judge=True) as span:
            yield lambda value: span.set_attributes({} if value is None else reward_attributes({"primary": value}))

    return _wrap(function, around)


def emit_annotation(annotation: Mapping[str, Any], propagate: bool = True) -> SpanCoreFields:
    """Stores a dict, flattened. With `propagate=False` every emitter only builds its span."""
    return _emit(ANNOTATION, as_attributes(annotation), propagate)


def emit_message(message: str, attributes: Mapping[str, Any] | None = None, propagate: bool = True) -> None:
    if not isinstance(message, str):
        raise TypeError(f"A message must be a string, not {type(message).__name__}. Use emit_object for others.")
    _emit(MESSAGE, {MESSAGE_BODY: message} | as_attributes(attributes), propagate)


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
    return _emit(OBJECT, as_attributes(fields) | as_attributes(attributes), propagate)


def get_object_value(span: SpanCoreFields) -> Any:
    fields: Mapping[str, Any] = span.attributes or {}
    if OBJECT_JSON in fields:
        return json.loads(fields[OBJECT_JSON])
    literal = fields.get(OBJECT_LITERAL)
    return None if literal is None else _LITERALS[fields.get(OBJECT_TYPE, "str")](literal)


def emit_exception(
    exception: BaseException, attributes: Mapping[str, Any] | None = None, propagate: bool = True
) -> None:
    """Records an exception, without failing the attempt."""
    if not isinstance(exception, BaseException):
        raise TypeError(f"emit_exception takes an exception, not {type(exception).__name__}.")
    fields = {
        "type": type(exception).__name__,
        "message": str(exception),
        "escaped": True,
        "stacktrace": "".join(traceback.format_exception(exception)),
    }
    _emit(EXCEPTION, as_attributes({"exception": fields}) | as_attributes(attributes), propagate)


def emit_tips(bucket: str, entries: Sequence[tuple[str, str]]) -> None:
    """Stores (situation, tip) pairs. Later training steps recall a tip in similar situations of the same `bucket`."""
    pairs = all(isinstance(entry, tuple | list) and [*map(type, entry)] == [str, str] for entry in entries)
    if not (pairs and isinstance(bucket, str)):
        raise TypeError("emit_tips takes a bucket's name, and a list of (situation, tip), all of them strings.")
    _emit(ANNOTATION, {TIPS: json.dumps({"bucket": bucket, "entries": list(entries)})}, propagate=True)


def operation(
    fn: Callable[..., Any] | None = None, *, propagate: bool = True, name: str | None = None, **attributes: Any
) -> Any:
    """A `with` block, or a decorator that also keeps arguments and result. Spans made inside are its children."""
    if fn is not None and not callable(fn):
        raise ValueError(f"Name an operation by keyword: operation(name={fn!r}).")
    if name is not None:
        attributes[OPERATION_NAME] = name
    context = OperationContext(attributes, propagate)
    return context if fn is None else context(fn)


class OperationContext:
    """What `operation` returns: a context manager or decorator that records a span with inputs and an output."""

    def __init__(self, attributes: dict[str, Any], propagate: bool) -> None:
        self._attributes, self._propagate = attributes, propagate
        self._span: Any = None

    def __enter__(self) -> "OperationContext":
        is_judge = self._attributes.get(OPERATION_NAME) == REWARD
        self._block = _enclosing(OPERATION, self._attributes, self._propagate, is_judge)
        self._span = self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def set_input(self, /, *args: Any, **kwargs: Any) -> None:
        self._set(OPERATION_INPUT, {"args": dict(enumerate(args))} | kwargs)

    def set_output(self, output: Any) -> None:
        self._set(OPERATION_OUTPUT, output)

    def span(self) -> SpanCoreFields:
        if self._span is None or self._span.is_recording():
            raise RuntimeError("The operation's span is there only after its `with` block.")
        span = Span.from_opentelemetry(self._span, "", "", 0)
        return SpanCoreFields(**{name: getattr(span, name) for name in SpanCoreFields.model_fields})

    def __call__(self, function: Callable[..., Any]) -> Any:
        @contextmanager
        def around(*args: Any, **kwargs: Any) -> Iterator[Callable[[Any], None]]:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            for name, parameter in bound.signature.parameters.items():
                if parameter.kind is parameter.VAR_POSITIONAL:
                    arguments[name] = dict(enumerate(arguments[name]))
            with OperationContext({OPERATION_NAME: function.__name__} | self._attributes, self._propagate) as running:
                running._set(OPERATION_INPUT, arguments)
                yield running.set_output

        return _wrap(function, around)

    def _set(self, key: str, value: Any) -> None:
        if self._span is None or not self._span.is_recording():
            raise RuntimeError(f"Set an operation's {key.rpartition('.')[2]} inside its `with` block.")
        self._span.set_attributes(as_attributes({key: value}))


def _emit(name: str, attributes: Attributes, propagate: bool) -> SpanCoreFields:
    now = time.time_ns()
    fields = SpanCoreFields(name=name, attributes=attributes, start_time=now / 1e9, end_time=now / 1e9)
    if propagate:
        from agl_ray.tracer.sdk import record_instant

        record_instant(active_trace(), name, attributes, now)
    return fields


def _enclosing(name: str, fields: Mapping[str, Any], propagate: bool, is_judge: bool) -> AbstractContextManager[Any]:
    from agl_ray.tracer.sdk import enclosing_span

    return enclosing_span(active_trace() if propagate else None, name, as_attributes(fields), is_judge)


def _wrap(function: Callable[..., Any], around: Callable[..., AbstractContextManager[Callable[[Any], None]]]) -> Any:
    """Runs a sync or async function inside `around(its arguments)`, which yields a callback for its result."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs) as record_result:
            result = function(*args, **kwargs)
            record_result(result)
            return result

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs) as record_result:
            result = await function(*args, **kwargs)
            record_result(result)
            return result

    return call_async if inspect.iscoroutinefunction(function) else call
