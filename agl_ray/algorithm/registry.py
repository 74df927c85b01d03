"""The algorithm that a config names."""

from collections.abc import Callable

from agl_ray.algorithm.empo2 import EMPO2
from agl_ray.algorithm.gigpo import GiGPO
from agl_ray.algorithm.grpo import GRPO
from agl_ray.algorithm.ppo import PPO
from agl_ray.algorithm.sft import SFT
from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config import Config

_ALGORITHMS: dict[str, Callable[[Config], WeightTraining]] = {
    "grpo": GRPO,
    "ppo": PPO,
    "gigpo": GiGPO,
    "empo2": EMPO2,
    "sft": SFT,
}


def algorithm_of(config: Config) -> WeightTraining:
    return _ALGORITHMS[config.algorithm.name](config)
