"""Attributes that tag a span, or tie it to others."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from agl_ray.types import Span
from agl_ray.types.attributes import filter_and_unflatten_attributes, flatten_attributes

LINK, TAG = "agentlightning.link", "agentlightning.tag"


class LinkMatch(BaseModel):
    """One condition of a link: the linked span has this value under this attribute key."""

    key_match: str
    value_match: str


def make_tag_attributes(tags: Sequence[str]) -> dict[str, Any]:
    return flatten_attributes({TAG: list(tags)}, expand_leaf_lists=True)


def extract_tags_from_attributes(attributes: Mapping[str, Any]) -> list[str]:
    return list(filter_and_unflatten_attributes(attributes, TAG))


def make_link_attributes(links: Mapping[str, str]) -> dict[str, Any]:
    """Ties a span to those that have all these attributes. `trace_id` and `span_id` count as attributes."""
    return flatten_attributes({LINK: [dict(LinkMatch(key_match=k, value_match=v)) for k, v in links.items()]})


def extract_links_from_attributes(attributes: Mapping[str, Any]) -> list[LinkMatch]:
    return [LinkMatch(**link) for link in filter_and_unflatten_attributes(attributes, LINK)]


def linkable_fields(span: Span) -> dict[str, Any]:
    return span.attributes | {"trace_id": span.trace_id, "span_id": span.span_id}


def query_linked_spans(spans: Sequence[Span], links: Sequence[LinkMatch]) -> list[Span]:
    return [span for span in spans if all(linkable_fields(span).get(x.key_match) == x.value_match for x in links)]
