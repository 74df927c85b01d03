"""From rewards to advantages: by comparing the rollouts of a group, or token by token with a critic."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agl_ray.training.rl.samples import Floats, Sample
from agl_ray.types.training import INTRINSIC, Advantages, Metrics, Outcome, differ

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
    if _are_alike(rollouts) or not differ([score for scores in rollouts for score in scores]):
        return [[0.0] * len(scores) for scores in rollouts]
    means = list(map(statistics.mean, rollouts))
    mean = statistics.mean(means)
    squares = math.fsum(statistics.fmean((score - mean) ** 2 for score in scores) for scores in rollouts)
    scale = math.sqrt(squares / (count - 1)) + _STD_FLOOR if divide_by_std else 1
    baselines = [mean + (mean - own) / (count - 1) if leave_one_out else mean for own in means]
    return [[(score - base) / scale for score in scores] for scores, base in zip(rollouts, baselines, strict=True)]


def _are_alike(rollouts: Sequence[Sequence[float]]) -> bool:
    """Call by call, although the calls of each rollout may differ from one another."""
    return len(set(map(len, rollouts))) < 2 and not any(map(differ, zip(*rollouts, strict=True)))


def grpo_advantages(
    outcomes: Sequence[Outcome], divide_by_std: bool = True, leave_one_out: bool = False, intrinsic_coef: float = 1.0
) -> Advantages:
    """The advantages within one group. A call scores its rollout's reward, plus its own intrinsic reward."""
    scores = []
    for outcome in outcomes:
        extras = bonuses(outcome, intrinsic_coef)
        if not any(extras):  # one score then serves all its calls
            extras = [0.0]
        scores.append([(outcome.reward or 0) + extra for extra in extras])
    found = group_advantages(scores, divide_by_std, leave_one_out)
    return {each: own[0] if len(own) == 1 else tuple(own) for each, own in zip(outcomes, found, strict=True)}


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimation, over one rollout's tokens. The value after the last token is 0."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, later = [], 0.0
    for error in reversed(errors.tolist()):
        later = error + gamma * lam * later
        advantages.append(later)
    return np.array(advantages[::-1], np.float32)


def with_advantages(
    samples: Sequence[Sample], values: Sequence[Floats], penalties: Sequence[Floats], gamma: float, lam: float
) -> tuple[list[Sample], Metrics]:
    """Gives the samples per-token advantages, whitened over all tokens, and returns for the critic.

    Each sample comes with its call's reward as `advantage`, and a rollout's calls come in order. A rollout's replies
    are joined, so the tokens between them are neither discounted nor given a value.
    """
    rollouts: dict[str, list[int]] = defaultdict(list)
    rewards = [-penalty for penalty in penalties]
    for index, sample in enumerate(samples):
        rollouts[sample.rollout_id].append(index)
        rewards[index][-1] += sample.advantage
    found: dict[int, Floats] = {}
    for indices in rollouts.values():
        earned, expected = (np.concatenate([each[index] for index in indices]) for each in (rewards, values))
        whole = gae(earned, expected, gamma, lam)
        found |= zip(indices, np.split(whole, np.cumsum([len(values[index]) for index in indices])[:-1]), strict=True)
    advantages = [found[index] for index in range(len(samples))]
    errors, predicted = np.concatenate(advantages).astype(np.float64), np.concatenate(values)
    mean, scale = float(errors.mean()), float(np.sqrt(errors.var(ddof=min(1, len(errors) - 1)) + 1e-8))
    metrics = {"critic/value": float(predicted.mean())}
    if (spread := (errors + predicted).var()) > 1e-10:
        metrics["critic/explained_variance"] = float(1 - errors.var() / spread)
    return [
        replace(sample, advantage=(own - mean) / scale, old_values=value, returns=own + value)
        for sample, own, value in zip(samples, advantages, values, strict=True)
    ], metrics
