"""Failing never pays: properties of advantages and scores over random mixes of endings and reward signs."""

import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

from agl_ray.algorithm.sft import best_rollouts
from agl_ray.algorithm.tinker import AGLDatasetBuilder, Config, Tinker
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.runs import scores
from agl_ray.runs.scores import Floor, best_step, score_of
from agl_ray.traces.outcomes import with_failure_rewards
from agl_ray.training.rl.advantages import group_advantages
from agl_ray.types.training import Group
from tests.support.configs import load_config
from tests.unit.test_estimators import episode

ENDINGS = ["finished", "finished", "failed", "no_reward", "lost"]
rewards = st.integers(-12, 12).map(lambda n: n / 4)
plain_steps = st.lists(st.tuples(st.sampled_from("ab"), rewards), min_size=1, max_size=4)
shaped_steps = st.lists(st.tuples(st.sampled_from("ab"), rewards, rewards), min_size=1, max_size=4)


def members(steps):
    return st.lists(st.tuples(st.sampled_from(ENDINGS), steps), min_size=1, max_size=6)


def ended(name, ending, steps):
    whole = episode(name, steps)
    return replace(
        whole, ending=ending, reward=whole.reward if ending == "finished" else None, summed_reward=whole.reward
    )


def group_of(described):
    return Group("g", [ended(number, *each) for number, each in enumerate(described)])


def named(*overrides):
    return load_algorithm(load_config({"model": {"name": "any"}}, overrides))


ALGORITHMS = {
    "grpo": named(),
    "rloo": named("algorithm.variant=rloo"),
    "dr_grpo": named("algorithm.variant=dr_grpo"),
    "gigpo": named("algorithm.name=gigpo"),
    "empo2": named("algorithm.name=empo2"),
    "ppo": named("algorithm.name=ppo"),
    "tinker": Tinker(
        Config(
            learning_rate=1,
            dataset_builder=AGLDatasetBuilder(batch_size=1),
            model_name="any",
            renderer_name="any",
            log_path="any",
        )
    ),
}


def advantages(name, described, failure_reward=None):
    """By member. PPO's are rewards, whose sum is the return that its critic is compared with."""
    found = ALGORITHMS[name].advantages(with_failure_rewards([group_of(described)], failure_reward))
    return {int(key.rollout_id): [sum(own)] if name == "ppo" else np.ravel(own) for key, own in found.items()}


@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=200)
@given(members(shaped_steps))
def test_a_failed_episode_is_trained_on_and_never_ranks_above_one_that_finished(name, described):
    found = advantages(name, described)
    assert set(found) == {place for place, (ending, _) in enumerate(described) if ending in ("finished", "failed")}
    of = {kind: [a for place in found if described[place][0] == kind for a in found[place]] for kind in ENDINGS}
    assert max(of["failed"], default=-np.inf) <= min(of["finished"], default=np.inf) + 1e-9


@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=200)
@given(members(plain_steps), plain_steps, st.data())
def test_failing_at_any_step_never_raises_an_advantage(name, others, steps, data):
    """Against finishing as a twin does, since no rule can know a reward that nobody has earned."""
    others = [*others, ("finished", steps)]
    begun = steps[: data.draw(st.integers(1, len(steps)))]
    finishing, failing = (advantages(name, [own, *others])[0] for own in (("finished", steps), ("failed", begun)))
    assert statistics.fmean(failing) <= statistics.fmean(finishing) + 1e-9


@given(members(shaped_steps))
def test_a_failed_episode_is_never_imitated(described):
    kept = best_rollouts(with_failure_rewards([group_of(described)], 100.0), 1)
    assert all(each.ending == "finished" for each in kept)


def validation(number, described, earlier=(), failure_reward=None):
    groups = [group_of(described)]
    return {"step": number} | scores.val_metrics(groups, Floor.of(failure_reward, "val", earlier, groups))


def test_scaled_training_rewards_have_a_floor_of_their_own():
    steps = [{"train/reward_min": -1.0, "val/reward_min": -100.0}]
    assert (Floor.of(None, "train", steps).reward, Floor.of(None, "val", steps).reward) == (-1, -100)


@settings(max_examples=300)
@given(members(plain_steps), st.sampled_from(["failed", "no_reward"]), st.data())
def test_failing_never_raises_a_score_nor_makes_a_checkpoint_the_best(described, how, data):
    finished = [place for place, (ending, _) in enumerate(described) if ending == "finished"]
    assume(finished)
    failing = data.draw(st.sets(st.sampled_from(finished), min_size=1))
    worse = [
        (how, steps[:1]) if place in failing else (ending, steps) for place, (ending, steps) in enumerate(described)
    ]

    later = [first := validation(1, described), validation(2, worse, [first])]
    sooner = [first := validation(1, worse), validation(2, described, [first])]  # before its rewards have been seen
    for steps, (good, bad) in ((later, later), (sooner, sooner[::-1])):
        floor = Floor.of(None, "val", steps)
        assert score_of(bad, "val", floor).mean <= score_of(good, "val", floor).mean + 1e-9
        assert score_of(bad, "val", floor).is_upper_bound == (floor.reward < 0)
        assert best_step(steps, floor) == good["step"]


@given(members(plain_steps), st.data())
def test_a_lost_rollout_is_said_to_be_missing_and_cannot_make_a_checkpoint_the_best(described, data):
    described = [("finished", steps) for _, steps in described]
    lost = data.draw(st.integers(1, len(described)))
    steps = [
        validation(1, described),
        validation(2, [("lost", each) for _, each in described[:lost]] + described[lost:]),
    ]
    assert f"({lost} missing)" in str(score_of(steps[1], "val"))
    assert best_step(steps, Floor.of(None, "val", steps)) == 1


@pytest.mark.parametrize(
    ("earned", "setting", "expected"),
    [([1, 0], None, 0), ([1, 1], None, 0), ([-6, -5], None, -12), ([1, 0], -3.0, -3), ([], None, -2)],
)
def test_the_reward_of_a_failure_by_hand(earned, setting, expected):
    group = group_of(
        [
            ("failed", [("", -1 if not earned or earned[0] < 0 else 0.5)]),
            *(("finished", [("", each)]) for each in earned),
        ]
    )
    assert with_failure_rewards([group], setting)[0].outcomes[0].reward == expected


def test_a_part_is_averaged_over_the_rollouts_that_report_it():
    reporting = [replace(ended(n, "finished", [("", 1)]), parts={"hr": float(n < 3)}) for n in range(8)]
    others = [ended(8 + n, ending, [("", 1)]) for n, ending in enumerate(["finished"] * 5 + ["failed"] * 3)]
    metrics = scores.val_metrics([Group("g", reporting + others)], Floor(0, True))
    assert (metrics["val/parts/hr"], metrics["val/part_shares/hr"]) == (3 / 8, 1 / 2)


def test_rewards_that_differ_only_by_the_order_of_a_sum_are_equal():
    sums = [0.1 + 0.2 + 0.3, 0.3 + 0.2 + 0.1]
    assert sums[0] != sums[1] and group_advantages([[each] for each in sums]) == [[0], [0]]
    groups = [group_of([("finished", [("", each)]) for each in sums])]
    assert scores.train_metrics(groups, groups, Floor(0, True))["groups/constant_reward"] == 1
