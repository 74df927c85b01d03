"""An adapter turns the spans of an attempt into what an algorithm learns from."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from agl_ray.types import Span, Triplet

From = TypeVar("From")
To = TypeVar("To")


class Adapter(Generic[From, To]):
    """The base class of adapters. Override `adapt`; calling the adapter calls it."""

    def __call__(self, source: From, /) -> To:
        return self.adapt(source)

    def adapt(self, source: From, /) -> To:
        raise NotImplementedError(f"{type(self).__name__} must override adapt.")


class TraceAdapter(Adapter[Sequence[Span], To]):
    """An adapter that reads stored spans."""


class OtelTraceAdapter(Adapter[Sequence[Any], To]):
    """An adapter that reads spans of the OpenTelemetry SDK."""


class TraceToTripletBase(TraceAdapter[list[Triplet]]):
    """An adapter that gives one triplet for each model call."""


def as_spans(source: Sequence[Any]) -> list[Span]:
    return [
        span if isinstance(span, Span) else Span.from_opentelemetry(span, "", "", number)
        for number, span in enumerate(source, 1)
    ]


def unique_calls(calls: Sequence[Span]) -> list[Span]:
    """Keeps one span for each response, though tracer and proxy may both have one. Prefers one with token ids."""
    kept: dict[Any, Span] = {}
    for call in calls:
        key = str(call.attributes.get("gen_ai.response.id") or id(call))
        if key not in kept or (has_token_ids(call) and not has_token_ids(kept[key])):
            kept[key] = call
    return list(kept.values())


def has_token_ids(call: Span) -> bool:
    return bool(call.attributes.get("prompt_token_ids") and call.attributes.get("response_token_ids"))
