"""Each advantage estimator and loss, against a plain implementation and a case worked by hand."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import agl_ray as agl
from agl_ray.algorithm.empo2 import reward_novelty
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.training.rl.advantages import gae, with_advantages
from agl_ray.training.rl.objective import (
    clipped_value_loss,
    clipped_weight_loss,
    divergence_masked_loss,
    sequence_policy_loss,
)
from agl_ray.training.rl.samples import Sample
from agl_ray.types.training import Group, Turn
from tests.support.configs import load_config
from tests.unit.test_maths import outcome

numbers = st.integers(-20, 20).map(lambda n: n / 4)
groups = st.lists(st.lists(st.tuples(st.sampled_from("abc"), numbers), min_size=1, max_size=5), min_size=2, max_size=5)


def episode(name, steps):
    """Each step is (observation, reward), and maybe an intrinsic reward."""
    turns = [Turn(n, step[1], {"intrinsic_reward": sum(step[2:])}, step[0]) for n, step in enumerate(steps)]
    return replace(outcome(str(name), sum(step[1] for step in steps), len(steps), 2 * len(steps)), turns=turns)


@functools.cache
def algorithm_with(*overrides):
    return load_algorithm(load_config({"model": {"name": "any"}}, overrides))


def credits(group, *overrides):
    (update,) = algorithm_with(*overrides).assign_credit(
        [Group("g", [episode(n, steps) for n, steps in enumerate(group)])]
    )
    return list(update.values())


def advantages(group, *overrides):
    each = zip(credits(group, *overrides), group, strict=True)
    return np.concatenate([np.broadcast_to(credit.advantage, len(steps)) for credit, steps in each])


def single(*rewards):
    return [[("", reward)] for reward in rewards]


def test_rloo_and_dr_grpo_by_hand():
    assert advantages(single(1, 0, 0, 3), "algorithm.variant=rloo") == pytest.approx([0, -4 / 3, -4 / 3, 8 / 3])
    found = credits(single(1, 0, 0, 3), "algorithm.variant=dr_grpo", "sampler.max_tokens=50")
    assert [(each.advantage, each.weight) for each in found] == [(a, 1 / 200) for a in (0, -1, -1, 2)]


@given(st.lists(numbers, min_size=2, max_size=8))
def test_rloo_subtracts_the_mean_of_the_others(rewards):
    plain = [reward - np.mean(rewards[:n] + rewards[n + 1 :]) for n, reward in enumerate(rewards)]
    assert advantages(single(*rewards), "algorithm.variant=rloo") == pytest.approx(plain)


def test_a_variant_sets_only_the_keys_that_are_unset():
    config = load_config({"model": {"name": "any"}}, ["algorithm.variant=dapo", "algorithm.clip_high=0.5"]).algorithm
    assert (config.clip_high, config.aggregation, config.refill_rounds) == (0.5, "token_mean", 9)


def test_an_intrinsic_reward_reaches_its_own_call_and_a_rollout_still_counts_once():
    # Scores 1, 1, 0 and 0: the rollouts' means are 2/3 and 0.
    group = [[("", 0), ("", 0), ("", 1, -1)], [("", 0)]]
    spread = math.sqrt((4 / 9 + 4 / 9 + 1 / 9) / 3 + 1 / 9)
    assert advantages(group) == pytest.approx(np.array([2, 2, -1, -1]) / 3 / spread, rel=1e-5)
    assert advantages(group, "algorithm.intrinsic_coef=0") == pytest.approx(np.array([1, 1, 1, -1]) / 2**0.5, rel=1e-5)


@pytest.mark.parametrize("name", ["grpo", "gigpo"])
def test_rollouts_with_the_same_intrinsic_rewards_have_nothing_to_compare(name):
    group = [[("a", 0, -0.1), ("b", reward)] for reward in (0.3, 0.1 + 0.2, 0.3)]
    assert not advantages(group, f"algorithm.name={name}").any()


def test_empo2_rewards_only_the_novelty_that_another_rollout_of_the_group_missed():
    def earned(*novelty):
        outcomes = [episode(n, [("", 0)] * len(seen)) for n, seen in enumerate(novelty)]
        group = reward_novelty(Group("g", outcomes), dict(zip(outcomes, novelty, strict=True)))
        return [[turn.parts["intrinsic_reward"] for turn in each.turns] for each in group.outcomes]

    assert earned([1, 0.5, 0.25], [1, 0.5, 0.25]) == [[0, 0, 0]] * 2
    # The calls reach 0.5, 0.25 and their mean; 1, 0.25 and their mean; and 0.75 twice.
    assert earned([1, 0.5, 0.25], [1, 1, 0.25], [1, 0.75]) == [[0, 0, 0], [0.5, 0, 0.25], [0.25, 0.5]]
    assert earned([1, 0.25], [1] * 4) == [[0, 0], [0.75] * 4]


def test_gigpo_by_hand():
    # Returns: 0.5, 1 and 0, 0, 0. Clusters: a {0.5, 0, 0}, b {1}, c {0}. Episodes: +0.5 and -0.5.
    group = [[("a", 0), ("b", 1)], [("a", 0), ("c", 0), ("a", 0)]]
    found = advantages(group, "algorithm.name=gigpo", "algorithm.gamma=0.5", "algorithm.step_weight=3")
    assert found == pytest.approx([1.5, 0.5, -1, -0.5, -1])


@given(groups, st.booleans())
def test_gigpo_is_the_plain_one(group, by_std):
    def normalised(value, peers):
        return 0 if len(peers) < 2 else (value - np.mean(peers)) / (np.std(peers, ddof=1) + 1e-6 if by_std else 1)

    totals = [sum(reward for _, reward in steps) for steps in group]
    rows = [
        (total, seen, sum(0.5**k * reward for k, (_, reward) in enumerate(steps[t:])))
        for total, steps in zip(totals, group, strict=True)
        for t, (seen, _) in enumerate(steps)
    ]
    plain = [
        normalised(total, totals) + normalised(own, [other for _, where, other in rows if where == seen])
        for total, seen, own in rows
    ]
    found = advantages(group, "algorithm.name=gigpo", "algorithm.gamma=0.5", f"algorithm.divide_by_std={by_std}")
    assert found == pytest.approx(plain, abs=1e-6)


def test_gigpo_can_cluster_like_observations():
    group, gigpo = [[("the red door is open", 1)], [("the red door is open.", 0)]], "algorithm.name=gigpo"
    assert advantages(group, gigpo).tolist() == [0.5, -0.5]
    assert advantages(group, gigpo, "algorithm.step_similarity=0.95").tolist() == [1, -1]


@pytest.mark.parametrize(("name", "differ"), [("grpo", False), ("gigpo", True), ("ppo", True)])
def test_equal_totals_with_other_step_rewards(name, differ):
    found = advantages([[("a", 1), ("b", 0)], [("a", 0), ("b", 1)]], f"algorithm.name={name}")
    assert (found[:2] != found[2:]).any() == differ


def test_gae_by_hand():
    # Errors: 0 + 0.5 * 2 - 1, 1 + 0.5 * 4 - 2, 2 - 4.
    assert gae(np.array([0, 1, 2.0]), np.array([1, 2, 4.0]), 0.5, 0.5).tolist() == [0.125, 0.5, -2]


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=12), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_weighted_mean_of_n_step_advantages(tokens, gamma, lam):
    rewards, values = np.array(tokens).T

    def n_step(t, n):
        ahead = gamma**n * values[t + n] if t + n < len(values) else 0
        return sum(gamma**k * rewards[t + k] for k in range(n)) + ahead - values[t]

    plain = [
        sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, left)) + lam ** (left - 1) * n_step(t, left)
        for t, left in enumerate(range(len(values), 0, -1))
    ]
    assert gae(rewards, values, gamma, lam) == pytest.approx(plain, abs=1e-4)


def test_the_last_reward_reaches_every_turn_of_its_own_rollout_alone():
    samples = [Sample(name, None, reward, 1) for name, reward in (("won", 0.0), ("won", 1.0), ("lost", 0.0))]
    zeros = [np.zeros(length, np.float32) for length in (3, 2, 5)]
    found, metrics = with_advantages(samples, zeros, zeros, 1, 1)
    assert [sample.returns.tolist() for sample in found] == [[1] * 3, [1] * 2, [0] * 5]
    assert np.concatenate([sample.advantage for sample in found]) == pytest.approx([0.9**0.5] * 5 + [-(0.9**0.5)] * 5)
    assert metrics["critic/explained_variance"] == 0


@pytest.mark.parametrize(("value", "loss", "slope"), [(0.25, 0.28125, -0.75), (0.9, 0.125, 0), (-1, 2, -2), (3, 2, 2)])
def test_the_value_loss_by_hand(value, loss, slope):
    values = torch.tensor([float(value)], requires_grad=True)
    (found := clipped_value_loss(values, torch.zeros(1), torch.ones(1), 0.5)).backward()
    assert (found.item(), values.grad.item()) == pytest.approx((loss, slope))


def test_gspo_and_cispo_by_hand():
    logprobs, old = torch.tensor([4.0, 0.25, 2]).log().requires_grad_(), torch.zeros(3)
    losses, clipped = sequence_policy_loss(logprobs, old, torch.ones(3), torch.tensor([0, 0, 1]), 0.1, 0.1, 3)
    assert (losses.tolist(), clipped.tolist()) == (pytest.approx([-1, -1, -1.1]), [False, False, True])
    losses, clipped = clipped_weight_loss(logprobs, old, torch.tensor([1.0, 1, -1]), 1, 2)
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == pytest.approx([-3, -0.25, 2])


@given(st.lists(st.tuples(numbers, st.lists(numbers, min_size=1, max_size=4)), min_size=1, max_size=4))
def test_gspo_and_cispo_have_the_gradients_of_their_papers(calls):
    each = [(torch.tensor(moves) / 7).requires_grad_() for _, moves in calls]
    gspo = cispo = 0
    for (advantage, _), moves in zip(calls, each, strict=True):
        ratio = moves.exp().prod() ** (1 / len(moves))
        gspo -= len(moves) * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.3) * advantage)
        cispo -= sum(min(max(math.exp(move.item()), 0.8), 1.3) * advantage * move for move in moves)
    owners = torch.tensor([n for n, (_, moves) in enumerate(calls) for _ in moves])
    common = torch.cat(each), torch.zeros(len(owners)), torch.tensor([advantage for advantage, _ in calls])[owners]
    ours = sequence_policy_loss(*common, owners, 0.2, 0.3, 1e9)[0], clipped_weight_loss(*common, 0.2, 0.3)[0]
    for found, plain in zip(ours, (gspo, cispo), strict=True):
        slopes = (torch.cat(torch.autograd.grad(loss, each, retain_graph=True)) for loss in (found.sum(), plain))
        torch.testing.assert_close(*slopes)


chances = st.integers(1, 99).map(lambda n: n / 100)


@given(st.lists(st.tuples(chances, chances, numbers), min_size=1, max_size=8))
def test_dppo_has_the_gradient_of_its_paper(tokens):
    now, sampled, advantages = torch.tensor(tokens).T
    logprobs = now.log().requires_grad_()
    losses, _ = divergence_masked_loss(logprobs, sampled.log(), advantages, sampled.log(), 0.205)
    plain = [0 if (a > 0 and p - q > 0.205) or (a < 0 and p - q < -0.205) else -a * p / q for p, q, a in tokens]
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == pytest.approx(plain, rel=1e-4)


def test_an_advantage_function_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_credit.py").write_text(
        "def steps(group): return [[turn.reward for turn in each.turns] for each in group]\n"
        "def short(group): return [1.0]\n"
        "def nan(group): return [float('nan') for each in group]\n"
    )
    group = [[("a", 1), ("b", 2)], [("a", 3)]]
    assert advantages(group, "algorithm.advantage=my_credit:steps").tolist() == [1, 2, 3]
    for name in ("short", "nan"):
        with pytest.raises(agl.RunError, match="For each of the group's 2 rollouts"):
            advantages(group, f"algorithm.advantage=my_credit.py:{name}")
    for key, name, named in (("loss", "steps", "function of .logprobs"), ("advantage", "stepz", "Did you mean steps")):
        with pytest.raises(agl.InputError, match=f"algorithm.{key}: .*{named}"):
            agl.GRPO({"model": {"name": "any"}, "algorithm": {key: f"my_credit:{name}"}}).run(["task"])
