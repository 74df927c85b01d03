"""Rewards as spans: writing them and reading them back."""

import math
import numbers
import time
from collections.abc import Mapping, Sequence
from typing import Any

from agl_ray.tracer import active_trace
from agl_ray.types import SpanCoreFields
from agl_ray.types.spans import Attributes

ANNOTATION = "agentlightning.annotation"
MAX_REWARD = 1e100  # far beyond any use, and small enough that sums and squares stay finite
_REWARD = "agentlightning.reward"


def emit_reward(
    reward: float | Mapping[str, float],
    *,
    primary_key: str | None = None,
    attributes: Attributes | None = None,
    propagate: bool = True,
) -> SpanCoreFields:
    """Rewards the running rollout. Its last reward is the one that is trained on.

    A dict gives named parts, of which `primary_key` is the one that counts. `propagate=False` only builds the span.
    """
    if not isinstance(reward, Mapping):
        parts = {"primary": reward}
    elif primary_key is not None and primary_key in reward:
        parts = {primary_key: reward[primary_key], **reward}
    else:
        raise ValueError(f"A reward with parts needs primary_key, one of {list(reward)}; got {primary_key!r}.")
    fields: Attributes = dict(attributes or {})
    for index, (name, value) in enumerate(parts.items()):
        fields[f"{_REWARD}.{index}.name"] = name
        fields[f"{_REWARD}.{index}.value"] = _finite_number(value)
    now = time.time()
    span = SpanCoreFields(name=ANNOTATION, attributes=fields, start_time=now, end_time=now)
    if propagate:
        active_trace().record(span)
    return span


def get_reward_value(span: SpanCoreFields) -> float | None:
    """The span's primary reward, or None if it is no reward span."""
    value = span.attributes.get(f"{_REWARD}.0.value")
    return None if value is None else _finite_number(value)


def find_final_reward(spans: Sequence[SpanCoreFields]) -> float | None:
    return next((value for span in reversed(spans) if (value := get_reward_value(span)) is not None), None)


def _finite_number(value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"A reward must be a number, not {type(value).__name__}: {value!r:.200}")
    if math.isnan(value) or abs(float(value)) > MAX_REWARD:
        raise ValueError(f"A reward must be a finite number within ±{MAX_REWARD}, not {value}.")
    return float(value)
