"""The public algorithms."""

from agl_ray.algorithm.apo import APO
from agl_ray.algorithm.base import Algorithm, FastAlgorithm, algo
from agl_ray.algorithm.baseline import Baseline
from agl_ray.algorithm.distill import Distill
from agl_ray.algorithm.empo2 import EMPO2
from agl_ray.algorithm.gigpo import GiGPO
from agl_ray.algorithm.grpo import GRPO
from agl_ray.algorithm.ppo import PPO
from agl_ray.algorithm.sft import SFT
from agl_ray.algorithm.verl import VERL

__all__ = [
    "APO",
    "EMPO2",
    "GRPO",
    "PPO",
    "SFT",
    "VERL",
    "Algorithm",
    "Baseline",
    "Distill",
    "FastAlgorithm",
    "GiGPO",
    "algo",
]
