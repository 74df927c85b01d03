"""OpenTelemetry helpers for users' programs: tags, links, flat attributes and the tracer provider."""

from collections.abc import Mapping, Sequence
from typing import Any

from agl_ray.traces.rewards import TAG, LinkMatch, extract_links_from_attributes, linkable_fields, make_link_attributes
from agl_ray.types import Span
from agl_ray.types.spans import (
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


def make_tag_attributes(tags: Sequence[str]) -> dict[str, Any]:
    return flatten_attributes({TAG: list(tags)}, expand_leaf_lists=True)


def extract_tags_from_attributes(attributes: Mapping[str, Any]) -> list[str]:
    return list(filter_and_unflatten_attributes(attributes, TAG))


def query_linked_spans(spans: Sequence[Span], links: Sequence[LinkMatch]) -> list[Span]:
    return [span for span in spans if all(linkable_fields(span).get(x.key_match) == x.value_match for x in links)]
