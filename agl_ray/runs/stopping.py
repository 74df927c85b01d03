"""Early stopping. It is decided from the logged steps alone, so a resumed run decides the same."""

from collections.abc import Sequence

from agl_ray.config.schema import TrainConfig
from agl_ray.runs.history import History
from agl_ray.types.training import Metrics, reaches


def why_stop(train: TrainConfig, history: History, steps: Sequence[Metrics]) -> str | None:
    """Why the newest of `steps` is the last, although `train.steps` has more. None if the run goes on."""
    if not steps or "val/reward" not in steps[-1] or (newest := int(steps[-1]["step"])) >= train.steps:
        return None
    if history.comparable_since > newest:  # the next validation will be measured differently
        return None
    validated = history.scores_of(history.comparable_with(newest, steps), "val")
    means = {step: score.mean for step, score in validated.items() if score.mean is not None}
    if train.target_reward is not None and reaches(means[newest], train.target_reward):
        return f"the validation reward has reached train.target_reward={train.target_reward:g}"
    best = max(means, key=lambda step: (round(means[step], 9), -step))
    if train.patience and (since := sum(step > best for step in means)) >= train.patience:
        return (
            f"no validation in the last {since} has beaten that of step {best}, and train.patience is {train.patience}"
        )
    return None
