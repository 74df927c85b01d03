"""The learning rate of each step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the learner runs without pydantic
    from agl_ray.config.schema import TrainConfig


def learning_rate(train: TrainConfig, step: int) -> float:
    """Steps count from 1. A rate of 0 would waste a batch, so a decay ends one step after the last."""
    assert train.lr is not None, "a launch sets it"
    peak = max(train.warmup_steps, 1)
    if step <= peak:
        return train.lr * step / peak
    if train.lr_schedule == "constant":
        return train.lr
    progress = (step - peak) / (train.steps + 1 - peak)
    share = 1 - progress if train.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * share)
