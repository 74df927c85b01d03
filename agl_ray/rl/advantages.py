"""From rewards to the advantage of each rollout that is trained on."""

import math
import statistics
from collections.abc import Sequence

from agl_ray.types.training import Group, Outcome

Advantages = dict[Outcome, float]
_STD_FLOOR = 1e-6


def group_advantages(rewards: Sequence[float], divide_by_std: bool = True) -> list[float]:
    """(reward - mean) / (sample standard deviation + 1e-6). Exactly zero if there is nothing to compare."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, scale = statistics.mean(rewards), statistics.stdev(rewards) + _STD_FLOOR if divide_by_std else 1
    return [(reward - mean) / scale for reward in rewards]


def grpo_advantages(groups: Sequence[Group], failure_reward: float | None, divide_by_std: bool = True) -> Advantages:
    """A rollout counts once in its group's baseline, however many calls and tokens it has."""
    advantages: Advantages = {}
    for group in groups:
        given = {outcome: failure_reward if outcome.reward is None else outcome.reward for outcome in group.outcomes}
        rewards = {outcome: reward for outcome, reward in given.items() if reward is not None and outcome.calls}
        advantages |= zip(rewards, group_advantages(list(rewards.values()), divide_by_std), strict=True)
    return advantages


def best_rollouts(groups: Sequence[Group], fraction: float) -> list[Outcome]:
    """The best `fraction` of a batch, spread over as many tasks as ties allow.

    Rollouts with the batch's lowest reward never make up the number: imitating failures would teach them. If all
    earned the same, they are taken for failures unless that reward is positive.
    """
    ranked: list[tuple[float, int, Outcome]] = []
    for group in groups:
        rewarded = [
            (outcome.reward, outcome) for outcome in group.outcomes if outcome.reward is not None and outcome.calls
        ]
        rewarded.sort(key=lambda pair: -pair[0])
        ranked += [(reward, place, outcome) for place, (reward, outcome) in enumerate(rewarded)]
    ranked.sort(key=lambda entry: (-entry[0], entry[1]))
    if not ranked:
        return []
    floor = ranked[-1][0] if ranked[0][0] > ranked[-1][0] else 0
    return [outcome for reward, _, outcome in ranked[: max(1, math.floor(fraction * len(ranked)))] if reward > floor]
