"""Rewards as span attributes, and the links that tie a reward to its call: writing them and reading them back."""

import math
import numbers
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel

from agl_ray.types import Attributes, Span, SpanCoreFields
from agl_ray.types.errors import RewardError
from agl_ray.types.spans import as_attributes, filter_and_unflatten_attributes, flatten_attributes

S = TypeVar("S", bound=SpanCoreFields)
OBSERVATION, RESPONSE_ID = "agl.observation", "gen_ai.response.id"
MAX_REWARD = 1e100  # far beyond any use, and small enough that sums and squares stay finite
REWARD = "agentlightning.reward"  # the prefix of a reward's attributes, and the name of a judge's operation
ANNOTATION = "agentlightning.annotation"
TIPS = "agl.tips"
_AFTER_ALL = 2**62  # a sequence id
LINK, TAG = "agentlightning.link", "agentlightning.tag"


class RewardPart(BaseModel):
    """One named value of a reward. The first part is the primary one, which is trained on."""

    name: str
    value: float


def get_reward_value(span: SpanCoreFields) -> float | None:
    """The span's primary reward, or None if it is no reward span."""
    value = (span.attributes or {}).get(f"{REWARD}.0.value")
    return None if value is None else finite_reward(value)


def get_rewards_from_span(span: SpanCoreFields) -> list[RewardPart]:
    return [RewardPart(**part) for part in filter_and_unflatten_attributes(span.attributes or {}, REWARD)]


def is_reward_span(span: SpanCoreFields) -> bool:
    return get_reward_value(span) is not None


def find_reward_spans(spans: Sequence[S]) -> list[S]:
    return list(filter(is_reward_span, spans))


def find_final_reward(spans: Sequence[SpanCoreFields]) -> float | None:
    return next((value for span in reversed(spans) if (value := get_reward_value(span)) is not None), None)


def reward_attributes(parts: Mapping[str, Any]) -> Attributes:
    return as_attributes({REWARD: [{"name": name, "value": finite_reward(value)} for name, value in parts.items()]})


def named_parts(span: SpanCoreFields) -> dict[str, float]:
    with suppress(ValueError, TypeError):  # a span from another library may have a value without a name
        parts = get_rewards_from_span(span)
        return {part.name: part.value for part in parts if part.name != "primary" and math.isfinite(part.value)}
    return {}


def with_weighted_parts(span: Span, weights: Mapping[str, float]) -> Span:
    """If the span is a reward with any of the parts in `weights`, a copy whose reward is their weighted sum."""
    parts = named_parts(span)
    if parts.keys().isdisjoint(weights):
        return span
    total = sum(weight * parts.get(name, 0) for name, weight in weights.items())
    values = {"primary": max(-MAX_REWARD, min(MAX_REWARD, total))} | parts
    weighted = as_attributes({REWARD: [{"name": name, "value": value} for name, value in values.items()]})
    others = {key: value for key, value in span.attributes.items() if not key.startswith(f"{REWARD}.")}
    return span.model_copy(update={"attributes": others | weighted})


def with_judges_score(spans: Sequence[Span], rollout_id: str, attempt_id: str, score: float) -> list[Span]:
    """The spans with a final reward of `score`. The agent's own becomes its part `agent`, beside any that it had."""
    last = next((span for span in reversed(spans) if is_reward_span(span) and not _is_linked(span)), None)
    own = named_parts(last) | {"agent": get_reward_value(last)} if last else {}
    judged = Span.from_attributes(
        attributes=reward_attributes({"primary": score} | own | {"judge": score}),
        rollout_id=rollout_id,
        attempt_id=attempt_id,
        sequence_id=_AFTER_ALL,
        name=ANNOTATION,
    )
    return [*(span for span in spans if span is not last), judged]


def _is_linked(span: Span) -> bool:
    return any(key.startswith(f"{LINK}.") for key in span.attributes)


def finite_reward(value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise RewardError(f"A reward must be a number, not {type(value).__name__}: {value!r:.200}")
    number: Any = value
    if not -MAX_REWARD <= number <= MAX_REWARD:  # NaN is refused here too
        raise RewardError(f"A reward must be a finite number within ±{MAX_REWARD}, not {value}.")
    return float(value)


def reward_span(reward: float) -> SpanCoreFields:
    """The span of a reward that is given now."""
    now = time.time()
    return SpanCoreFields(
        name=ANNOTATION, attributes=reward_attributes({"primary": reward}), start_time=now, end_time=now
    )


class LinkMatch(BaseModel):
    """One condition of a link: the linked span has this value under this attribute key."""

    key_match: str
    value_match: str


def make_link_attributes(links: Mapping[str, str]) -> dict[str, Any]:
    """Ties a span to those that have all these attributes. `trace_id` and `span_id` count as attributes."""
    return flatten_attributes({LINK: [dict(LinkMatch(key_match=k, value_match=v)) for k, v in links.items()]})


def extract_links_from_attributes(attributes: Mapping[str, Any]) -> list[LinkMatch]:
    return [LinkMatch(**link) for link in filter_and_unflatten_attributes(attributes, LINK)]


def linkable_fields(span: Span) -> dict[str, Any]:
    return span.attributes | {"trace_id": span.trace_id, "span_id": span.span_id}
