"""Advantages, losses, packs and the order of tasks, against plain implementations."""

import math
from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from agl_ray.training.rl.advantages import group_advantages, grpo_advantages
from agl_ray.training.rl.objective import clipped_policy_loss, kl_estimate
from agl_ray.training.rl.planning import Planner
from agl_ray.training.rl.samples import Sample, samples_of
from agl_ray.training.rl.updates import weigh
from agl_ray.types.calls import Call
from agl_ray.types.training import Credit, Group, Outcome, Trajectory, scored


def outcome(name, reward, calls=1, tokens=1, summed=0.0):
    status, ending = ("failed", "lost") if reward is None else ("succeeded", "finished")
    return Outcome(name, status, ending, reward, None, 1, calls, 1, summed, calls, 0, 0, 0, 0, 9, tokens)


def grpo_credits(groups):
    return weigh({key: value for group in groups for key, value in grpo_advantages(scored(group)).items()})


@given(st.lists(st.integers(-1000, 1000).map(lambda n: n / 10), min_size=2, max_size=16))
def test_advantages_are_standard_scores(rewards):
    expected = (np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)
    assert np.ravel(group_advantages([[each] for each in rewards])) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rewards", [[0.1] * 3, [1e100] * 7, [5.0], []])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_advantages([[each] for each in rewards]) == [[0]] * len(rewards)


def test_a_long_rollout_counts_once_in_the_baseline_and_once_in_the_loss():
    credits = grpo_credits([Group("g", [outcome("short", 1.0, 1, 5), outcome("long", 0.0, 9, 450)])])
    assert credits["short"].advantage == -credits["long"].advantage == pytest.approx(math.sqrt(0.5), rel=1e-5)
    assert credits["short"].weight * 5 == pytest.approx(credits["long"].weight * 450) == pytest.approx(0.5)


def test_each_group_is_normalised_by_itself():
    rewards = {"five": [0.0, 1.0, 2.0, 3.0, 4.0], "pair": [100.0, 100.0], "single": [-50.0]}
    groups = [Group(name, [outcome(f"{name}{n}", r) for n, r in enumerate(each)]) for name, each in rewards.items()]
    advantages = [credit.advantage for credit in grpo_credits(groups).values()]
    assert advantages == pytest.approx([*(n / math.sqrt(2.5) for n in range(-2, 3)), 0, 0, 0], rel=1e-5)


def test_a_lost_rollout_is_no_zero_in_the_baseline():
    group = Group("g", [outcome("a", 1.0), outcome("b", 1.0), outcome("failed", None), outcome("mute", 0.0, 0, 0)])
    assert grpo_credits([group]) == {"a": Credit(0, 0.5), "b": Credit(0, 0.5)}


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "learns"),
    [
        (2, 1.0, -2.0, True), (2, 0.5, -1.0, True), (2, 1.25, -2.5, True), (2, 1.5, -2.6, False),
        (-2, 0.5, 1.6, False), (-2, 2.0, 4.0, True), (-2, 5.0, 6.0, False), (-2, 1e30, 6.0, False),
    ],
)  # fmt: skip
def test_the_clipped_loss_by_hand(advantage, ratio, loss, learns):
    logprob = torch.tensor([math.log(ratio)], requires_grad=True)
    value, clipped = clipped_policy_loss(logprob, torch.zeros(1), torch.tensor([float(advantage)]), 0.2, 0.3, 3.0)
    value.backward()
    assert value.item() == pytest.approx(loss)
    assert logprob.grad.item() == pytest.approx(loss if learns else 0)
    assert clipped.item() != learns


def test_the_kl_estimate_averages_to_the_kl_divergence():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
    exact = sum(p * math.log(p / q) for p, q in zip(policy.tolist(), reference.tolist(), strict=True))
    assert float(policy @ kl_estimate(policy.log(), reference.log())) == pytest.approx(exact, rel=1e-5)


