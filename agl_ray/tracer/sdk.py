"""Connects the OpenTelemetry SDK to the running trace."""

import functools
import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace as otel
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agl_ray.tracer.active import Trace, current_trace, inside
from agl_ray.types import Attributes

logger = logging.getLogger(__name__)
_connected_providers: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
_lock = threading.Lock()


def _new_provider() -> TracerProvider:
    # The SDK's own limits would drop attributes past the 128th.
    limits = ("max_span_attributes", "max_events", "max_links", "max_attribute_length", "max_span_attribute_length")
    return TracerProvider(ALWAYS_ON, shutdown_on_exit=False, span_limits=SpanLimits(**dict.fromkeys(limits, -1)))


@functools.cache
def _own_tracer() -> otel.Tracer:
    """Our tracer has a provider of its own, since the user's sampler or limits could drop a reward."""
    provider = _new_provider()
    provider._disabled = False  # whatever OTEL_SDK_DISABLED says
    return provider.get_tracer("agl_ray")


def start_span(name: str, attributes: Attributes, start_time: int | None = None, context: Any = None) -> Any:
    """Starts a child of the current span. The caller ends it and hands it to a trace."""
    return _own_tracer().start_span(name, context, attributes=attributes, start_time=start_time)


def record_instant(trace: Trace, name: str, attributes: Attributes, now: int) -> None:
    span = start_span(name, attributes, now)
    span.set_status(otel.StatusCode.OK)
    span.end(now)
    trace.record(span)


@contextmanager
def enclosing_span(trace: Trace | None, name: str, attributes: Attributes, is_judge: bool) -> Iterator[Any]:
    """A span that is the parent of those begun inside it."""
    span = start_span(name, attributes)
    try:
        with otel.use_span(span, end_on_exit=True), inside(span, is_judge):
            yield span
            span.set_status(otel.StatusCode.OK)
    finally:
        if trace:
            trace.record(span)


class _UserSpans(SpanProcessor):
    def __init__(self) -> None:
        self._traces: dict[int, Trace] = {}  # by span id

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        trace = (span.parent and self._traces.get(span.parent.span_id)) or current_trace()
        if trace and trace.tracer.keeps_user_spans:
            self._traces[span.context.span_id] = trace
            trace.count_external_span(1)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (trace := self._traces.pop(span.context.span_id, None)):
            trace.count_external_span(-1)
            trace.record(span)


def collect_user_spans() -> None:
    """Sends the spans of the process's tracer provider to their traces. Sets a provider if there is none."""
    with _lock:
        if isinstance(otel.get_tracer_provider(), otel.ProxyTracerProvider):
            otel.set_tracer_provider(_new_provider())
        provider = otel.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            logger.warning("Your own spans are not kept: %s is not the SDK's provider.", type(provider).__name__)
        elif provider not in _connected_providers:
            _connected_providers.add(provider)
            provider.add_span_processor(_UserSpans())
