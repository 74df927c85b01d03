"""Tags, links and flat attributes."""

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
    "make_link_attributes",
    "make_tag_attributes",
    "query_linked_spans",
    "sanitize_attributes",
    "unflatten_attributes",
]
