"""Attributes that tag a span, or tie it to others."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from agl_ray.types import Span
from agl_ray.types.attributes import filter_and_unflatten_attributes, flatten_attributes

LINK, TAG = "agentlightning.link", "agentlightning.tag"


class LinkMatch(BaseModel):
    key_match: str
    value_match: str


def make_tag_attributes(tags: Sequence[str]) -> dict[str, Any]:
    return flatten_attributes({TAG: list(tags)}, expand_leaf_lists=True)


def extract_tags_from_attributes(attributes: Mapping[str, Any]) -> list[str]:
    return list(filter_and_unflatten_attributes(attributes, TAG))


def make_link_attributes(links: Mapping[str, str]) -> dict[str, Any]:
    """Ties a span to those that have all these attributes. `trace_id` and `span_id` count as attributes."""
    return flatten_attributes({LINK: [dict(LinkMatch(key_match=key, value_match=links[key])) for key in links]})


def extract_links_from_attributes(attributes: Mapping[str, Any]) -> list[LinkMatch]:
    return [LinkMatch(**link) for link in filter_and_unflatten_attributes(attributes, LINK)]


def query_linked_spans(spans: Sequence[Span], links: Sequence[LinkMatch]) -> list[Span]:
    def is_linked(span: Span) -> bool:
        fields = span.attributes | {"trace_id": span.trace_id, "span_id": span.span_id}
        return all(fields.get(link.key_match) == link.value_match for link in links)

    return list(filter(is_linked, spans))
