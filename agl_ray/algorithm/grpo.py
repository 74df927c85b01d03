"""Group Relative Policy Optimisation, and with other settings RLOO, Dr. GRPO, DAPO, GSPO and CISPO."""

from collections.abc import Sequence

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config import ConfigSource
from agl_ray.training.rl.advantages import Advantages, grpo_advantages
from agl_ray.types.training import Group, Outcome, scored


class GRPO(WeightTraining):
    """Runs each task several times, and makes the rollouts that beat their group's mean more likely."""

    _name = "grpo"

    def __init__(self, config: ConfigSource) -> None:
        """`config` is the config tree, as a path, a dict or OmegaConf. It is checked at once."""
        self.config = self._load(config, self._name)

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        each = (self._within(scored(group)) for group in groups)
        return {outcome: advantage for of_group in each for outcome, advantage in of_group.items()}

    def _within(self, group: list[Outcome]) -> Advantages:
        settings = self.config.algorithm
        return grpo_advantages(group, settings.divide_by_std, settings.leave_one_out, settings.intrinsic_coef)
