"""The reward that a failed episode is trained on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from agl_ray.types.training import INTRINSIC, Group, Outcome, Turn


def with_failure_rewards(
    groups: Sequence[Group], failure_reward: float | None, intrinsic_coef: float = 1.0, lowest_before: float = 0.0
) -> list[Group]:
    """Gives each failed episode a reward, so that every algorithm can treat it like any other.

    Unless `failure_reward` sets it, it is 0, or twice the group's lowest return if that is negative. A tie would not
    do: where every step costs something, an early crash must lose to a long episode that ends.
    `lowest_before`, of earlier steps, serves a group in which nothing finished.
    """

    def lowest(outcomes: Sequence[Outcome]) -> float:
        ended = (each for each in outcomes if each.ending in ("finished", "failed"))
        return min([0.0, *(_lowest_return(each, intrinsic_coef) for each in ended)])

    of_run = min([lowest_before, *(lowest(group.outcomes) for group in groups)])
    settled = []
    for group in groups:
        reward = failure_reward
        if reward is None:
            any_finished = any(each.ending == "finished" for each in group.outcomes)
            reward = 2 * (lowest(group.outcomes) if any_finished else of_run)
        outcomes = [_earning(each, reward) if each.ending == "failed" else each for each in group.outcomes]
        settled.append(replace(group, outcomes=outcomes))
    return settled


def step_total(outcome: Outcome) -> float:
    """What its calls earned on the way."""
    return math.fsum(turn.reward or 0.0 for turn in outcome.turns)


def _lowest_return(outcome: Outcome, intrinsic_coef: float) -> float:
    """The algorithms add up an episode's rewards in different ways. None arrives at less than this."""
    penalties = math.fsum(min(0.0, turn.parts.get(INTRINSIC, 0.0)) for turn in outcome.turns)
    totals = outcome.reward or 0.0, step_total(outcome) + outcome.closing_reward, outcome.summed_reward
    return min(totals) + intrinsic_coef * penalties


def _earning(outcome: Outcome, reward: float) -> Outcome:
    """Its last call makes up the difference, however the rewards are added up."""
    turns = list(map(_without_bonus, outcome.turns))
    closing = reward - step_total(outcome)
    return replace(outcome, reward=reward, summed_reward=reward, closing_reward=closing, turns=turns)


def _without_bonus(turn: Turn) -> Turn:
    if turn.parts.get(INTRINSIC, 0.0) <= 0:
        return turn
    return replace(turn, parts=turn.parts | {INTRINSIC: 0.0})
