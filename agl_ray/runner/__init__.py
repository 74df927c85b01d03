"""Runs an agent on the store's queue, many rollouts at once."""

from agl_ray.runner.runner import Runner

__all__ = ["Runner"]
