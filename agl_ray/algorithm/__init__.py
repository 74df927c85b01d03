"""The public algorithms."""

from agl_ray.algorithm.grpo import GRPO

__all__ = ["GRPO"]
