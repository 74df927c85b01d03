"""A user's own advantage and loss functions."""

import inspect
from collections.abc import Sequence

import numpy as np

from agl_ray.config import Config
from agl_ray.training.rl.advantages import Advantages
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Group, scored
from agl_ray.utils.imports import import_named

_LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "calls")


def check_plugins(config: Config) -> None:
    settings = config.algorithm
    for key, name, positional, keywords, form in (
        ("algorithm.advantage", settings.advantage or "", [None], (), "group"),
        ("algorithm.loss", settings.loss * (":" in settings.loss), [], _LOSS_ARGUMENTS, ", ".join(_LOSS_ARGUMENTS)),
    ):
        try:
            if name:
                inspect.signature(import_named(key, name)).bind(*positional, **dict.fromkeys(keywords))
        except TypeError:
            raise InputError(f"{key}: {name} must be a function of ({form}).") from None


def own_advantages(config: Config, groups: Sequence[Group]) -> Advantages:
    name = config.algorithm.advantage or ""
    function, advantages = import_named("algorithm.advantage", name), Advantages()
    for group in filter(None, map(scored, groups)):
        given = function(group)
        try:
            for outcome, own in zip(group, given, strict=True):
                each = np.broadcast_to(np.asarray_chkfinite(own, float), outcome.calls)
                advantages[outcome] = tuple(each.tolist())
        except (TypeError, ValueError):
            raise RunError(
                f"algorithm.advantage: {name} returned {given!r:.200}. For each of the group's {len(group)} rollouts "
                "it must give a finite number, or a list with one for each of its turns."
            ) from None
    return advantages
