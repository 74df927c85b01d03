"""From rewards to the advantage of each rollout that is trained on, or of each of its calls."""

import difflib
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from agl_ray.types.training import INTRINSIC, Group, Outcome, differ, reaches, scored

Advantages = dict[Outcome, float | tuple[float, ...]]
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


def step_advantages(
    outcomes: Sequence[Outcome], gamma: float, similarity: float, divide_by_std: bool, intrinsic_coef: float
) -> list[list[float]]:
    """GiGPO's, of one group: each call's discounted return against those of all calls after the same observation."""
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


def best_rollouts(groups: Sequence[Group], fraction: float) -> list[Outcome]:
    """The best `fraction` of those that finished, spread over as many tasks as ties allow.

    Rollouts with the batch's lowest reward never make up the number: imitating failures would teach them. If all
    earned the same, they are taken for failures unless that reward is positive.
    """
    ranked: list[tuple[float, int, Outcome]] = []
    for group in groups:
        rewarded = [(each.reward or 0.0, each) for each in scored(group) if each.ending == "finished"]
        rewarded.sort(key=lambda pair: -pair[0])
        ranked += [(reward, place, outcome) for place, (reward, outcome) in enumerate(rewarded)]
    ranked.sort(key=lambda entry: (-entry[0], entry[1]))
    if not ranked:
        return []
    floor = ranked[-1][0] if differ([ranked[0][0], ranked[-1][0]]) else 0
    best = ranked[: max(1, math.floor(fraction * len(ranked)))]
    return [outcome for reward, _, outcome in best if not reaches(floor, reward)]
