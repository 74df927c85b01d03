"""Group Relative Policy Optimisation."""

from collections.abc import Sequence

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config import ConfigSource, load_config
from agl_ray.rl.advantages import Advantages, grpo_advantages
from agl_ray.types.training import Group


class GRPO(WeightTraining):
    """Runs each task several times, and makes the rollouts that beat their group's mean more likely."""

    def __init__(self, config: ConfigSource) -> None:
        """`config` is the config tree, as a path, a dict or OmegaConf. It is checked at once."""
        self.config = load_config(config, ["algorithm.name=grpo"])

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        return grpo_advantages(groups, self.config.rollout.failure_reward, self.config.algorithm.divide_by_std)
