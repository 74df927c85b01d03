"""Agents: the `LitAgent` class and the `@rollout` decorator."""

from agl_ray.litagent.agent import LitAgent
from agl_ray.litagent.functional import FunctionalLitAgent, llm_rollout, prompt_rollout, rollout

__all__ = ["FunctionalLitAgent", "LitAgent", "llm_rollout", "prompt_rollout", "rollout"]
