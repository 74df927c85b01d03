"""From rewards to the credit of each rollout."""

import statistics
from collections.abc import Sequence

from agl_ray.types.training import Credit, Group, Outcome

_STD_FLOOR = 1e-6


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """(reward - mean) / (sample standard deviation + 1e-6). Exactly zero if there is nothing to compare."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _STD_FLOOR) for reward in rewards]


def grpo_credits(groups: Sequence[Group], failure_reward: float | None) -> dict[str, Credit]:
    """The credit of every rollout that can be trained on, by rollout id.

    A rollout counts once in its group's baseline and once in the loss, however many calls and tokens it has. The loss
    is the mean over all these rollouts, those with zero advantage included.
    """
    rated: list[tuple[Outcome, float]] = []
    for group in groups:
        given = {outcome: failure_reward if outcome.reward is None else outcome.reward for outcome in group.outcomes}
        rewards = {outcome: reward for outcome, reward in given.items() if reward is not None and outcome.calls}
        rated += zip(rewards, group_advantages(list(rewards.values())), strict=True)
    return {
        outcome.rollout_id: Credit(advantage, weight=1 / (outcome.sampled_tokens * len(rated)))
        for outcome, advantage in rated
    }
