"""Which tasks a step gets, and at what learning rate."""

from collections import Counter

import pytest
import torch
from hypothesis import given, strategies as st
from transformers import get_scheduler

from agl_ray.config.schema import TrainConfig
from agl_ray.config.sources import Mix, TaskSet
from agl_ray.runs.folder import RunFolder
from agl_ray.training.default_rate import default_rate, with_learning_rate
from agl_ray.training.rl.schedule import learning_rate
from agl_ray.training.sources.order import refill_tasks, tasks_of_step
from agl_ray.training.spec import RunSpec
from tests.support import agents
from tests.support.configs import load_config

sources = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=1, max_size=4)


def mix_of(sizes_and_weights):
    return Mix([TaskSet(f"s{n}", range(size), weight) for n, (size, weight) in enumerate(sizes_and_weights)])


def first(count, tasks, batch_size, seed):
    steps = range(1, count // batch_size + 2)
    return [drawn for step in steps for drawn in tasks_of_step(tasks, step, batch_size, seed)][:count]


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 5))
def test_each_epoch_takes_every_task_once(count, batch_size, seed):
    taken = [drawn.task for drawn in first(3 * count, range(count), batch_size, seed)]
    assert all(sorted(taken[start : start + count]) == list(range(count)) for start in range(0, len(taken), count))


@given(sources, st.integers(1, 12), st.integers(0, 5))
def test_sources_take_turns_exactly_by_weight_and_each_has_epochs_of_its_own(given, batch_size, seed):
    mix, total = mix_of(given), sum(weight for _, weight in given)
    taken = first(20 * total, mix, batch_size, seed)
    assert taken == first(20 * total, mix, 20 * total, seed), "the order must not depend on where a batch begins"
    for start in range(0, len(taken), total):
        assert Counter(each.source for each in taken[start : start + total]) == {s.name: s.weight for s in mix.sources}
    for source in mix.sources:
        own, size = [each.task for each in taken if each.source == source.name], len(source.tasks)
        assert all(sorted(own[end - size : end]) == list(range(size)) for end in range(size, len(own) + 1, size))


def test_fractional_weights_are_exact_even_far_into_a_run():
    mix = mix_of([(7, 0.7), (5, 0.2), (3, 0.1)])
    assert Counter(each.source for each in tasks_of_step(mix, 10**6, 20, 0)) == {"s0": 14, "s1": 4, "s2": 2}
    refilled = Counter(each.source for each in refill_tasks(mix, 1, 0, 2000, 0))
    assert [refilled[name] / 2000 for name in ("s0", "s1", "s2")] == pytest.approx([0.7, 0.2, 0.1], abs=0.04)


@pytest.mark.parametrize("kind", ["constant", "cosine", "linear"])
@pytest.mark.parametrize("warmup", [0, 1, 3, 12])
def test_a_schedule_is_that_of_transformers_without_its_step_at_0(kind, warmup):
    skipped, optimizer = min(warmup, 1), torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    theirs = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, warmup, 10 + skipped)
    expected = [0.5 * theirs.lr_lambdas[0](place + skipped) for place in range(10)]
    train = TrainConfig(steps=10, lr=0.5, warmup_steps=warmup, lr_schedule=kind)
    assert [learning_rate(train, step) for step in range(1, 11)] == pytest.approx(expected)


def test_a_decay_falls_towards_its_floor():
    train = TrainConfig(steps=4, lr=1.0, lr_schedule="linear", min_lr_ratio=0.2)
    assert [learning_rate(train, step) for step in range(1, 5)] == pytest.approx([1, 0.8, 0.6, 0.4])


def test_the_default_rates_are_those_in_the_docs():
    widths = 64, 576, 960, 1024, 2048, 4096, 8192
    assert [default_rate(width, False) for width in widths] == [1e-4, 5e-5, 2e-5, 2e-5, 4e-6, 1e-6, 1e-6]
    assert [default_rate(width, True) for width in widths] == [1e-3, 5e-4, 2e-4, 2e-4, 4e-5, 1e-5, 1e-5]


@pytest.mark.slow
@pytest.mark.anyio
async def test_without_a_rate_a_new_run_takes_the_models_and_a_resumed_one_its_own(fit, tmp_path):
    def rate(name, *settings):
        spec = RunSpec(load_config({"model": {"name": str(fit.model)}}, settings))
        return with_learning_rate(spec, RunFolder(tmp_path / name)).config.train.lr

    await fit(agents.letters, "train.lr=1e-6", remote := f"run.checkpoint_url=file://{tmp_path}/remote")
    assert [rate("new"), rate("run"), rate("on another machine", remote)] == [1e-4, 1e-6, 1e-6]
