"""Spans: what happened during an attempt, in OpenTelemetry's shape.

Their attributes are flat: dotted keys, and values that are scalars or lists of one kind of scalar.
"""

import json
import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Scalar = str | bool | int | float
Attributes = dict[str, Scalar | list[Scalar]]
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


def flatten_attributes(nested: Any, *, expand_leaf_lists: bool = False) -> dict[str, Any]:
    """`{"a": {"b": [{"c": 1}]}}` becomes `{"a.b.0.c": 1}`. Lists of one scalar type stay whole by default."""
    flat: dict[str, Any] = {}

    def put(path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, Mapping):
            for key, item in value.items():
                put((*path, str(key)), item)
        elif isinstance(value, list) and (expand_leaf_lists or not path or not _is_uniform(value)):
            for index, item in enumerate(value):
                put((*path, str(index)), item)
        else:
            flat[".".join(path)] = value

    put((), nested)
    return flat


def unflatten_attributes(flat: Mapping[str, Any]) -> Any:
    """The reverse of `flatten_attributes`. Keys that count from 0 make a list."""
    leaves: dict[str, Any] = {}
    branches: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        head, dot, rest = key.partition(".")
        leaves[head] = value
        if dot:
            branches.setdefault(head, {})[rest] = value
    tree = leaves | {head: unflatten_attributes(branch) for head, branch in branches.items()}
    indices = list(map(str, range(len(tree))))
    return [tree[index] for index in indices] if tree and set(indices) == set(tree) else tree


def filter_attributes(attributes: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if f"{key}.".startswith(f"{prefix}.")}


def filter_and_unflatten_attributes(attributes: Mapping[str, Any], prefix: str) -> Any:
    """The tree under `prefix`; an empty dict if there is none."""
    under = filter_attributes(attributes, prefix)
    return unflatten_attributes({key[len(prefix) + 1 :]: value for key, value in under.items() if key != prefix})


def sanitize_attributes(attributes: Mapping[str, Any] | None) -> Attributes:
    """Writes as JSON text each value that an attribute cannot hold."""
    return {key: _storable(value) for key, value in (attributes or {}).items()}


def as_attributes(nested: Mapping[str, Any] | None) -> Attributes:
    return sanitize_attributes(flatten_attributes(nested or {}))


def _storable(value: Any) -> Scalar | list[Scalar]:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, list | tuple) and (not value or _is_uniform(value)):
        return list(value)
    try:
        return json.dumps(value, default=str)
    except (TypeError, ValueError):  # odd keys, or a cycle
        return str(value)


def _is_uniform(values: list[Any] | tuple[Any, ...]) -> bool:
    return len(set(map(type, values))) == 1 and isinstance(values[0], Scalar)
