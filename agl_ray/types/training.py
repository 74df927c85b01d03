"""The records of training: how rollouts ended, their groups, a swarm's episodes, and the credit that they get."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from agl_ray.types.calls import Call
from agl_ray.types.statuses import Ending, RolloutStatus

Metrics = dict[str, float]
INTRINSIC = "intrinsic_reward"  # the part of a reward that is trained on, but is no part of any score


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The calls to train on, of the attempt that counted. Its size grows with its tokens, and not with turns squared.

    `prefixes` has an entry (earlier, length) for each call whose prompt begins with the first `length` ids of the
    prompt and output of `calls[earlier]`. That call's `prompt_ids` are then only the rest.
    """

    rollout_id: str
    calls: list[Call]
    prefixes: dict[int, tuple[int, int]] = field(default_factory=dict)
    images: dict[int, str] = field(default_factory=dict)  # the data URL of each image's id in the prompts


@dataclass(frozen=True)
class Turn:
    """A call that is trained on, without its tokens."""

    sequence_id: int
    reward: float | None  # its own
    parts: dict[str, float]  # the named parts of that reward
    observation: str  # what the agent saw before it


@dataclass(frozen=True)
class Outcome:
    """How a rollout ended, without its tokens. This is what an algorithm sees of it."""

    rollout_id: str
    status: RolloutStatus
    ending: Ending
    reward: float | None  # its total. None unless it finished, but training gives a failed rollout one
    error: str | None  # why it did not finish
    attempts: int
    replies: int  # from the model being scored, whether they are trained on or not
    rewards_emitted: int
    summed_reward: float  # over its calls, of the last reward that followed each

    # Counts of calls and tokens. But for the second and third, they cover only the calls that are trained on.
    calls: int
    excluded_calls: int  # made by another agent, or by a judge
    external_calls: int  # made to another model, so there are no token ids
    truncated_calls: int
    forked_calls: int
    prompt_tokens: int
    sampled_tokens: int
    oldest_version: int | None = None  # of the weights that sampled its calls
    temperature: float | None = None  # of its last call
    too_long: bool = False  # a prompt of its last attempt did not fit the context

    # Where its rewards fall.
    turns: list[Turn] = field(default_factory=list, hash=False)
    closing_reward: float = 0.0  # what `reward` adds to the rewards of its turns
    unplaced_rewards: int = 0  # those that belong to no call that is trained on
    parts: dict[str, float] = field(default_factory=dict, hash=False)  # named reward parts, summed over its calls
    attachments: dict[str, str] = field(default_factory=dict, hash=False)  # its annotations whose keys begin `agl.`


Advantages = dict[Outcome, float | tuple[float, ...]]  # for all the calls of a rollout, or for each


@dataclass(frozen=True)
class Group:
    """The rollouts of one task in one step."""

    group_id: str
    outcomes: list[Outcome]
    queued_for: int = 0  # the step whose task it has. With staleness, another may train on it
    is_demonstration: bool = False  # it was given, and not sampled
    source: str | None = None  # of its task, if the run names sources
    task_index: int | None = None  # that task's place in its source


@dataclass(frozen=True)
class Judgement:
    """What a group reward made of a group: a score and a reason by rollout id, or else why it has none."""

    scores: dict[str, float] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class WaitingGroup:
    """A training group that is queued, running or finished, and that no step has taken yet."""

    group_id: str
    queued_for: int
    version: int | None  # of the weights that sampled its oldest call. None before its first
    is_finished: bool
    has_success: bool
    is_resampled: bool  # an earlier group for its task was dropped as stale


@dataclass(frozen=True)
class GroupBuffer:
    """A run's training groups, as one step finds them."""

    is_taken: bool  # the step has its batch
    waiting: list[WaitingGroup]  # in the order of their tasks
    dropped: int  # groups that this step has dropped as stale
    queued: dict[int, int]  # for this step and later ones: how many of its tasks have a group
    owed: list[int]  # the steps that have a discarded group which is not replaced yet


@dataclass(frozen=True)
class AlgorithmTraits:
    """What warnings and findings need to know about an algorithm. The run folder records it."""

    uses_step_rewards: bool = False  # it matters to the algorithm which call earned a reward
    compares_within_groups: bool = True  # otherwise it compares rollouts of different tasks too
    imitates: bool = False  # it trains on chosen replies with cross-entropy
    needs_rewards: bool = True  # otherwise it learns whatever they are, and from a rollout that has none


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
    hint: tuple[int, ...] = ()  # tokens that a teacher sees before each of its prompts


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


def scored(group: Group) -> list[Outcome]:
    """The rollouts that made a call and have a reward. Failed episodes get theirs from `with_failure_rewards`."""
    return [each for each in group.outcomes if each.calls and each.reward is not None]


def differ(rewards: Collection[float]) -> bool:
    """By more than the order of a sum can explain."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def reaches(reward: float, goal: float) -> bool:
    return reward >= goal or not differ([reward, goal])


def outcomes_of(groups: Sequence[Group]) -> list[Outcome]:
    return [outcome for group in groups for outcome in group.outcomes]
