"""A batch's metrics. An episode's failure counts in every mean, and what was not measured is counted as missing."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agl_ray.traces.outcomes import step_total
from agl_ray.types.training import Group, Metrics, Outcome, differ, outcomes_of, scored

_MODES = ("train", "val", "test")
_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Score:
    """A mean reward, with the counts of rollouts that failed or are missing from it."""

    mean: float | None  # None if no rollout was measured
    failed: int
    missing: int  # lost to an infrastructure failure, or answered without the model
    is_upper_bound: bool  # its failures might have earned less than they count as

    def __str__(self) -> str:
        counts = [f"{count} {what}" for count, what in ((self.failed, "failed"), (self.missing, "missing")) if count]
        return f"{self.figure} ({', '.join(counts)})" if counts else self.figure

    @property
    def figure(self) -> str:
        if self.mean is None:
            return "not measured"
        return f"at most {self.mean:.3f}" if self.is_upper_bound else f"{self.mean:.3f}"


@dataclass(frozen=True)
class Floor:
    """What a failure counts as in a score."""

    reward: float
    is_known: bool  # or it is only the lowest reward so far

    @classmethod
    def of(
        cls, failure_reward: float | None, mode: str, steps: Sequence[Metrics], groups: Sequence[Group] = ()
    ) -> "Floor":
        """Unless the config says, it is 0, or the lowest reward of that mode so far if that is negative.

        An agent may scale its rewards for training, so a mode goes by the others only until it has a negative one.
        """
        if failure_reward is not None:
            return cls(failure_reward, is_known=True)
        now = [step_total(each) if each.reward is None else each.reward for each in outcomes_of(groups)]
        lowest = min([_lowest(steps, mode), *now]) or min(_lowest(steps, other) for other in _MODES)
        return cls(lowest, is_known=lowest == 0)


def _lowest(steps: Sequence[Metrics], mode: str) -> float:
    return min([0.0, *(step.get(f"{mode}/{key}", 0.0) for step in steps for key in ("reward_min", "failed_at_min"))])


def is_measured(outcome: Outcome) -> bool:
    """A reward that was earned without the model, as from a client's cache, says nothing about the model."""
    return outcome.ending != "lost" and (outcome.ending != "finished" or outcome.replies > 0)


def rewards_of(outcomes: Sequence[Outcome], floor: Floor) -> list[float]:
    """The rewards of the measured outcomes. Leaving failures out would reward an agent for crashing on hard tasks."""
    return [floor.reward if each.reward is None else each.reward for each in filter(is_measured, outcomes)]


def score_of(step: Metrics, mode: str, floor: Floor | None = None) -> Score | None:
    """None if the step has no such rollouts. Scores can be compared once their failures count as the same `floor`."""
    counts = "rollouts" if mode == "train" else mode
    if f"{counts}/failed" not in step:
        return None
    lost, missing = (int(step.get(f"{counts}/{key}", 0)) for key in ("lost", "missing"))
    failed, mean = int(step[f"{counts}/failed"]) - lost, step.get(f"{mode}/reward")
    is_upper_bound = bool(step.get(f"{mode}/reward_is_upper_bound"))
    if floor and mean is not None and f"{mode}/failure_reward" in step:
        share = failed / (step[f"{counts}/succeeded"] + step[f"{counts}/failed"] - missing)
        mean, is_upper_bound = mean + share * (floor.reward - step[f"{mode}/failure_reward"]), not floor.is_known
    return Score(mean, failed, missing, is_upper_bound)


def best_step(steps: Sequence[Metrics], floor: Floor) -> int | None:
    """The best validated step. Even a missing rollout counts as failed, so that losing the hard ones cannot win.

    Of equal scores, the one with fewer failures is better, and then the later one.
    """
    ranks = []
    for step in steps:
        if (score := score_of(step, "val", floor)) and score.mean is not None:
            share = score.missing / (step["val/succeeded"] + step["val/failed"])
            mean = score.mean + share * min(0.0, floor.reward - score.mean)
            ranks.append((round(mean, 9), -score.failed - score.missing, int(step["step"])))
    return max(ranks)[-1] if ranks else None


