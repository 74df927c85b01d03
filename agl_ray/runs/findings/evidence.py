"""The evidence that findings are drawn from, and the trend of the reward in it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from agl_ray.config import Config
from agl_ray.runs.scores import of_source
from agl_ray.traces.outcomes import with_failure_rewards
from agl_ray.types.training import AlgorithmTraits, Group, Metrics, Outcome, differ, scored
from agl_ray.utils.logs import last_line

RECENT_ROLLOUTS = 256
RECENT_STEPS = 5
_PATIENCE = 3  # steps
_ROUNDING = 1e-9
_NEARER_TO_TEACHER = 0.8  # the KL in the run's second half, over that in its first
_SOLVED_SHARE = 0.8  # of the way from the first step's reward to the best that any rollout has earned


@dataclass(frozen=True)
class Finding:
    """One reason why a run is not learning, or is slow."""

    code: str = field(default="", kw_only=True)  # the name of the rule that found it
    evidence: str
    cure: str  # the suggested fix, under its name in the JSON
    rollout_id: str | None = None  # one to look at
    error: str | None = None  # of that rollout
    source: str | None = None  # if it is about the tasks of one source alone

    @property
    def message(self) -> str:
        quoted = f" One ended with: {last_line(self.error)[:300]}\n" if self.error else " "
        return f"{self.evidence}{quoted}{self.cure}"


@dataclass(frozen=True)
class Evidence:
    """A run's metrics and newest rollouts, as the rules read them."""

    config: Config
    steps: Sequence[Metrics]
    groups: Sequence[Group]  # the newest, oldest first
    ended: bool  # no more steps are coming
    training: bool = True  # otherwise the groups are a validation's
    traits: AlgorithmTraits = field(default_factory=AlgorithmTraits)

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """The outcomes of all groups, newest first."""
        return [outcome for group in reversed(self.groups) for outcome in group.outcomes]

    @cached_property
    def scored(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.reward is not None and outcome.calls]

    def of_source(self, name: str) -> "Evidence":
        steps = [of_source(step, name) for step in self.steps]
        return replace(self, steps=steps, groups=[group for group in self.groups if group.source == name])

    def series(self, key: str) -> list[float]:
        return [step[key] for step in self.steps if key in step]

    def recent(self, key: str) -> list[float]:
        return self.series(key)[-RECENT_STEPS:]

    @property
    def steps_trained(self) -> int:
        """A student's steps may have rollouts, but no reward."""
        return sum("train/reward" in step or "rollouts/succeeded" in step for step in self.steps)

    def has_lasted(self, steps: int = _PATIENCE) -> bool:
        """Whether enough steps have gone by to tell a fault from a slow start, or all that there will be."""
        return self.ended or self.steps_trained >= min(steps, self.config.train.steps)

    @cached_property
    def constant_share(self) -> float:
        """The share of groups whose rewards are all equal. A critic or imitation compares across tasks too."""
        groups = with_failure_rewards(self.groups, self.config.rollout.failure_reward)
        rewards = [[each.reward or 0.0 for each in scored(group)] for group in groups]
        if not self.traits.compares_within_groups:
            rewards = [[reward for of_group in rewards for reward in of_group]]
        compared = [not differ(of_group) for of_group in rewards if len(of_group) > 1]
        return statistics.fmean(compared) if compared else 0.0

    def change(self, earlier: slice, later: slice) -> tuple[float, float]:
        """The change of the mean training reward between two spans of steps, and its standard error."""
        steps = [step for step in self.steps if "train/reward" in step]
        spans = steps[earlier], steps[later]
        before, after = (statistics.fmean(step["train/reward"] for step in span) for span in spans)
        usual = 0.0
        # A step of one task has no error of its own. Its differences from its neighbours stand in.
        if self.config.train.batch_size == 1 and len(steps) > 2:
            usual = statistics.median(abs(b["train/reward"] - a["train/reward"]) for a, b in pairwise(steps))
        squares = (sum(step.get("train/reward_error", usual) ** 2 for step in span) / len(span) ** 2 for span in spans)
        return after - before, math.sqrt(sum(squares))

    @cached_property
    def has_risen(self) -> bool:
        """Whether the reward rose from the first steps to the last by more than chance."""
        half = len(self.series("train/reward")) // 2
        changes = (self.change(slice(width), slice(-width, None)) for width in {1, math.ceil(half / 2), half} if half)
        return any(gain > 2 * error + _ROUNDING for gain, error in changes)

    @cached_property
    def is_solved(self) -> bool:
        """Whether the reward is near its best. A constant reward is not, since nothing says that it could be lower."""
        if not (means := self.series("train/reward")):
            return False
        best = max([*means, *self.series("train/reward_max")])
        # A model may be good from its first step. It then counts as having begun half way from 0.
        missed = any(not math.isclose(low, best) for low in self.series("train/reward_min"))
        start = min(means[0], best / 2) if missed and best > 0 else means[0]
        if math.isclose(start, best) or (best <= 0 and not self.has_risen):
            return False
        return max(means[-2:]) >= start + _SOLVED_SHARE * (best - start)

    @property
    def is_fp32(self) -> bool:
        return self.config.model.precision == "fp32" or self.series("learner/bits")[-1:] == [32]

    @property
    def shows_progress(self) -> bool:
        """Whether the training reward would rise in a good run. It does not if its tasks or its scale keep changing."""
        config = self.config
        return not (config.train.curriculum or config.algorithm.group_reward) and self.traits.needs_rewards

    @property
    def nears_teacher(self) -> bool:
        divergences = self.series("teacher/kl")
        half = len(divergences) // 2
        return half > 0 and sum(divergences[-half:]) < _NEARER_TO_TEACHER * sum(divergences[:half])

    @property
    def is_learning(self) -> bool:
        if self.is_solved or self.has_risen:
            return True
        if not self.traits.needs_rewards and self.nears_teacher:
            return True
        return not self.shows_progress and self.recent("val/change_low")[-1:] > [0]
