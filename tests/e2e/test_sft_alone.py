"""SFT on given conversations, without validation, needs only the store and the learner."""

import pytest

from agl_ray import InputError
from agl_ray.runs.view import FolderView
from agl_ray.training.backends.ray.placement import plan_layout
from tests.support.configs import load_config
from tests.support.runs import AGL, agl, is_running, read_lines, started, succeeds, wait_until, write_project

CHAT = {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "there"}]}


def test_nothing_is_reserved_for_a_sampler_or_workers():
    overrides = ["sampler.replicas=4", "sampler.share_gpus=false", "rollout.workers=100"]
    config, node = load_config({"model": {"name": "owner/model"}}, overrides), {"CPU": 1, "GPU": 1}
    layout = plan_layout(config, node, node, samples=False)
    assert layout.gpus and not layout.takes_turns
    with pytest.raises(InputError, match=r"needs 1 GPUs for learner.ranks=1. The cluster has 0 free of 1"):
        plan_layout(config, node, {"CPU": 1}, samples=False)


@pytest.mark.full
def test_it_starts_no_sampler_and_can_be_resumed_with_validation(tmp_path, tiny):
    config, run, log = write_project(tmp_path, tiny(), tasks=[CHAT]), tmp_path / "run", tmp_path / "log"
    arguments, metrics = ["train", config, "algorithm.name=sft"], run / "metrics.jsonl"
    with started([*AGL, *arguments, "data.val=null", "train.steps=100000"], log) as process:
        wait_until(lambda: not is_running(process) or (metrics.exists() and metrics.read_text().count("\n") > 2))
        assert is_running(process), log.read_text()
        view = FolderView(run)
        status, published = view.status(), list(view.run.scratch.glob("weights-*"))
        process.terminate()
        process.wait(300)
    roles = {each["role"] for each in status["processes"]}
    assert {"store", "learner"} <= roles and not roles & {"sampler", "proxy", "worker"}
    assert status["proxy_url"] is None and not published
    assert "no sampler, proxy or worker" in log.read_text() and "The agent does not run" in log.read_text()

    steps = read_lines(metrics)
    assert steps[-1]["train/loss"] < steps[0]["train/loss"]
    assert "replicas 1, workers 1" in succeeds(agl(*arguments, f"train.steps={steps[-1]['step'] + 1}"))
    assert "val/reward" in read_lines(metrics)[-1]