# Few distinct tokens, so that prefixes are often shared. Above 255, so that byte order would matter.
tokens = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=5).map(lambda ids: np.array(ids, np.int32))
batches = st.lists(st.tuples(st.sampled_from("ab"), tokens, tokens), min_size=1, max_size=10).map(
    lambda rows: [
        Sample(name, Call(prompt, output, -output.astype(np.float32), 1.0, 0, "stop"), float(index), 1.0)
        for index, (name, prompt, output) in enumerate(rows)
    ]
)


def plan_packs(samples, tree, pack_tokens, ranks):
    plans = Planner(samples, tree).plan(pack_tokens, ranks)
    packs = [[plan.build(samples) for plan in of_rank] for of_rank in plans]
    for plan, pack in zip(chain(*plans), chain(*packs), strict=True):
        assert plan.nodes == pack.nodes
        assert not pack.nodes or (plan.size, plan.targets) == (pack.tokens.size, len(pack.targets.ids))
    return packs


def context_of(pack, node):
    """The tokens that a node sees, and their positions."""
    row, column = divmod(node, pack.tokens.shape[1])
    seen = [k for k in range(column + 1) if pack.subtree_end is None or column < pack.subtree_end[k]]
    return tuple(pack.tokens[row, seen]), pack.positions[row, seen].tolist()


@given(batches, st.booleans(), st.integers(1, 40), st.integers(1, 4))
def test_every_token_is_trained_once_on_exactly_its_own_context(samples, tree, pack_tokens, ranks):
    plan = plan_packs(samples, tree=tree, pack_tokens=pack_tokens, ranks=ranks)
    assert len(plan) == ranks and len(set(map(len, plan))) == 1
    trained = Counter()
    for pack in (pack for packs in plan for pack in packs if pack.nodes):
        assert pack.tokens.size <= max(pack_tokens, *(sample.length for sample in samples))
        targets = pack.targets
        assert targets.sampled_logprobs.tolist() == (-targets.ids).tolist()
        for source, token, advantage in zip(targets.sources, targets.ids, targets.advantages, strict=True):
            context, positions = context_of(pack, source)
            assert positions == list(range(len(context)))
            trained[context, token, advantage] += 1
    assert trained == Counter(
        ((*sample.call.prompt_ids, *sample.call.output_ids[:place]), token, sample.advantage)
        for sample in samples
        for place, token in enumerate(sample.call.output_ids)
    )
    assert all(not pack.targets.weights.any() for packs in plan for pack in packs if not pack.nodes)


@given(batches)
def test_a_tree_has_one_node_for_each_distinct_prefix(samples):
    ((pack,),) = plan_packs(samples, tree=True, pack_tokens=1000, ranks=1)
    assert pack.nodes == len({tuple(s.inputs()[: end + 1]) for s in samples for end in range(s.length)})


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30), tokens, tokens), min_size=1, max_size=8), st.booleans()
)
def test_calls_that_hold_only_what_they_add_are_packed_like_whole_ones(turns, tree):
    whole, added, prefixes = [], [], {}
    for place, (earlier, length, prompt, output) in enumerate(turns):
        added.append(Call(prompt, output, -output.astype(np.float32), 1.0, 0, "stop"))
        if place and length:
            before = np.concatenate([whole[earlier % place].prompt_ids, whole[earlier % place].output_ids])[:length]
            prompt, prefixes[place] = np.concatenate([before, prompt]), (earlier % place, len(before))
        whole.append(replace(added[-1], prompt_ids=prompt))

    def packed(trajectory):
        samples = samples_of({"a": trajectory}, {"a": Credit(tuple(range(len(turns))), 1.0)})
        (packs,) = plan_packs(samples[::-2], tree, 25, ranks=1)  # a parent may be left out
        return [[list(each.flat) for each in (p.tokens, p.targets.sources, p.targets.advantages)] for p in packs]

    assert packed(Trajectory("a", added, prefixes)) == packed(Trajectory("a", whole))
