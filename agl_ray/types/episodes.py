"""The episodes that swarm clients run, as the store and the loop see them."""

from dataclasses import dataclass
from typing import Literal

Until = Literal["tasks", "episodes", "non_dummy_tasks"]


@dataclass(frozen=True)
class BatchRule:
    """When a step has enough episodes, and when no more may begin."""

    batch_size: int
    group_size: int
    until: Until
    max_open: int
    quiet_s: float
    last_step: int


@dataclass(frozen=True)
class Pool:
    """The episodes that no step has taken yet."""

    version: int  # of the weights being served
    learning: bool  # a batch has been taken, and its weights are not out yet
    full: str | None  # why a batch is ready: "complete", "overflow" or "quiet"
    open: int
    waiting: int  # training episodes that finished or failed, after a call
    groups: int  # whole ones, among those
    unusable: int  # training episodes that ended without a reward or without a call
    evaluated: int
    quiet_s: float  # since the last episode ended, if none is open


@dataclass(frozen=True)
class OpenEpisode:
    rollout_id: str
    attempt_id: str
    idle_s: float  # after which it expires
