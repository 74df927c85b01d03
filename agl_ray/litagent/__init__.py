"""Agents: the `LitAgent` class, the `@rollout` decorator, and agents that are commands."""

from agl_ray.litagent.agent import FunctionalLitAgent, LitAgent, llm_rollout, prompt_rollout, rollout
from agl_ray.litagent.command import CommandAgent, run_command

__all__ = ["CommandAgent", "FunctionalLitAgent", "LitAgent", "llm_rollout", "prompt_rollout", "rollout", "run_command"]
