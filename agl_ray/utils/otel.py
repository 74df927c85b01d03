"""OpenTelemetry helpers for users' programs: tags, links, flat attributes and the tracer provider."""

from typing import Any

from agl_ray.traces.links import (
    extract_links_from_attributes,
    extract_tags_from_attributes,
    make_link_attributes,
    make_tag_attributes,
    query_linked_spans,
)
from agl_ray.types.attributes import (
    filter_and_unflatten_attributes,
    filter_attributes,
    flatten_attributes,
    sanitize_attributes,
    unflatten_attributes,
)

__all__ = [
    "extract_links_from_attributes",
    "extract_tags_from_attributes",
    "filter_and_unflatten_attributes",
    "filter_attributes",
    "flatten_attributes",
    "get_tracer_provider",
    "make_link_attributes",
    "make_tag_attributes",
    "query_linked_spans",
    "sanitize_attributes",
    "unflatten_attributes",
]


def get_tracer_provider(inspect: bool = True) -> Any:
    """The process's OpenTelemetry tracer provider, which an `OtelTracer` sets up. `inspect` has no effect here."""
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        raise RuntimeError("There is no tracer provider yet. Call this inside a rollout, or a tracer's lifespan.")
    return provider
