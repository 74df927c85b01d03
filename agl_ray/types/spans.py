"""Spans: what happened during an attempt, in OpenTelemetry's shape."""

import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agl_ray.types.attributes import Attributes, sanitize_attributes

VIRTUAL = "agentlightning.virtual"  # the name of a span that was given none
# The attributes that place a span which is sent to the store over OTLP.
ROLLOUT_ID, ATTEMPT_ID = "agentlightning.rollout_id", "agentlightning.attempt_id"
SEQUENCE_ID = "agentlightning.span_sequence_id"


class TraceStatus(BaseModel):
    """Whether the work of a span succeeded."""

    status_code: Literal["UNSET", "OK", "ERROR"] = "OK"
    description: str | None = None


class SpanContext(BaseModel):
    """The ids that identify a span, also to other processes."""

    trace_id: str
    span_id: str
    is_remote: bool = False
    trace_state: dict[str, str] = Field(default_factory=dict)


class Event(BaseModel):
    """Something that happened at one moment within a span, such as an exception."""

    name: str
    attributes: Attributes = Field(default_factory=dict)
    timestamp: float | None = None


class Link(BaseModel):
    """An OpenTelemetry link from one span to another."""

    context: SpanContext
    attributes: Attributes | None = None


class OtelResource(BaseModel):
    """Attributes of the process or service that made a span."""

    attributes: Attributes = Field(default_factory=dict)
    schema_url: str = ""


class SpanCoreFields(BaseModel):
    """A span that belongs to no attempt yet."""

    name: str
    status: TraceStatus = Field(default_factory=TraceStatus)
    attributes: Attributes = Field(default_factory=dict)
    start_time: float | None = None
    end_time: float | None = None


class Span(SpanCoreFields):
    """A stored piece of an attempt, such as a model call or a reward. `sequence_id` orders a rollout's spans."""

    model_config = ConfigDict(extra="allow")

    rollout_id: str
    attempt_id: str
    sequence_id: int
    trace_id: str
    span_id: str
    parent_id: str | None = None
    events: list[Event] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    context: SpanContext | None = None
    parent: SpanContext | None = None
    resource: OtelResource = Field(default_factory=OtelResource)

    @classmethod
    def from_attributes(
        cls,
        *,
        attributes: Attributes,
        rollout_id: str | None = None,
        attempt_id: str | None = None,
        sequence_id: int | None = None,
        name: str | None = None,
        trace_id: str | None = None,
        span_id: str | None = None,
        parent_id: str | None = None,
        start_time: float | None = None,
        end_time: float | None = None,
        resource: OtelResource | None = None,
        status: TraceStatus | None = None,
    ) -> "Span":
        now = time.time()
        return cls(
            attributes=attributes,
            rollout_id=rollout_id or "",
            attempt_id=attempt_id or "",
            sequence_id=sequence_id or 0,
            name=name or VIRTUAL,
            trace_id=trace_id or secrets.token_hex(16),
            span_id=span_id or secrets.token_hex(8),
            parent_id=parent_id,
            start_time=now if start_time is None else start_time,
            end_time=now if end_time is None else end_time,
            resource=resource or OtelResource(),
            status=status or TraceStatus(),
        )

    @classmethod
    def from_core_fields(
        cls,
        core: SpanCoreFields,
        *,
        rollout_id: str | None = None,
        attempt_id: str | None = None,
        sequence_id: int | None = None,
    ) -> "Span":
        fields = {name: getattr(core, name) for name in SpanCoreFields.model_fields}
        return cls.from_attributes(rollout_id=rollout_id, attempt_id=attempt_id, sequence_id=sequence_id, **fields)

    @classmethod
    def from_opentelemetry(cls, src: Any, rollout_id: str, attempt_id: str, sequence_id: int) -> "Span":
        """Converts a `ReadableSpan` of the OpenTelemetry SDK."""
        context, parent = _context(src.context), _context(src.parent) if src.parent else None
        return cls(
            rollout_id=rollout_id,
            attempt_id=attempt_id,
            sequence_id=sequence_id,
            trace_id=context.trace_id,
            span_id=context.span_id,
            parent_id=parent.span_id if parent else None,
            name=src.name,
            status=TraceStatus(status_code=src.status.status_code.name, description=src.status.description),
            attributes=_attributes(src),
            events=[Event(name=e.name, attributes=_attributes(e), timestamp=_seconds(e.timestamp)) for e in src.events],
            links=[Link(context=_context(link.context), attributes=_attributes(link)) for link in src.links],
            start_time=_seconds(src.start_time),
            end_time=_seconds(src.end_time),
            context=context,
            parent=parent,
            resource=OtelResource(attributes=_attributes(src.resource), schema_url=src.resource.schema_url),
        )


AnySpan = Annotated[Span | SpanCoreFields, Field(union_mode="left_to_right")]


class Triplet(BaseModel):
    """One model call, with the reward that followed it."""

    prompt: Any
    response: Any
    reward: float | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)


def _attributes(owner: Any) -> Attributes:
    return sanitize_attributes(owner.attributes)


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e9


def _context(context: Any) -> SpanContext:
    return SpanContext(
        trace_id=f"{context.trace_id:032x}",
        span_id=f"{context.span_id:016x}",
        is_remote=context.is_remote,
        trace_state=dict(context.trace_state or {}),
    )
