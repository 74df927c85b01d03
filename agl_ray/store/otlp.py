"""Takes spans from a stock OpenTelemetry exporter, over OTLP/HTTP."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from agl_ray.store import wire
from agl_ray.store.base import LightningStore
from agl_ray.types import Attributes, Event, Link, OtelResource, Span, SpanContext, TraceStatus
from agl_ray.types.spans import ATTEMPT_ID, ROLLOUT_ID, SEQUENCE_ID, sanitize_attributes
from agl_ray.utils.access import Refusal

PROTOBUF = "application/x-protobuf"
_OTLP_STATUSES: dict[int, Any] = {1: "OK", 2: "ERROR"}


async def ingest_otlp(store: LightningStore, body: bytes, headers: Mapping[str, str]) -> bytes:
    """Stores the spans that it can. The others are counted in the reply; if there are only those, it raises."""
    if headers.get("content-type", "").partition(";")[0] != PROTOBUF:
        raise Refusal(415, f"Content-Type: it must be {PROTOBUF}.")
    try:
        request = ExportTraceServiceRequest.FromString(_inflate(body, headers.get("content-encoding")))
    except (DecodeError, zlib.error) as error:
        raise ValueError(f"body: it is not an OTLP trace request ({error}).") from None
    stored, errors = 0, []
    for group in request.resource_spans:
        resource = OtelResource(attributes=_otlp_attributes(group.resource.attributes), schema_url=group.schema_url)
        for source in (span for scope in group.scope_spans for span in scope.spans):
            try:
                await _store_otlp_span(store, source, resource)
                stored += 1
            except (ValueError, TypeError) as error:
                errors.append(error)
    if errors and not stored:
        raise errors[0]
    reply = ExportTraceServiceResponse()
    if errors:
        reply.partial_success.rejected_spans = len(errors)
        reply.partial_success.error_message = str(errors[0])
    return reply.SerializeToString()


def _inflate(body: bytes, encoding: str | None) -> bytes:
    if encoding not in ("gzip", "deflate"):
        return body
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # reads either header
    data = inflater.decompress(body, wire.MAX_BODY_BYTES)
    if inflater.unconsumed_tail:
        raise Refusal(413, f"The body is larger than {wire.MAX_BODY_BYTES >> 20} MiB when it is unpacked.")
    return data


async def _store_otlp_span(store: LightningStore, source: Any, resource: OtelResource) -> None:
    attributes = _otlp_attributes(source.attributes)
    place: dict[str, Any] = resource.attributes | attributes
    for key in (ROLLOUT_ID, ATTEMPT_ID):
        if not isinstance(place.get(key), str):
            raise ValueError(f"{key}: set it on the resource, or on the span {source.name!r}.")
    context = _otlp_context(source)
    parent = SpanContext(trace_id=context.trace_id, span_id=source.parent_span_id.hex())
    status_code = _OTLP_STATUSES.get(source.status.code, "UNSET")
    span = Span(
        rollout_id=place[ROLLOUT_ID],
        attempt_id=place[ATTEMPT_ID],
        sequence_id=place.get(SEQUENCE_ID, 0),
        trace_id=context.trace_id,
        span_id=context.span_id,
        parent_id=parent.span_id or None,
        name=source.name,
        status=TraceStatus(status_code=status_code, description=source.status.message or None),
        attributes=attributes,
        events=[
            Event(name=event.name, attributes=_otlp_attributes(event.attributes), timestamp=event.time_unix_nano / 1e9)
            for event in source.events
        ],
        links=[
            Link(context=_otlp_context(link), attributes=_otlp_attributes(link.attributes)) for link in source.links
        ],
        start_time=source.start_time_unix_nano / 1e9,
        end_time=source.end_time_unix_nano / 1e9,
        context=context,
        parent=parent if parent.span_id else None,
        resource=resource,
    )
    if SEQUENCE_ID in place:
        await store.add_span(span)
    else:
        await store.append_spans(span.rollout_id, span.attempt_id, [span])


def _otlp_context(source: Any) -> SpanContext:
    return SpanContext(trace_id=source.trace_id.hex(), span_id=source.span_id.hex())


def _otlp_attributes(pairs: Iterable[Any]) -> Attributes:
    return sanitize_attributes({pair.key: _otlp_value(pair.value) for pair in pairs})


def _otlp_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_otlp_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _otlp_value(pair.value) for pair in value.kvlist_value.values}
    if kind == "bytes_value":
        return value.bytes_value.hex()
    return getattr(value, kind) if kind else None
