"""Generalised advantage estimation, over the sampled tokens of whole rollouts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agl_ray.training.rl.packs import Floats, Sample
from agl_ray.types.training import Metrics


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """The advantage of each token of one rollout. The value after the last token is 0."""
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
