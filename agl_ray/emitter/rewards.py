"""Rewards as spans: writing them and reading them back."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from agl_ray.emitter.annotations import emit
from agl_ray.emitter.operations import enclosing, wrap
from agl_ray.traces.links import make_link_attributes
from agl_ray.traces.rewards import ANNOTATION, OBSERVATION, RESPONSE_ID, reward_attributes
from agl_ray.types import SpanCoreFields
from agl_ray.types.attributes import as_attributes
from agl_ray.types.errors import RewardError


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
    fields = as_attributes(attributes) | reward_attributes(parts)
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
            yield lambda value: None if value is None else span.set_attributes(reward_attributes({"primary": value}))

    return wrap(function, around)
