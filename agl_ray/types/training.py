"""The records of training: how rollouts ended, their groups, and the credit that they get."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from agl_ray.types.calls import Call
from agl_ray.types.statuses import Ending, RolloutStatus

Metrics = dict[str, float]
INTRINSIC = "intrinsic_reward"  # the part of a reward that is trained on, but is no part of any score


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The calls to train on, of the attempt that counted."""

    rollout_id: str
    calls: list[Call]


@dataclass(frozen=True)
class Turn:
    """A call that is trained on, without its tokens."""

    sequence_id: int
    reward: float | None  # its own
    parts: dict[str, float]  # the named parts of that reward
    observation: str  # what the agent saw before it


@dataclass(frozen=True)
class Tips:
    """What an episode leaves for EMPO2's memory."""

    bucket: str
    entries: list[tuple[str, str]]  # the situation in which a tip applies, and the tip


@dataclass(frozen=True)
class Outcome:
    """How a rollout ended, without its tokens."""

    rollout_id: str
    status: RolloutStatus
    ending: Ending
    reward: float | None  # None unless it finished. For training, a failed episode is given one
    error: str | None  # why it did not finish
    attempts: int
    replies: int  # that it got from the model being scored, whether they are trained on or not
    rewards_emitted: int
    summed_reward: float  # over its calls, of the last reward that followed each
    calls: int  # to train on, as are the counts of tokens
    excluded_calls: int  # of another agent, or of a judge
    external_calls: int  # to another model, so that there are no token ids
    truncated_calls: int
    forked_calls: int
    prompt_tokens: int
    sampled_tokens: int
    oldest_version: int | None = None  # of the weights that sampled its calls
    turns: list[Turn] = field(default_factory=list, hash=False)
    closing_reward: float = 0.0  # what `reward` adds to the rewards of its turns
    unplaced_rewards: int = 0  # they belong to no call that is trained on
    tips: Tips | None = field(default=None, hash=False)
    too_long: bool = False  # a prompt of its last attempt did not fit the context
    parts: dict[str, float] = field(default_factory=dict, hash=False)  # of its rewards, each summed over its calls
    temperature: float | None = None  # of its last call to train on


@dataclass(frozen=True)
class Group:
    """The rollouts of one task in one step."""

    group_id: str
    outcomes: list[Outcome]
    queued_for: int = 0  # the step whose task it has. With staleness, another may train on it


@dataclass(frozen=True)
class Taking:
    """How far a step is in getting its groups."""

    taken: bool
    finished: int  # groups that wait for a step
    stale: int  # groups that this step has dropped
    to_queue: list[int]  # the steps, as far ahead as is allowed, of which a task has no group


@dataclass(frozen=True)
class DataPosition:
    """How the tasks trained up to a step differ from those queued for it and the earlier ones, as (step, position)."""

    behind: list[tuple[int, int]]  # not trained yet
    ahead: list[tuple[int, int]]  # trained already


@dataclass(frozen=True)
class Credit:
    """What each sampled token of one rollout adds to the loss."""

    advantage: float | tuple[float, ...]  # for all its calls, or for each. A critic gets their rewards here
    weight: float


def scored(group: Group) -> list[Outcome]:
    """The rollouts that made a call and have a reward. Failed episodes get theirs from `with_failure_rewards`."""
    return [each for each in group.outcomes if each.calls and each.reward is not None]


def differ(rewards: Collection[float]) -> bool:
    """By more than the order of a sum can explain."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def reaches(reward: float, goal: float) -> bool:
    return reward >= goal or not differ([reward, goal])
