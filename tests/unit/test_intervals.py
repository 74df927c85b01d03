"""The statistics of a score and of a comparison, against tables and by simulation."""

import itertools
import statistics

import numpy as np
import pytest
from hypothesis import given, strategies as st

from agl_ray.runs.intervals import interval, paired_difference, pass_at, task_weights

TRIALS = 1500  # a rate of 95% is then measured to within 1.7%, at three standard errors


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(tries, data):
    k = data.draw(st.integers(1, len(tries)))
    expected = statistics.fmean(map(any, itertools.combinations(tries, k)))
    assert pass_at(k, len(tries), sum(tries)) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "point"), [(2, 12.7062), (3, 4.3027), (11, 2.2281), (101, 1.9840), (10_001, 1.9602)])
def test_the_interval_has_the_width_that_tables_of_students_t_give(count, point):
    means = [place / count + 0.1 for place in range(count)]
    low, high = interval(means)
    assert (high - low) / 2 == pytest.approx(point * statistics.stdev(means) / count**0.5, rel=1e-4)


def test_passes_and_failures_get_wilsons_interval():
    assert interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, table I
    assert interval([0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert interval([0.5]) is None
    assert interval([1, 1, 0.5], bounded=True)[1] == 1 < interval([1, 1, 0.5])[1]


def tried(random, chances, tries):
    return (random.binomial(tries, chances) / tries).tolist()


def passing(tasks, tries, before, after):
    """Tasks of differing difficulty. Their chance to pass averages `before`, and in B `after`."""

    def draw(random):
        chances = random.beta(2 * before, 2 * (1 - before), tasks)
        better = chances + (1 - chances) * (after - before) / (1 - before)
        return tried(random, chances, tries), tried(random, better, tries), None

    return draw, after, after - before


def graded(tasks, gain):
    def draw(random):
        levels = random.normal(3, 5, tasks)
        return (levels + random.normal(0, 1, tasks)).tolist(), (levels + random.normal(gain, 1, tasks)).tolist(), None

    return draw, 3 + gain, gain


def with_a_part(setting, base, noise):
    """A failure earns `base`, and each reward loses up to `noise`, as with a length penalty. B loses half as much."""
    draw_passes, score, difference = setting

    def draw(random):
        *sides, _ = draw_passes(random)
        costs = (random.uniform(0, most, len(sides[0])) for most in (noise, noise / 2))
        return *(
            (base + (1 - base) * np.array(side) - cost).tolist() for side, cost in zip(sides, costs, strict=True)
        ), None

    return draw, base + (1 - base) * score - noise / 4, (1 - base) * difference + noise / 4


def two_sources(tries):
    """The small source has two thirds of the weight."""
    weights = task_weights(["a"] * 20 + ["b"] * 80, {"a": 2, "b": 1})
    before, after = (np.repeat(chances, [20, 80]) for chances in ([0.4, 0.5], [0.7, 0.5]))
    return lambda random: (tried(random, before, tries), tried(random, after, tries), weights), 1.9 / 3, 0.2


CASES = {
    "no change": passing(24, 1, 0.5, 0.5),
    "a gain": passing(100, 1, 0.3, 0.6),
    "rare passes": passing(50, 1, 0.03, 0.1),
    "four tries": passing(24, 4, 0.4, 0.6),
    "four tries, rare passes": passing(24, 4, 0.05, 0.08),
    "nearly solved": passing(40, 2, 0.6, 0.95),
    "many tasks": passing(400, 4, 0.5, 0.52),
    "few graded tasks": graded(6, 0.0),
    "graded": graded(50, 0.4),
    "rare passes above a floor": with_a_part(passing(40, 1, 0.05, 0.1), 0.1, 0),
    "a length penalty": with_a_part(passing(20, 1, 0.45, 0.5), 0, 0.01),
    "weighted sources": two_sources(1),
    "weighted sources, four tries": two_sources(4),
}


@pytest.mark.parametrize("case", CASES)
def test_intervals_hold_the_true_value_about_95_times_in_100(case):
    (draw, true_score, true_difference), random = CASES[case], np.random.default_rng(0)
    of_score, of_difference = [], []
    for _ in range(TRIALS):
        before, after, weights = draw(random)
        low, high = interval(after, 0 <= min(after) <= max(after) <= 1, weights)
        of_score.append(low <= true_score <= high)
        low, high = paired_difference(before, after, weights).interval
        of_difference.append(low <= true_difference <= high)
    rates = statistics.fmean(of_score), statistics.fmean(of_difference)
    print(f"{case}: score {rates[0]:.3f}, difference {rates[1]:.3f}")
    assert min(rates) >= 0.93
    assert max(rates) <= 0.98 or (case == "nearly solved" and rates[1] <= 0.98)  # near 1, a score's is too wide


def test_a_paired_interval_is_that_of_the_paired_t_test():
    """Student's own data, on the extra hours of sleep under two drugs, with one tie broken."""
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.10001, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    difference = paired_difference(before, after)
    assert (difference.mean, *difference.interval) == pytest.approx((1.58, 0.7001, 2.4599), abs=1e-3)
    assert (difference.verdict, paired_difference(after, before).verdict) == ("better", "worse")


@pytest.mark.parametrize(
    ("before", "after"),
    [([0.0], [1.0]), ([0.0] * 2, [1.0] * 2), ([0.0] * 30, [0.0] * 30), ([0.0] * 30, [0.0] * 28 + [1.0] * 2)],
)
def test_a_few_changed_tasks_are_within_noise(before, after):
    assert paired_difference(before, after).verdict == "within noise"


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.1, 0.5, 1, -3, 1e100])] * 2), min_size=2, max_size=40))
def test_an_interval_holds_its_own_estimate_and_swapping_the_sides_mirrors_it(pairs):
    before, after = zip(*pairs, strict=True)
    forth, back = paired_difference(before, after), paired_difference(after, before)
    assert forth.interval[0] <= forth.mean <= forth.interval[1]
    assert forth.interval == pytest.approx((-back.interval[1], -back.interval[0]))
