"""Proximal Policy Optimisation, with a critic."""

import operator
from typing import Any

from agl_ray.algorithm.grpo import GRPO
from agl_ray.training.rl.advantages import bonuses, call_rewards
from agl_ray.training.rl.objective import LossTerm, Tokens, clipped_value_loss
from agl_ray.types.training import Advantages, AlgorithmTraits, Outcome


class PPO(GRPO):
    """Makes a token more likely if what followed it earned more than the critic expected."""

    name = "ppo"
    traits = AlgorithmTraits(uses_step_rewards=True, compares_within_groups=False)

    def group_advantages(self, group: list[Outcome]) -> Advantages:
        """Only each call's reward: the learner has the critic, and makes advantages of them."""
        weight = self.config.algorithm.intrinsic_coef
        return {each: tuple(map(operator.add, call_rewards(each), bonuses(each, weight))) for each in group}

    def critic_loss(self) -> LossTerm:
        clip = self.config.critic.clip

        def value_loss(tokens: Tokens) -> tuple[Any, dict[str, Any]]:
            assert tokens.values is not None
            return clipped_value_loss(tokens.values, tokens.old_values, tokens.returns, clip), {}

        return LossTerm(value_loss)
