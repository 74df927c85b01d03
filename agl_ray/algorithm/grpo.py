"""Group Relative Policy Optimisation, and with other settings RLOO, Dr. GRPO, DAPO, GSPO and CISPO."""

from collections.abc import Sequence

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.training.rl.advantages import grpo_advantages
from agl_ray.types.training import Advantages, Group, Outcome, scored


class GRPO(WeightTraining):
    """Runs each task several times, and makes the rollouts that beat their group's mean more likely."""

    name = "grpo"

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        found: Advantages = {}
        for group in groups:
            found |= self.checked_advantages(self.group_advantages(scored(group)))
        return found

    def group_advantages(self, group: list[Outcome]) -> Advantages:
        """For the rollouts of one task that made a call and have a reward."""
        settings = self.config.algorithm
        return grpo_advantages(group, settings.divide_by_std, settings.leave_one_out, settings.intrinsic_coef)
