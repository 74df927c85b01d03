"""Programs and configs written for verl."""

from agl_ray.algorithm.verl.interface import VERL

__all__ = ["VERL"]
