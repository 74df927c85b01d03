"""A batch's metrics. An episode's failure counts in every mean, and what was not measured is counted as missing."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from agl_ray.runs.intervals import Difference, Interval, interval, standard_error, task_weights
from agl_ray.traces.outcomes import step_total, without_need_of_rewards
from agl_ray.types.training import Group, Metrics, Outcome, differ, outcomes_of, scored

_MODES = ("train", "val", "test")
_COUNTS = ("succeeded", "failed", "lost", "missing", "retried")


@dataclass(frozen=True)
class Score:
    """A mean reward, with the counts of rollouts that failed or are missing from it."""

    mean: float | None  # None if no rollout was measured
    failed: int
    missing: int  # lost to an infrastructure failure, or answered without the model
    is_upper_bound: bool  # its failures might have earned less than they count as
    interval: Interval | None = None  # of a validation with two tasks or more

    def __str__(self) -> str:
        counts = [f"{count} {what}" for count, what in ((self.failed, "failed"), (self.missing, "missing")) if count]
        return f"{self.figure} ({', '.join(counts)})" if counts else self.figure

    @property
    def is_empty(self) -> bool:
        """No rollout gave a reward, and none had to."""
        return self.mean is None and not (self.failed or self.missing)

    @property
    def with_interval(self) -> str:
        return "{} [{:.3f}, {:.3f}]".format(self, *self.interval) if self.interval else str(self)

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
    is_upper_bound, shift = bool(step.get(f"{mode}/reward_is_upper_bound")), 0.0
    if floor and mean is not None and f"{mode}/failure_reward" in step:
        share = failed / (step[f"{counts}/succeeded"] + step[f"{counts}/failed"] - missing)
        shift = step.get(f"{mode}/failed_share", share) * (floor.reward - step[f"{mode}/failure_reward"])
        mean, is_upper_bound = mean + shift, not floor.is_known
    return Score(mean, failed, missing, is_upper_bound, _interval_in(step, f"{mode}/reward", shift))


def change_of(step: Metrics, mode: str = "val") -> Difference | None:
    """Since the first validation that was measured in the same way."""
    key = f"{mode}/change"
    return Difference(step[key], _interval_in(step, key)) if key in step else None


def with_interval(key: str, value: float, within: Interval | None) -> Metrics:
    return {key: value} | ({f"{key}_low": within[0], f"{key}_high": within[1]} if within else {})


def _interval_in(step: Metrics, key: str, shift: float = 0.0) -> Interval | None:
    return (step[f"{key}_low"] + shift, step[f"{key}_high"] + shift) if f"{key}_low" in step else None


def sources_in(steps: Sequence[Metrics], mode: str) -> list[str]:
    """The names of the sources that have scores."""
    return sorted({key.split("/")[2] for step in steps for key in step if key.startswith(f"{mode}/sources/")})


def of_source(step: Metrics, source: str) -> Metrics:
    """The step's metrics of one source, under the keys that a run of that source alone would have."""
    own = Metrics(step=step["step"])
    for key, value in step.items():
        mode, found, name = key.partition(f"/sources/{source}/")
        if found and mode in _MODES:
            own[f"{'rollouts' if mode == 'train' and name in _COUNTS else mode}/{name}"] = value
    return own


def by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    names = sorted({group.source for group in groups if group.source})
    return {name: [group for group in groups if group.source == name] for name in names}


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


def train_metrics(
    groups: Sequence[Group], trained: Sequence[Group], floor: Floor, needs_rewards: bool = True
) -> Metrics:
    """`trained` are the same groups, with the rewards that their failures are trained on.

    Where no rewards are needed, a rollout without one counts as finished, but is part of no score.
    """

    def score(prefix: str, own: Sequence[Group]) -> Metrics:
        return _train_score(prefix, own if needs_rewards else _with_a_score(own), floor)

    def counted(own: Sequence[Group]) -> list[Outcome]:
        return outcomes_of(own if needs_rewards else without_need_of_rewards(own))

    outcomes = counted(groups)
    rewards = [[each.reward or 0.0 for each in scored(group)] for group in trained]
    pairs = zip(outcomes, outcomes_of(trained), strict=True)
    costs = [before.reward - (after.reward or 0.0) for before, after in pairs if before.reward is not None]
    sources: Metrics = {}
    for name, own in by_source(groups).items():
        prefix = f"train/sources/{name}"
        sources |= score(prefix, own) | _counts(prefix, counted(own))
    return {
        **score("train", groups),
        **sources,
        **({"train/penalty": statistics.fmean(costs)} if any(costs) else {}),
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


def val_metrics(
    groups: Sequence[Group], floor: Floor, mode: str = "val", weights: Mapping[str, float] | None = None
) -> Metrics:
    """`weights` are those of the sources."""
    metrics = _val_score(mode, groups, floor, weights or {})
    for name, own in by_source(groups).items():
        metrics |= _val_score(f"{mode}/sources/{name}", own, floor, {})
    if temperatures := [each.temperature for each in outcomes_of(groups) if each.temperature is not None]:
        metrics[f"{mode}/temperature"] = statistics.mode(temperatures)
    return metrics


def measured_groups(groups: Sequence[Group]) -> list[Group]:
    """Each without its missing rollouts, and none that has only those."""
    kept = (replace(group, outcomes=list(filter(is_measured, group.outcomes))) for group in groups)
    return [group for group in kept if group.outcomes]


def _with_a_score(groups: Sequence[Group]) -> list[Group]:
    """Without the rollouts that gave no reward. If the agent gives none, its failures alone make no score either."""
    endings = {each.ending for each in outcomes_of(groups)}
    if "no_reward" in endings and "finished" not in endings:
        return []
    return [
        replace(group, outcomes=[each for each in group.outcomes if each.ending != "no_reward"]) for group in groups
    ]


def _train_score(prefix: str, groups: Sequence[Group], floor: Floor) -> Metrics:
    means = [statistics.fmean(rewards_of(group.outcomes, floor)) for group in measured_groups(groups)]
    error = {f"{prefix}/reward_error": standard_error(means)} if len(means) > 1 else {}
    return _rewards(prefix, outcomes_of(groups), floor) | error


def _val_score(prefix: str, groups: Sequence[Group], floor: Floor, of_sources: Mapping[str, float]) -> Metrics:
    """The mean is over tasks, so a task counts no less for a try that is missing."""
    metrics = _rewards(prefix, outcomes_of(groups), floor) | _counts(prefix, outcomes_of(groups))
    if not (tasks := measured_groups(groups)):
        return metrics
    means = [statistics.fmean(rewards_of(task.outcomes, floor)) for task in tasks]
    weights = task_weights([task.source for task in tasks], of_sources)
    is_bounded = all(0 <= reward <= 1 for reward in rewards_of(outcomes_of(tasks), floor))
    metrics |= with_interval(f"{prefix}/reward", statistics.fmean(means, weights), interval(means, is_bounded, weights))
    if len(tasks) > 1:
        metrics[f"{prefix}/reward_error"] = standard_error(means, weights)
    if f"{prefix}/failure_reward" in metrics:
        failed = [statistics.fmean(each.reward is None for each in task.outcomes) for task in tasks]
        metrics[f"{prefix}/failed_share"] = statistics.fmean(failed, weights)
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
