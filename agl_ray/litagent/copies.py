"""A copy of the agent for each rollout."""

import copy
from typing import Any

from agl_ray.litagent.agent import LitAgent


def copy_agent(agent: LitAgent[Any]) -> tuple[LitAgent[Any], list[str]]:
    """A deep copy, and the attributes that it had to share: a lock or an HTTP client cannot be copied."""
    clone = object.__new__(type(agent))
    state = object.__getstate__(agent)
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}  # a tuple with slots
    assert isinstance(attributes, dict)
    copies: dict[int, Any] = {id(agent): clone}
    shared = []
    for name, value in attributes.items():
        trial = dict(copies)  # a failed copy leaves half-made objects in its memo
        try:
            value, copies = copy.deepcopy(value, trial), trial
        except Exception:
            shared.append(name)
        object.__setattr__(clone, name, value)
    return clone, shared
