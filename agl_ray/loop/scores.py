"""A batch's metrics. Failures can lower a score but never raise it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from agl_ray.config import Config
from agl_ray.types.training import Group, Metrics, Outcome


def score(outcomes: Sequence[Outcome], failure_reward: float) -> float:
    """The mean reward over all rollouts.

    Leaving failures out would reward an agent for crashing on the tasks that it cannot do. For the same reason, a
    rollout that was retried after it had read a reply counts as failed.
    """

    def counted(outcome: Outcome) -> float:
        if outcome.reward is None:
            return failure_reward
        return min(outcome.reward, failure_reward) if outcome.second_chance else outcome.reward

    return statistics.fmean(map(counted, outcomes))


def train_metrics(groups: Sequence[Group], failure_reward: float) -> Metrics:
    outcomes = outcomes_of(groups)
    rewards = [[outcome.reward for outcome in group.outcomes if outcome.reward is not None] for group in groups]
    return {
        **_rewards("train", outcomes, failure_reward),
        **_error(groups, failure_reward),
        **_counts("rollouts", outcomes),
        "rollouts/without_calls": sum(outcome.reward is not None and not outcome.calls for outcome in outcomes),
        "groups/constant_reward": sum(len(set(of_group)) == 1 for of_group in rewards),
        "rewards/unplaced": sum(outcome.unplaced_rewards for outcome in outcomes),
        "tokens/sampled": sum(outcome.sampled_tokens for outcome in outcomes),
        "calls/total": sum(outcome.calls for outcome in outcomes),
        "calls/excluded": sum(outcome.excluded_calls for outcome in outcomes),
        "calls/foreign": sum(outcome.foreign_calls for outcome in outcomes),
        "calls/truncated": sum(outcome.truncated_calls for outcome in outcomes),
        "calls/forked": sum(outcome.forked_calls for outcome in outcomes),
    }


def staleness_metrics(groups: Sequence[Group], step: int) -> Metrics:
    lags = [step - 1 - each.oldest_version for each in outcomes_of(groups) if each.oldest_version is not None]
    return {"staleness/mean": statistics.fmean(lags), "staleness/max": max(lags)} if lags else {}


def val_metrics(groups: Sequence[Group], failure_reward: float, prefix: str = "val") -> Metrics:
    outcomes = outcomes_of(groups)
    return {**_rewards(prefix, outcomes, failure_reward), **_counts(prefix, outcomes)}


def failure_reward(config: Config, steps: Sequence[Metrics], groups: Sequence[Group]) -> float:
    """What a failure counts as in a score. Unless the config says, the lowest reward so far, and at most 0."""
    if config.rollout.failure_reward is not None:
        return config.rollout.failure_reward
    earlier = (step.get(f"{mode}/reward_min", 0.0) for step in steps for mode in ("train", "val", "test"))
    return min([0.0, *earlier, *(outcome.reward or 0.0 for outcome in outcomes_of(groups))])


def outcomes_of(groups: Sequence[Group]) -> list[Outcome]:
    return [outcome for group in groups for outcome in group.outcomes]


def _rewards(prefix: str, outcomes: Sequence[Outcome], failure_reward: float) -> Metrics:
    if not (rewards := [outcome.reward for outcome in outcomes if outcome.reward is not None]):
        return {}
    return {
        f"{prefix}/reward": score(outcomes, failure_reward),
        f"{prefix}/reward_succeeded": statistics.fmean(rewards),
        f"{prefix}/reward_min": min(rewards),
        f"{prefix}/reward_max": max(rewards),
        **_parts(prefix, [outcome for outcome in outcomes if outcome.reward is not None]),
    }


def _error(groups: Sequence[Group], failure_reward: float) -> Metrics:
    """The standard error of `train/reward`, over tasks."""
    means = [score(group.outcomes, failure_reward) for group in groups]
    return {"train/reward_error": statistics.stdev(means) / len(means) ** 0.5} if means[1:] else {}


def _parts(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    """Each named part of the rewards, summed within a rollout and averaged over all."""
    totals: Metrics = defaultdict(float)
    for turn in (turn for outcome in outcomes for turn in outcome.turns):
        for name, value in turn.parts.items():
            totals[f"{prefix}/parts/{name}"] += value
    return {key: total / len(outcomes) for key, total in totals.items()}


def _counts(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    succeeded = sum(outcome.reward is not None for outcome in outcomes)
    return {
        f"{prefix}/succeeded": succeeded,
        f"{prefix}/failed": len(outcomes) - succeeded,
        f"{prefix}/retried": sum(outcome.attempts > 1 for outcome in outcomes),
        f"{prefix}/second_chances": sum(outcome.second_chance for outcome in outcomes),
    }
