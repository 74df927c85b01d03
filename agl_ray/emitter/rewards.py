"""Rewards as spans: writing them and reading them back."""

import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel

from agl_ray.emitter.annotations import ANNOTATION, emit
from agl_ray.emitter.links import make_link_attributes
from agl_ray.emitter.operations import REWARD, enclosing, wrap
from agl_ray.types import Attributes, SpanCoreFields
from agl_ray.types.attributes import as_attributes, filter_and_unflatten_attributes
from agl_ray.types.errors import RewardError

S = TypeVar("S", bound=SpanCoreFields)
OBSERVATION, RESPONSE_ID = "agl.observation", "gen_ai.response.id"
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
    call: Any = None,
    observation: str | None = None,
) -> SpanCoreFields:
    """Rewards the running rollout. A dict gives named parts, of which `primary_key` is the one that counts.

    `call` is the reply that earned it, or that reply's id. `observation` is what the agent saw before that call.
    """
    if not isinstance(reward, Mapping):
        parts = {"primary": reward}
    elif primary_key is not None and primary_key in reward:
        parts = {primary_key: reward[primary_key], **reward}
    else:
        raise RewardError(f"A reward with parts needs primary_key, one of {list(reward)}; got {primary_key!r}.")
    fields = as_attributes(attributes) | _reward_attributes(parts)
    if call is not None:
        fields |= make_link_attributes({RESPONSE_ID: _chat_id(call)})
    if observation is not None:
        if not isinstance(observation, str):
            raise RewardError(f"An observation must be a string, not {type(observation).__name__}.")
        fields[OBSERVATION] = observation
    return emit(ANNOTATION, fields, propagate)


def _chat_id(call: Any) -> str:
    """The id that a reply has as a chat completion, whatever its wire format."""
    name = call.get("id") if isinstance(call, Mapping) else getattr(call, "id", call)
    if not isinstance(name, str):
        raise RewardError(f"call must be a reply of the model, or its id, not {call!r:.200}.")
    return re.sub(r"^(?:resp|msg)_(.+-\d+)(?:-i)?$", r"chatcmpl-\1", name)


def reward(function: Callable[..., Any]) -> Any:
    """Emits the function's result as a reward. Model calls inside it are a judge's, and are not trained on."""

    @contextmanager
    def around(*args: Any, **kwargs: Any) -> Iterator[Callable[[Any], None]]:
        with enclosing(ANNOTATION, {}, propagate=True, is_judge=True) as span:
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
        raise RewardError(f"A reward must be a number, not {type(value).__name__}: {value!r:.200}")
    number: Any = value
    if not -MAX_REWARD <= number <= MAX_REWARD:  # true of NaN too
        raise RewardError(f"A reward must be a finite number within ±{MAX_REWARD}, not {value}.")
    return float(value)
