"""The reward that a failed episode is trained on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from agl_ray.types.training import INTRINSIC, Group, Outcome, Turn


def with_failure_rewards(
    groups: Sequence[Group], failure_reward: float | None, intrinsic_coef: float = 1.0, lowest_before: float = 0.0
) -> list[Group]:
    """Gives each failed episode a reward, so that every algorithm can treat it like any other.

    Unless `failure_reward` is set, the reward is 0, or twice the group's lowest return if that is negative. A tie is
    not enough: where every step costs something, an early crash must lose to a long episode that finishes. A group in
    which nothing finished uses the run's lowest return. `lowest_before` is the lowest of the earlier steps.
    """

    def lowest(outcomes: Sequence[Outcome]) -> float:
        ended = (each for each in outcomes if each.ending in ("finished", "failed"))
        return min([0.0, *(_lowest_return(each, intrinsic_coef) for each in ended)])

    lowest_of_run = min([lowest_before, *(lowest(group.outcomes) for group in groups)])
    result = []
    for group in groups:
        reward = failure_reward
        if reward is None:
            any_finished = any(each.ending == "finished" for each in group.outcomes)
            reward = 2 * (lowest(group.outcomes) if any_finished else lowest_of_run)
        outcomes = [_with_reward(each, reward) if each.ending == "failed" else each for each in group.outcomes]
        result.append(replace(group, outcomes=outcomes))
    return result


def step_total(outcome: Outcome) -> float:
    """The sum of the rewards of the episode's calls."""
    return math.fsum(turn.reward or 0.0 for turn in outcome.turns)


def _lowest_return(outcome: Outcome, intrinsic_coef: float) -> float:
    """A lower bound on the episode's return, whichever way an algorithm adds up its rewards."""
    penalties = math.fsum(min(0.0, turn.parts.get(INTRINSIC, 0.0)) for turn in outcome.turns)
    totals = outcome.reward or 0.0, step_total(outcome) + outcome.closing_reward, outcome.summed_reward
    return min(totals) + intrinsic_coef * penalties


def _with_reward(outcome: Outcome, reward: float) -> Outcome:
    """Adjusts the closing reward, so that every way of adding up the episode's rewards gives `reward`."""
    turns = list(map(_without_bonus, outcome.turns))
    closing = reward - step_total(outcome)
    return replace(outcome, reward=reward, summed_reward=reward, closing_reward=closing, turns=turns)


def _without_bonus(turn: Turn) -> Turn:
    if turn.parts.get(INTRINSIC, 0.0) <= 0:
        return turn
    return replace(turn, parts=turn.parts | {INTRINSIC: 0.0})
