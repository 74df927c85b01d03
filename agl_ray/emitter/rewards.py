"""Rewards as spans: writing them and reading them back."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel

from agl_ray.emitter.annotations import ANNOTATION, emit
from agl_ray.emitter.operations import enclosing, wrap
from agl_ray.types import Attributes, SpanCoreFields
from agl_ray.types.attributes import as_attributes, filter_and_unflatten_attributes

S = TypeVar("S", bound=SpanCoreFields)
REWARD = "agentlightning.reward"
MAX_REWARD = 1e100  # far beyond any use, and small enough that sums and squares stay finite


class RewardPart(BaseModel):
    name: str
    value: float


def emit_reward(
    reward: float | Mapping[str, float],
    *,
    primary_key: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    propagate: bool = True,
) -> SpanCoreFields:
    """Rewards the running rollout. A dict gives named parts, of which `primary_key` is the one that counts."""
    if not isinstance(reward, Mapping):
        parts = {"primary": reward}
    elif primary_key is not None and primary_key in reward:
        parts = {primary_key: reward[primary_key], **reward}
    else:
        raise ValueError(f"A reward with parts needs primary_key, one of {list(reward)}; got {primary_key!r}.")
    return emit(ANNOTATION, as_attributes(attributes) | _reward_attributes(parts), propagate)


def reward(function: Callable[..., Any]) -> Any:
    """Emits the function's result as a reward. Model calls inside it are a judge's, and are not trained on."""

    @contextmanager
    def around(*args: Any, **kwargs: Any) -> Iterator[Callable[[Any], None]]:
        with enclosing(ANNOTATION, {}, propagate=True) as span:
            yield lambda value: None if value is None else span.set_attributes(_reward_attributes({"primary": value}))

    return wrap(function, around)


def get_reward_value(span: SpanCoreFields) -> float | None:
    """The span's primary reward, or None if it is no reward span."""
    value = (span.attributes or {}).get(f"{REWARD}.0.value")
    return None if value is None else _finite_number(value)


def get_rewards_from_span(span: SpanCoreFields) -> list[RewardPart]:
    return [RewardPart(**part) for part in filter_and_unflatten_attributes(span.attributes or {}, REWARD)]


def is_reward_span(span: SpanCoreFields) -> bool:
    return get_reward_value(span) is not None


def find_reward_spans(spans: Sequence[S]) -> list[S]:
    return list(filter(is_reward_span, spans))


def find_final_reward(spans: Sequence[SpanCoreFields]) -> float | None:
    return next((value for span in reversed(spans) if (value := get_reward_value(span)) is not None), None)


def _reward_attributes(parts: Mapping[str, Any]) -> Attributes:
    return as_attributes({REWARD: [{"name": name, "value": _finite_number(value)} for name, value in parts.items()]})


def _finite_number(value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"A reward must be a number, not {type(value).__name__}: {value!r:.200}")
    if math.isnan(value) or abs(float(value)) > MAX_REWARD:
        raise ValueError(f"A reward must be a finite number within ±{MAX_REWARD}, not {value}.")
    return float(value)
