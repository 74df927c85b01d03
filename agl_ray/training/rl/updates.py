"""Splits a step into optimiser updates, and gives each token its weight in the loss."""

import random
from collections.abc import Sequence

from agl_ray.types.training import Advantages, Credit, Metrics

Update = dict[str, Credit]  # by rollout id


def weigh(advantages: Advantages, aggregation: str = "rollout_mean", max_tokens: int = 1) -> Update:
    """Weighs each rollout's tokens, also at zero advantage. `max_tokens` is the length of `fixed_length`."""
    rollouts, tokens = len(advantages), sum(outcome.sampled_tokens for outcome in advantages)

    def divisor(own_tokens: int) -> int:
        return {
            "rollout_mean": own_tokens * rollouts,
            "token_mean": tokens,
            "rollout_sum": rollouts,
            "token_sum": 1,
            "fixed_length": max_tokens * rollouts,
        }[aggregation]

    return {
        outcome.rollout_id: Credit(advantage, weight=1 / divisor(outcome.sampled_tokens))
        for outcome, advantage in advantages.items()
    }


def plan_updates(
    advantages: Advantages, aggregation: str, mini_batches: int, epochs: int, max_tokens: int = 1
) -> list[Update]:
    """A step's updates, at least one. Neighbouring rollouts stay together, so that a group keeps its shared prefix."""
    outcomes, parts = list(advantages), max(1, min(mini_batches, len(advantages)))
    cuts = [outcomes[len(outcomes) * part // parts : len(outcomes) * (part + 1) // parts] for part in range(parts)]
    updates = [weigh({outcome: advantages[outcome] for outcome in cut}, aggregation, max_tokens) for cut in cuts]
    return [each for epoch in range(epochs) for each in random.Random(epoch).sample(updates, parts)]


def advantages_in(updates: Sequence[Update], is_per_token: bool) -> dict[str, list[float]]:
    """Each rollout's advantages: one for all its calls, or one each. Empty if the learner makes them token by token."""
    given = {name: credit.advantage for update in updates for name, credit in update.items()}
    if is_per_token:
        return {name: [] for name in given}
    return {name: list(each) if isinstance(each, tuple) else [each] for name, each in given.items()}


def combine_metrics(each: Sequence[Metrics]) -> Metrics:
    """Sums the counts and averages the rest. Only the first update has the sampler's weights, so its gap is kept."""
    combined: Metrics = {}
    for key in dict.fromkeys(key for metrics in each for key in metrics):
        values = [metrics[key] for metrics in each if key in metrics]
        if key == "policy/logprob_gap":
            combined[key] = values[0]
        elif key.startswith("tokens/") or key in ("train/updated", "train/nonfinite_gradient"):
            combined[key] = sum(values)
        else:
            combined[key] = sum(values) / len(values)
    return combined
