"""The episodes that swarm clients run, as the store and the loop see them."""

from dataclasses import dataclass
from typing import Literal

Until = Literal["tasks", "episodes", "non_dummy_tasks"]


@dataclass(frozen=True)
class TaskEpisodes:
    """The episodes of one task that can be trained on: they finished or failed, after a call."""

    count: int
    lowest_reward: float
    highest_reward: float


@dataclass(frozen=True)
class EpisodePool:
    """The episodes that no step has taken yet."""

    version: int  # of the weights being served
    learning: bool  # a batch has been taken, and its weights are not out yet
    open: int
    tasks: list[TaskEpisodes]
    unusable: int  # training episodes that ended without a reward or without a call
    evaluated: int
    since_last_end_s: float

    @property
    def waiting(self) -> int:
        return sum(task.count for task in self.tasks)

    @property
    def quiet_s(self) -> float:
        return 0 if self.open else self.since_last_end_s


@dataclass(frozen=True)
class EndedEpisode:
    """A training episode that is over, and waits for a step."""

    rollout_id: str
    task_id: str | None  # None if it expired or was aborted
    usable: bool
    waited: bool  # a step has already passed it over


@dataclass(frozen=True)
class OpenEpisode:
    """An episode that a client is running."""

    rollout_id: str
    attempt_id: str
    idle_s: float  # it expires after so long without a call
