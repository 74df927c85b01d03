"""Spans that enclose a stretch of the agent's work."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agl_ray.tracer.active import active_trace
from agl_ray.traces.rewards import REWARD
from agl_ray.traces.tree import OPERATION, OPERATION_INPUT, OPERATION_NAME, OPERATION_OUTPUT
from agl_ray.types import Span, SpanCoreFields
from agl_ray.types.attributes import as_attributes


def enclosing(name: str, attributes: Mapping[str, Any], propagate: bool, is_judge: bool) -> AbstractContextManager[Any]:
    from agl_ray.tracer.sdk import enclosing_span

    return enclosing_span(active_trace() if propagate else None, name, as_attributes(attributes), is_judge)


def wrap(function: Callable[..., Any], around: Callable[..., AbstractContextManager[Callable[[Any], None]]]) -> Any:
    """Runs a sync or async function inside `around(its arguments)`, which yields a taker of its result."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs) as take:
            take(result := function(*args, **kwargs))
            return result

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs) as take:
            take(result := await function(*args, **kwargs))
            return result

    return call_async if inspect.iscoroutinefunction(function) else call


class OperationContext:
    def __init__(self, attributes: dict[str, Any], propagate: bool) -> None:
        self._attributes, self._propagate = attributes, propagate
        self._span: Any = None

    def __enter__(self) -> "OperationContext":
        is_judge = self._attributes.get(OPERATION_NAME) == REWARD
        self._block = enclosing(OPERATION, self._attributes, self._propagate, is_judge)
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
        whole = Span.from_opentelemetry(self._span, "", "", 0)
        return SpanCoreFields(**{name: getattr(whole, name) for name in SpanCoreFields.model_fields})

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

        return wrap(function, around)

    def _set(self, key: str, value: Any) -> None:
        if self._span is None or not self._span.is_recording():
            raise RuntimeError(f"Set an operation's {key.rpartition('.')[2]} inside its `with` block.")
        self._span.set_attributes(as_attributes({key: value}))


def operation(
    fn: Callable[..., Any] | None = None, *, propagate: bool = True, name: str | None = None, **attributes: Any
) -> Any:
    """A `with` block, or a decorator that also keeps arguments and result. Spans made inside are its children."""
    if fn is not None and not callable(fn):
        raise ValueError(f"Name an operation by keyword: operation(name={fn!r}).")
    context = OperationContext(attributes | ({OPERATION_NAME: name} if name is not None else {}), propagate)
    return context if fn is None else context(fn)
