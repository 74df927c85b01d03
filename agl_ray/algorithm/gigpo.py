"""Group-in-Group Policy Optimisation (arXiv 2505.10978)."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from agl_ray.algorithm.grpo import GRPO
from agl_ray.config.schema import NonNegative, Section
from agl_ray.training.rl.advantages import bonuses, call_rewards, group_advantages
from agl_ray.types.training import Advantages, AlgorithmTraits, Outcome


class GiGPO(GRPO):
    """GRPO, plus a step advantage: how a call fared against the group's calls that saw the same observation."""

    name = "gigpo"
    traits = AlgorithmTraits(uses_step_rewards=True)
    defaults: ClassVar[dict[str, Any]] = {"divide_by_std": False, "gamma": 0.95}

    class Settings(Section):
        """GiGPO's keys under `algorithm`."""

        step_weight: NonNegative = 1.0
        """GiGPO: the weight of the step advantage."""
        step_similarity: Annotated[float, Field(gt=0, le=1)] = 1.0
        """GiGPO: how alike two observations must be to count as the same, as difflib's ratio."""

    def group_advantages(self, group: list[Outcome]) -> Advantages:
        settings = self.settings
        episodes = super().group_advantages([replace(each, reward=sum(call_rewards(each))) for each in group]).values()
        steps = step_advantages(
            group, settings.gamma, settings.step_similarity, settings.divide_by_std, settings.intrinsic_coef
        )
        advantages = {
            outcome: tuple(np.add(episode, np.multiply(settings.step_weight, step)).tolist())
            for outcome, episode, step in zip(group, episodes, steps, strict=True)
        }
        # Discounting, or a step that nothing else saw, could lift a failed episode's call above a finished one's.
        finished = [each for each in group if each.ending == "finished"]
        failure_reward = self.config.rollout.failure_reward
        if finished and (failure_reward is None or all(failure_reward <= (each.reward or 0) for each in finished)):
            cap = min(min(advantages[each]) for each in finished)
            for failed in (each for each in group if each.ending == "failed"):
                advantages[failed] = tuple(min(advantage, cap) for advantage in advantages[failed])
        return dict(advantages)


def step_advantages(
    outcomes: Sequence[Outcome], gamma: float, similarity: float, divide_by_std: bool, intrinsic_coef: float
) -> list[list[float]]:
    """For one group: each call's discounted return against those of all calls after the same observation."""
    clusters: dict[str, list[tuple[int, int, float]]] = defaultdict(list)
    for row, outcome in enumerate(outcomes):
        returns = [*accumulate(reversed(call_rewards(outcome)), lambda later, own: own + gamma * later)][::-1]
        for column, (turn, bonus) in enumerate(zip(outcome.turns, bonuses(outcome, intrinsic_coef), strict=True)):
            seen = turn.observation
            if similarity < 1 and seen not in clusters:
                seen = next((anchor for anchor in clusters if _alike(anchor, seen, similarity)), seen)
            clusters[seen].append((row, column, returns[column] + bonus))
    advantages = [[0.0] * len(outcome.turns) for outcome in outcomes]
    for members in clusters.values():
        found = group_advantages([[value] for _, _, value in members], divide_by_std)
        for (row, column, _), (advantage,) in zip(members, found, strict=True):
            advantages[row][column] = advantage
    return advantages


def _alike(first: str, second: str, similarity: float) -> bool:
    matcher = difflib.SequenceMatcher(None, first, second)
    return matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity
