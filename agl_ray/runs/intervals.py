"""95% intervals of a mean reward, and of the difference between two. Tasks are the unit: tries are not independent."""

import functools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agl_ray.types.training import differ

Interval = tuple[float, float]
_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Difference:
    """The mean change of the reward on the same tasks."""

    mean: float
    interval: Interval | None  # None for one task

    @property
    def verdict(self) -> Literal["better", "worse", "within noise"]:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "within noise"
        return "better" if self.mean > 0 else "worse"

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.mean:+.3f}, but one task cannot tell that from noise"
        verdict = self.verdict if self.verdict == "within noise" else "more than noise"
        return f"{self.mean:+.3f} (95% interval {self.interval[0]:+.3f} to {self.interval[1]:+.3f}), which is {verdict}"


def task_weights(sources: Sequence[str | None], weights: Mapping[str, float]) -> list[float]:
    """For tasks of these sources. A source's weight is shared among its tasks. Without any, each task has 1."""
    sizes = Counter(sources)
    return [weights.get(source or "", 1) / sizes[source] if weights else 1.0 for source in sources]


def standard_error(means: Sequence[float], weights: Sequence[float] | None = None) -> float:
    """Of the mean of two or more tasks."""
    shares = np.ones(len(means)) if weights is None else np.array(weights)
    shares = shares / shares.sum()
    deviations = np.array(means) - shares @ np.array(means)
    return math.sqrt(np.sum((shares * deviations) ** 2 / (1 - shares).clip(1e-12)))


def interval(means: Sequence[float], bounded: bool = False, weights: Sequence[float] | None = None) -> Interval | None:
    """Of the mean of the tasks' own means. None for one task. `bounded` rewards lie between 0 and 1.

    Wilson's if every task scored 0 or 1, and otherwise Student's. That is too short on the far side of a lopsided mean,
    so it is widened to Wilson's: between the lowest and the highest task, and between the bounds.
    """
    if len(means) < 2:
        return None
    mean, count = statistics.fmean(means, weights), _effective_count(weights or [1] * len(means))
    if set(means) <= {0, 1}:
        return _wilson(mean, count)
    if not differ(means):  # as large a share of other tasks as Wilson's allows might score otherwise
        unseen, reach = _wilson(0, count)[1], max(1.0, abs(mean))
        return (
            (mean * (1 - unseen), mean + unseen * (1 - mean))
            if bounded
            else (mean - unseen * reach, mean + unseen * reach)
        )
    error = standard_error(means, weights)
    ends = [*_student(mean, error, count), *_wilson_between(min(means), max(means), mean, error)]
    low, *_, high = sorted([*ends, *(_wilson_between(0, 1, mean, error) if bounded else ())])
    return (max(0.0, low), min(1.0, high)) if bounded else (low, high)


def paired_difference(
    before: Sequence[float], after: Sequence[float], weights: Sequence[float] | None = None
) -> Difference:
    """`after` less `before`, task by task, with Student's interval.

    Rewards that come in whole steps can leave few tasks changed, or all by the same amount, and that interval far too
    short. So made-up tasks are then added, as Agresti and Min (2005) do: half a task that gains a step, half a task
    that loses one, and one that stays.
    """
    changes = [new - old for old, new in zip(before, after, strict=True)]
    weights = list(weights or [1.0] * len(changes))
    mean = statistics.fmean(changes, weights)
    if len(changes) < 2:
        return Difference(mean, None)
    count = _effective_count(weights)
    if (step := _reward_step([*before, *after], changes)) is None:
        return Difference(mean, _student(mean, standard_error(changes, weights), count))
    centre = count * mean / (count + 2)
    squares = count * statistics.fmean([change**2 for change in changes], weights) + step**2
    low, high = _student(centre, math.sqrt((squares / (count + 2) - centre**2) / (count + 2)), count + 2)
    is_bounded = all(0 <= reward <= 1 for reward in (*before, *after))
    low, high = (max(-1.0, low), min(1.0, high)) if is_bounded else (low, high)
    return Difference(mean, (min(low, mean), max(high, mean)))


def _reward_step(rewards: Sequence[float], changes: Sequence[float]) -> float | None:
    """The size of a step, if two changes are equal, or if the rewards fall into two clusters."""
    gap = float(np.diff(sorted(rewards)).max())
    has_ties = len(set(np.round(changes, 9))) < len(changes)
    if not has_ties and gap <= (max(rewards) - min(rewards)) / 2:
        return None
    return max(gap, *map(abs, changes)) or 1.0


def pass_at(k: int, tries: int, passes: int) -> float:
    """The chance that any of k tries passes, without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(tries - passes, k) / math.comb(tries, k)


def _effective_count(weights: Sequence[float]) -> float:
    """As many tasks of equal weight would be as informative (Kish)."""
    return math.fsum(weights) ** 2 / math.fsum(weight**2 for weight in weights)


def _wilson(mean: float, count: float) -> Interval:
    centre, scale = mean + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(max(0.0, mean * (1 - mean)) / count + (_Z / count / 2) ** 2)
    return max(0.0, min(mean, (centre - spread) / scale)), min(1.0, max(mean, (centre + spread) / scale))


def _wilson_between(least: float, most: float, mean: float, error: float) -> Interval:
    """For as many scores of only `least` and `most` as would have this mean and standard error."""
    span = most - least
    share = min(max((mean - least) / span, 1e-12), 1 - 1e-12)
    low, high = _wilson(share, share * (1 - share) / (error / span) ** 2)
    return least + span * low, least + span * high


def _student(mean: float, error: float, count: float) -> Interval:
    spread = students_point(max(1, round(count) - 1)) * error
    return mean - spread, mean + spread


@functools.cache
def students_point(freedom: int) -> float:
    """The 97.5% point. With t = sqrt(freedom) tan(angle), the density of the angle is cos^(freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
