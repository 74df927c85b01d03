"""Sampling that overlaps training: the bound, the drops, the importance weights, and resuming."""

import asyncio
import shutil
import threading
import time
from collections import Counter

import pytest
import torch

import agl_ray as agl
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.remote_checkpoints import RemoteCheckpoints
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.step import Step
from tests.support import agents
from tests.support.audit import audit
from tests.support.batches import gradient_of, learner_config, mixed_batch, relative_error
from tests.support.configs import learner_of
from tests.support.models import plain_distributions, plain_model
from tests.support.runs import read_lines, wait_until

ASYNC = ["train.batch_size=2", "algorithm.group_size=2", "train.shuffle=false", "train.lr=1e-4"]


@pytest.mark.parametrize("updates", [1, 2])
def test_a_stale_token_is_weighted_by_its_truncated_ratio(tiny, updates):
    trajectories, credits = mixed_batch(tiny())
    model, loss, capped = plain_model(tiny()), 0, []
    for name, credit in credits.items():
        for call in trajectories[name].calls:
            distributions = plain_distributions(model, call.prompt_ids, call.output_ids, call.temperature)
            for distribution, token, sampled in zip(distributions, call.output_ids, call.logprobs, strict=True):
                ratio = float(torch.exp(distribution[token].detach() - float(sampled)))
                loss -= credit.weight * credit.advantage * min(ratio, 1.5) * distribution[token]
                capped += [ratio > 1.5] * bool(credit.advantage)
    loss.backward()

    learner = learner_of(learner_config(tiny(), "algorithm.importance_cap=1.5"), Rank())
    learner.version = 3
    (samples, *_), _ = learner.prepare(trajectories, [credits] * updates)
    assert any(sample.old_logprobs is not None for sample in samples) == (updates > 1)
    metrics = learner.backward(samples)
    assert relative_error(gradient_of(learner), {name: each.grad for name, each in model.named_parameters()}) < 1e-4
    assert metrics["policy/capped_fraction"] == pytest.approx(sum(capped) / len(capped)) != 0
    assert "policy/logprob_gap" not in metrics


def slow_at(slow_task, until, metrics):
    """The rollouts of one task make their call, and then wait until that many steps are done."""

    def agent(task, llm):
        reward = agents.letters(task, llm)
        wait_until(lambda: task != slow_task or len(read_lines(metrics)) >= until, timeout=60)
        return reward

    return agent


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(("until", "dropped"), [(2, 0), (4, 1)])
async def test_a_slow_episode_holds_no_step_and_is_dropped_only_past_the_bound(fit, exported, tmp_path, until, dropped):
    agent = slow_at(0, until, tmp_path / "run/metrics.jsonl")
    steps = await fit(agent, *ASYNC, f"train.steps={until + 1}", "train.max_staleness=2", tasks=range(2 * until + 2))
    assert sum(step["groups/stale"] for step in steps) == dropped
    trained = [each for each in exported() if each["step"]]
    assert {each["step"] for each in trained if each["task"] == 0} == {until + 1}
    assert max(each["step"] - 1 - each["calls"][0]["version"] for each in trained) == 2
    await asyncio.to_thread(audit, tmp_path / "run", range(2 * until + 2))


@pytest.mark.slow
@pytest.mark.anyio
async def test_quick_failures_do_not_stop_a_run_in_which_slower_tasks_work(fit):
    def agent(task, llm):
        time.sleep(1 if task == 5 else 1 / 0)
        return agents.letters(task, llm)

    steps = await fit(agent, *ASYNC, "train.steps=3", "train.max_staleness=2", tasks=range(6))
    assert [step["rollouts/succeeded"] for step in steps] == [2, 0, 0]


async def stopped_after(step, fit, monkeypatch, *arguments, **options):
    """As by SIGTERM."""
    real, stopping = Step.commit, threading.Event()

    async def commit(self, trained):
        await real(self, trained)
        if self.number == step:
            stopping.set()

    with monkeypatch.context() as patch:
        patch.setattr(Step, "commit", commit)
        await fit(*arguments, **options, stopping=stopping)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("scheme", ["", "memory://"])
async def test_a_lost_run_folder_resumes_from_the_copy_without_skipping_or_repeating_a_task(
    fit, exported, tmp_path, monkeypatch, scheme
):
    url = f"run.checkpoint_url={scheme}{tmp_path}/copies"
    settings = [*ASYNC, url, "train.steps=5", "train.max_staleness=2", "train.save_every=1", "train.keep_checkpoints=1"]
    leave = threading.Event()

    def agent(task, llm):
        return leave.wait() if task == 1 and not leave.is_set() else agents.letters(task, llm)

    await stopped_after(2, fit, monkeypatch, agent, *settings, tasks=range(10))
    before = [each["task"] for each in exported() if each["step"]]
    assert 1 not in before and max(before) > 3
    shutil.rmtree(tmp_path / "run")
    leave.set()

    steps = await fit(agent, *settings, tasks=range(10))
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert Counter(before + [each["task"] for each in exported() if each["step"]]) == dict.fromkeys(range(10), 2)
    assert scheme or [path.name for path in (tmp_path / "copies").iterdir()] == ["step-000005"]
    await fit(agent, *ASYNC, name="other")
    with pytest.raises(agl.InputError, match="another run's checkpoints"):
        await fit(agent, *ASYNC, url, name="other")
    with pytest.raises(agl.InputError, match="another run's checkpoints"):  # as when both began at an empty place
        RemoteCheckpoints(url.partition("=")[2], RunFolder(tmp_path / "other")).upload(keep=1)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_stop_during_a_validation_keeps_the_step_and_the_resume_validates_it(fit, tmp_path):
    stopping, leave = threading.Event(), threading.Event()

    def agent(task, llm):
        if task == "v" and read_lines(tmp_path / "run/metrics.jsonl") and not leave.is_set():
            stopping.set()
            leave.wait()
        return agents.letters(task, llm)

    settings = ["train.steps=2", "train.val_every=1"]
    steps = await fit(agent, *settings, val=["v"], stopping=stopping)
    assert ["val/reward" in step for step in steps] == [True, False]
    assert (tmp_path / "run/checkpoints/step-000001").is_dir()
    leave.set()
    assert [step["val/succeeded"] for step in await fit(agent, *settings, val=["v"])] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("url", ["nowhere://bucket", "/dev/null/below"])
async def test_a_place_that_cannot_take_checkpoints_is_refused_at_once(fit, url):
    with pytest.raises(agl.InputError, match=r"run\.checkpoint_url: .* cannot be used"):
        await fit(agents.letters, f"run.checkpoint_url={url}")
