"""What a score on some tasks says about others like them."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

_Z = statistics.NormalDist().inv_cdf(0.975)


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