def train_metrics(groups: Sequence[Group], trained: Sequence[Group], floor: Floor) -> Metrics:
    """`trained` are the same groups, with the rewards that their failures are trained on."""
    outcomes = outcomes_of(groups)
    rewards = [[each.reward or 0.0 for each in scored(group)] for group in trained]
    means = [statistics.fmean(measured) for group in groups if (measured := rewards_of(group.outcomes, floor))]
    standard_error = {"train/reward_error": statistics.stdev(means) / len(means) ** 0.5} if len(means) > 1 else {}
    return {
        **_rewards("train", outcomes, floor),
        **standard_error,
        **_counts("rollouts", outcomes),
        "rollouts/without_calls": sum(outcome.reward is not None and not outcome.calls for outcome in outcomes),
        "groups/constant_reward": sum(bool(of_group) and not differ(of_group) for of_group in rewards),
        "rewards/unplaced": sum(outcome.unplaced_rewards for outcome in outcomes),
        "tokens/sampled": sum(outcome.sampled_tokens for outcome in outcomes),
        "calls/total": sum(outcome.calls for outcome in outcomes),
        "calls/excluded": sum(outcome.excluded_calls for outcome in outcomes),
        "calls/foreign": sum(outcome.external_calls for outcome in outcomes),
        "calls/truncated": sum(outcome.truncated_calls for outcome in outcomes),
        "calls/forked": sum(outcome.forked_calls for outcome in outcomes),
    }


def staleness_metrics(groups: Sequence[Group], step: int) -> Metrics:
    lags = [step - 1 - each.oldest_version for each in outcomes_of(groups) if each.oldest_version is not None]
    return {"staleness/mean": statistics.fmean(lags), "staleness/max": max(lags)} if lags else {}


def val_metrics(groups: Sequence[Group], floor: Floor, mode: str = "val") -> Metrics:
    outcomes = outcomes_of(groups)
    metrics = _rewards(mode, outcomes, floor) | _counts(mode, outcomes)
    if temperatures := [each.temperature for each in outcomes if each.temperature is not None]:
        metrics[f"{mode}/temperature"] = statistics.mode(temperatures)
    return metrics


def _rewards(mode: str, outcomes: Sequence[Outcome], floor: Floor) -> Metrics:
    if not (measured := list(filter(is_measured, outcomes))):
        return {}
    metrics = {f"{mode}/reward": statistics.fmean(rewards_of(measured, floor)), **_reward_components(mode, measured)}
    if earned := [outcome.reward for outcome in measured if outcome.reward is not None]:
        metrics[f"{mode}/reward_succeeded"] = statistics.fmean(earned)
        metrics |= {f"{mode}/reward_min": min(earned), f"{mode}/reward_max": max(earned)}
    if len(earned) < len(measured):
        metrics[f"{mode}/failure_reward"] = floor.reward
        metrics[f"{mode}/failed_at_min"] = min(step_total(each) for each in measured if each.reward is None)
        metrics[f"{mode}/reward_is_upper_bound"] = int(not floor.is_known)
    return metrics


def _reward_components(mode: str, outcomes: Sequence[Outcome]) -> Metrics:
    """Each named reward component: its mean over the rollouts that report it, and their share of all."""
    reported: dict[str, list[float]] = defaultdict(list)
    for outcome in outcomes:
        for name, value in outcome.parts.items():
            reported[name].append(value)
    means = {f"{mode}/parts/{name}": statistics.fmean(values) for name, values in reported.items()}
    return means | {f"{mode}/part_shares/{name}": len(values) / len(outcomes) for name, values in reported.items()}


def _counts(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    endings = Counter(outcome.ending for outcome in outcomes)
    return {
        f"{prefix}/succeeded": endings["finished"],
        f"{prefix}/failed": len(outcomes) - endings["finished"],
        f"{prefix}/lost": endings["lost"],
        f"{prefix}/missing": sum(not is_measured(outcome) for outcome in outcomes),
        f"{prefix}/retried": sum(outcome.attempts > 1 for outcome in outcomes),
    }


def interval(means: Sequence[float], bounded: bool = False) -> tuple[float, float] | None:
    """The 95% interval of the mean, from each task's own mean: tries at one task are not independent.

    Wilson's if every task scored 0 or 1, since it holds up near either end, and otherwise Student's. None for one task.
    `bounded` rewards lie between 0 and 1, and so does their interval.
    """
    count, mean = len(means), statistics.fmean(means)
    if count < 2:
        return None
    if set(means) <= {0, 1}:
        centre, spread = mean + _Z**2 / (2 * count), _Z * math.sqrt(mean * (1 - mean) / count + (_Z / count / 2) ** 2)
        scale = 1 + _Z**2 / count
        return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
    spread = _student(count - 1) * statistics.stdev(means) / math.sqrt(count)
    return (max(0.0, mean - spread), min(1.0, mean + spread)) if bounded else (mean - spread, mean + spread)


def _student(freedom: int) -> float:
    """The 97.5% point. With t = sqrt(freedom) tan(angle), the density of the angle is cos^(freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def pass_at(k: int, tries: int, passes: int) -> float:
    """The chance that any of k tries passes, without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(tries - passes, k) / math.comb(tries, k)
