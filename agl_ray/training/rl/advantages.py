"""From rewards to the advantage of each rollout that is trained on, or of each of its calls."""

import math
import statistics
from collections.abc import Sequence

from agl_ray.types.training import INTRINSIC, Advantages, Outcome, differ

_STD_FLOOR = 1e-6


def call_rewards(outcome: Outcome) -> list[float]:
    rewards = [turn.reward or 0.0 for turn in outcome.turns]
    rewards[-1] += outcome.closing_reward
    return rewards


def bonuses(outcome: Outcome, intrinsic_coef: float) -> list[float]:
    return [intrinsic_coef * turn.parts.get(INTRINSIC, 0.0) for turn in outcome.turns]


def group_advantages(
    rollouts: Sequence[Sequence[float]], divide_by_std: bool = True, leave_one_out: bool = False
) -> list[list[float]]:
    """(score - mean) / (sample standard deviation + 1e-6), for each score of each rollout.

    A rollout counts once in both, however many scores it has. Exactly zero if there is nothing to compare.
    """
    count = len(rollouts)
    if count < 2 or not differ([score for scores in rollouts for score in scores]):
        return [[0.0] * len(scores) for scores in rollouts]
    means = list(map(statistics.mean, rollouts))
    mean = statistics.mean(means)
    squares = math.fsum(statistics.fmean((score - mean) ** 2 for score in scores) for scores in rollouts)
    scale = math.sqrt(squares / (count - 1)) + _STD_FLOOR if divide_by_std else 1
    baselines = [mean + (mean - own) / (count - 1) if leave_one_out else mean for own in means]
    return [[(score - base) / scale for score in scores] for scores, base in zip(rollouts, baselines, strict=True)]


def grpo_advantages(
    outcomes: Sequence[Outcome], divide_by_std: bool = True, leave_one_out: bool = False, intrinsic_coef: float = 1.0
) -> Advantages:
    """Of one group. A call scores its rollout's reward, plus its own intrinsic reward."""
    extras = [own if any(own := bonuses(each, intrinsic_coef)) else [0.0] for each in outcomes]
    scores = [[(each.reward or 0) + bonus for bonus in own] for each, own in zip(outcomes, extras, strict=True)]
    found = group_advantages(scores, divide_by_std, leave_one_out)
    return {each: own[0] if len(own) == 1 else tuple(own) for each, own in zip(outcomes, found, strict=True)}
