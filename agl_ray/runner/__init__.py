"""Runs an agent on the store's queue."""

from agl_ray.runner.base import Runner
from agl_ray.runner.runner import LitAgentRunner

__all__ = ["LitAgentRunner", "Runner"]
