"""A batch's metrics. Failures can lower a score but never raise it."""

import statistics
from collections.abc import Sequence

from agl_ray.types.training import Group, Metrics, Outcome


def score(outcomes: Sequence[Outcome], failure_reward: float | None, *, second_chances_count: bool) -> float | None:
    """The mean reward over all rollouts; None if there is no reward at all.

    A rollout without a reward counts as `failure_reward`, or else as the lowest reward in the batch or 0, whichever is
    lower. Leaving it out would reward an agent for crashing on the tasks that it cannot do. For the same reason, a
    rollout that was retried after it had read a reply may count as failed.
    """
    rewards = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    if failure_reward is None:
        if not rewards:
            return None
        failure_reward = min(0.0, *rewards)

    def counted(outcome: Outcome) -> float:
        if outcome.reward is None:
            return failure_reward
        return (
            min(outcome.reward, failure_reward)
            if outcome.second_chance and not second_chances_count
            else outcome.reward
        )

    return statistics.fmean(map(counted, outcomes))


def train_metrics(groups: Sequence[Group], failure_reward: float | None) -> Metrics:
    outcomes = outcomes_of(groups)
    rewards = [[outcome.reward for outcome in group.outcomes if outcome.reward is not None] for group in groups]
    return {
        **_rewards("train", outcomes, score(outcomes, failure_reward, second_chances_count=True)),
        **_counts("rollouts", outcomes),
        "rollouts/without_calls": sum(outcome.reward is not None and not outcome.calls for outcome in outcomes),
        "groups/constant_reward": sum(len(set(of_group)) == 1 for of_group in rewards),
        "tokens/sampled": sum(outcome.sampled_tokens for outcome in outcomes),
        "calls/total": sum(outcome.calls for outcome in outcomes),
        "calls/truncated": sum(outcome.truncated_calls for outcome in outcomes),
        "calls/forked": sum(outcome.forked_calls for outcome in outcomes),
    }


def val_metrics(groups: Sequence[Group], failure_reward: float | None) -> Metrics:
    outcomes = outcomes_of(groups)
    return {
        **_rewards("val", outcomes, score(outcomes, failure_reward, second_chances_count=False)),
        **_counts("val", outcomes),
        "val/second_chances": sum(outcome.second_chance for outcome in outcomes),
    }


def outcomes_of(groups: Sequence[Group]) -> list[Outcome]:
    return [outcome for group in groups for outcome in group.outcomes]


def _rewards(prefix: str, outcomes: Sequence[Outcome], overall: float | None) -> Metrics:
    metrics = {} if overall is None else {f"{prefix}/reward": overall}
    if rewards := [outcome.reward for outcome in outcomes if outcome.reward is not None]:
        metrics[f"{prefix}/reward_succeeded"] = statistics.fmean(rewards)
    return metrics


def _counts(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    succeeded = sum(outcome.reward is not None for outcome in outcomes)
    return {
        f"{prefix}/succeeded": succeeded,
        f"{prefix}/failed": len(outcomes) - succeeded,
        f"{prefix}/retried": sum(outcome.attempts > 1 for outcome in outcomes),
    }
