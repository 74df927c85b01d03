"""How the learner fits its work to the memory, and what it says of its speed."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from agl_ray.model.loading import load_model
from agl_ray.training.learner import costs
from agl_ray.training.learner.meter import useful_flops
from agl_ray.training.learner.policy import Policy
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.rl.packs import flat_pack
from agl_ray.training.rl.samples import samples_of
from agl_ray.types import InputError
from scripts.benchmarks.shapes import groups
from tests.support.batches import (
    backward,
    gradient_of,
    learner_config,
    mixed_batch,
    plain_gradient,
    relative_error,
    step,
)
from tests.support.configs import learner_of
from tests.unit.test_learner import EXACT, start


@pytest.fixture(scope="module")
def batch(tiny):
    return mixed_batch(tiny())


def passes_of_first_block(learner, batch):
    passes = []
    learner.policy.blocks[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    backward(learner, *batch)
    return len(passes)


def test_little_memory_means_more_passes_and_the_same_gradient(tiny, batch, monkeypatch):
    assert passes_of_first_block(start(tiny()), batch) == 1
    monkeypatch.setattr(costs, "device_memory", lambda _: 0)
    starved = start(tiny())
    assert passes_of_first_block(starved, batch) > 2
    assert relative_error(gradient_of(starved), plain_gradient(tiny(), *batch)) < EXACT


def test_turns_that_are_longer_than_the_room_for_a_pack_still_share_their_history(tiny, monkeypatch):
    monkeypatch.setattr(costs, "device_memory", lambda _: 0)
    samples = groups(count=1, size=2, briefing=400, turns=4, reply=2, observation=2, seed=0)
    for settings, packs in (([], 1), (["learner.pack_tokens=100"], 2)):
        assert start(tiny(), *settings).backward(samples)["tokens/computed"] < 430 * packs


def test_running_out_of_memory_halves_even_a_given_pack_size(tiny, batch):
    halved = learner_of(learner_config(tiny(), "learner.pack_tokens=80"), Rank(), oom_retries=1)
    small, large = (start(tiny(), f"learner.pack_tokens={size}") for size in (40, 80))
    counts = [passes_of_first_block(learner, batch) for learner in (halved, small, large)]
    assert counts[0] == counts[1] > counts[2]


def test_useful_flops_are_those_that_torch_counts_less_the_masked_ones(tiny, batch):
    model = load_model(tiny(), torch.float32)
    model.set_attn_implementation("eager")
    policy, config = Policy(model), model.config
    sample = samples_of(*batch)[0]
    with FlopCounterMode(display=False) as counter:
        policy(flat_pack([[sample]])).logprobs.sum().backward()
    length = sample.length
    masked = 12 * config.hidden_size * config.num_hidden_layers * length * (length - 1) // 2
    assert useful_flops(policy, [sample]) == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
    assert useful_flops(policy, [sample, replace(sample)]) == useful_flops(policy, [sample])


def test_a_step_reports_its_packs_and_the_layers_that_it_recomputed(tiny, batch):
    whole = step(start(tiny()), *batch)
    assert (whole["learner/packs"], whole["learner/recomputed_layers"]) == (1, 0)
    learner = start(tiny(), "learner.pack_tokens=1", "learner.activation_checkpointing=true")
    split = step(learner, *batch)
    assert split["learner/packs"] > 1
    assert split["learner/recomputed_layers"] == learner.policy.config.num_hidden_layers


def test_a_step_reports_its_times_and_its_rate(tiny, batch):
    metrics = step(start(tiny()), *batch)
    keys = "time/packing_s", "time/forward_backward_s", "time/optimizer_s", "learner/flops_s", "learner/matmul_share"
    assert all(metrics[key] > 0 for key in keys)


def test_a_step_without_any_rollout_makes_no_update(tiny):
    assert step(start(tiny()), {}, {})["train/updated"] == 0


def test_a_call_that_cannot_fit_is_refused_once_memory_has_run_out(tiny, batch, monkeypatch):
    monkeypatch.setattr(costs, "device_memory", lambda _: 0)
    with pytest.raises(InputError, match=r"a call of 39 tokens needs .* raise learner\.sequence_parallel"):
        step(learner_of(learner_config(tiny()), Rank(), oom_retries=1), *batch)
