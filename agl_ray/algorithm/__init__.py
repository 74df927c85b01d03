"""The public algorithms."""

from agl_ray.algorithm.apo import APO
from agl_ray.algorithm.base import Algorithm, FastAlgorithm, algo
from agl_ray.algorithm.baseline import Baseline
from agl_ray.algorithm.grpo import GRPO
from agl_ray.algorithm.sft import SFT
from agl_ray.algorithm.verl import VERL

__all__ = ["APO", "GRPO", "SFT", "VERL", "Algorithm", "Baseline", "FastAlgorithm", "algo"]
