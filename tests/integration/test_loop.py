"""The training loop over real parts in one process: failures, scores, checkpoints and resuming."""

import itertools
import json
import math
import time

import numpy as np
import pytest
from safetensors.torch import load_file

import agl_ray as agl
from agl_ray.cli.export import export_run
from agl_ray.runs.checkpoints import Checkpoints
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.view import FolderView
from agl_ray.training.context import RunContext
from agl_ray.training.review import BatchReview
from tests.support import agents
from tests.support.batches import relative_error
from tests.support.configs import load_config
from tests.support.local import LocalBackend
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import read_lines

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_the_tiny_model_learns_and_the_run_folder_says_so(fit, tmp_path):
    settings = ["train.steps=8", "train.lr=1e-2", "train.val_every=3", "train.save_every=2"]
    steps = await fit(agents.letters, *settings, tasks=range(6), val=range(24))
    assert [step["step"] for step in steps] == list(range(9))
    assert [step["step"] for step in steps if "val/reward" in step] == [0, 3, 6, 8]
    assert steps[-1]["val/reward"] > steps[0]["val/reward"] + 0.3  # its standard error is about 0.04
    assert max(step["policy/logprob_gap"] for step in steps[1:]) < 1e-4
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["state"], summary["steps"]) == ("done", 8)
    assert (summary["val_reward_first"], summary["val_reward_last"]) == (steps[0]["val/reward"], steps[8]["val/reward"])
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-000006", "step-000008"]
    assert load_config(tmp_path / "run/config.yaml").train.steps == 8


async def test_the_export_has_each_rollout_with_the_tokens_that_were_trained(fit, exported, tiny):
    _, first, _ = await fit(agents.TwoTurns, "train.steps=2", val=["v"])
    rollouts = exported()
    assert [(each["mode"], each["step"], each["calls"][0]["version"]) for each in rollouts] == [
        ("val", None, 0), *[("train", 1, 0)] * 8, *[("train", 2, 1)] * 8, ("val", None, 2)
    ]  # fmt: skip
    calls = [call for rollout in rollouts[1:9] for call in rollout["calls"]]
    assert first["tokens/sampled"] == sum(len(call["output_ids"]) for call in calls)
    assert first["train/reward"] == pytest.approx(np.mean([rollout["reward"] for rollout in rollouts[1:9]]))
    assert (first["calls/total"], first["calls/forked"]) == (16, 0)
    inputs = sum(len(call["prompt_ids"]) + len(call["output_ids"]) - 1 for call in calls)
    assert first["tokens/computed"] < first["tokens/flat"] == inputs - first["tokens/skipped"]
    for call in calls:
        expected = plain_logprobs(plain_model(tiny()), call["prompt_ids"], call["output_ids"])
        np.testing.assert_allclose(call["logprobs"], expected, atol=1e-4)


def raises(task, llm):
    raise KeyError("misspelt")


@pytest.mark.parametrize(
    ("ending", "shown", "step"),
    [
        (raises, r"(?s)in raises.*KeyError: 'misspelt'", 3),
        (lambda task, llm: exit(3), "SystemExit: 3", 3),
        (lambda task, llm: None, "The agent gave no reward", 1),
        (lambda task, llm: math.nan, "finite number", 1),
        (lambda task, llm: agl.emit_reward(math.inf), "finite number", 1),
        (lambda task, llm: "1.0", "must be a number, not str", 1),
        (lambda task, llm: {"score": 1}, "It is a dict", 1),
        (lambda task, llm: agents.ask(llm, "hello " * 600), "maximum context length is 512", 3),
    ],
)
async def test_a_run_in_which_nothing_works_stops_with_the_agents_error(fit, tmp_path, ending, shown, step):
    def agent(task, llm):
        agents.ask(llm, task)
        return ending(task, llm)

    with pytest.raises(agl.RunError, match=shown) as raised:
        await fit(agent, "train.steps=50", "algorithm.group_size=2", "rollout.max_attempts=2")
    assert f"rollouts of step {step}" in str(raised.value)
    assert FolderView(tmp_path / "run").status()["state"] == "failed"


async def test_an_agent_that_never_calls_the_model_is_told_so_and_can_be_mended(fit):
    with pytest.raises(agl.RunError, match=r"base_url=llm\.endpoint"):
        await fit(lambda task, llm: 1.0, val=["v"])
    steps = await fit(agents.letters, val=["v"])
    assert [step["val/succeeded"] for step in steps] == [1, 1]


async def test_an_agent_that_breaks_later_stops_the_run_after_three_dead_steps(fit, tmp_path):
    def agent(task, llm):
        return raises(task, llm) if read_lines(tmp_path / "run/metrics.jsonl") else agents.letters(task, llm)

    with pytest.raises(agl.RunError, match="rollouts of step 4"):
        await fit(agent, "train.steps=50", "rollout.max_attempts=1")
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(step["train/updated"], "train/reward" in step) for step in steps] == [(1, True), (0, False), (0, False)]


def fails_when_hard(task, llm):
    agents.ask(llm, task)
    return raises(task, llm) if task == "hard" else 1.0


async def test_failures_are_counted_and_lower_the_score(fit, exported, capsys):
    start, step = await fit(fails_when_hard, tasks=["easy", "hard"], val=["easy", "hard"])
    assert (start["val/reward"], start["val/reward_succeeded"], start["val/failed"]) == (0.5, 1, 1)
    assert [step[f"rollouts/{count}"] for count in ("succeeded", "failed", "retried")] == [4, 4, 0]
    assert step["train/reward"] == 0.5
    for rollout in exported():
        if rollout["task"] == "hard":
            assert [rollout[key] for key in ("status", "reward", "attempts")] == ["failed", None, 1]
            assert rollout["step"] == (1 if rollout["mode"] == "train" else None)
            assert "KeyError" in rollout["error"]
    assert capsys.readouterr().out.count("KeyError: 'misspelt'") == 1


async def test_a_failed_validation_counts_as_the_lowest_reward_even_of_its_own_step(fit):
    def agent(task, llm):
        return fails_when_hard(task, llm) - 4 * (task == "costly")

    start, step = await fit(agent, tasks=["easy", "costly"], val=["easy", "hard"])
    assert (start["val/reward"], step["val/reward"]) == ((1 + 0) / 2, (1 - 3) / 2)


@pytest.mark.parametrize(("penalty", "worth"), [("null", 0), ("-1", -1)])
async def test_a_failure_is_worth_0_or_what_the_config_says(fit, penalty, worth):
    def agent(task, llm):
        if agents.letters(task, llm) < 0.5:
            raise ValueError("too few letters")
        return 1.0

    (step,) = await fit(agent, f"rollout.failure_reward={penalty}", "rollout.max_attempts=1", "algorithm.group_size=8")
    assert 0 < step["rollouts/failed"] < 16
    assert step["train/updated"] == 1
    assert step["train/reward"] == (step["rollouts/succeeded"] + worth * step["rollouts/failed"]) / 16


@pytest.mark.parametrize(("error", "score", "retried"), [(ValueError, 0, 0), (agl.ToolUnavailableError, 1, 1)])
async def test_a_retry_cannot_flatter_validation(fit, exported, error, score, retried):
    def agent(task, llm, rollout):
        agents.ask(llm, f"attempt {rollout.attempt.sequence_id}")
        if rollout.mode == "val" and rollout.attempt.sequence_id == 1:
            raise error("no luck")
        return 1.0

    start, _ = await fit(agent, val=["v"])
    assert (start["val/reward"], start["val/retried"]) == (score, retried)
    assert [len(rollout["calls"]) for rollout in exported()] == [1] * 10


async def test_an_overlong_task_fails_once_and_the_run_goes_on(fit, exported):
    (step,) = await fit(agents.letters, tasks=["short", "hello " * 600])
    assert (step["rollouts/failed"], step["rollouts/retried"], step["train/updated"]) == (4, 0, 1)
    assert step["notices/context_length_exceeded"] == 4


async def test_an_agent_that_hangs_is_given_up_and_its_place_is_shown(fit, capsys):
    def agent(task, llm):
        if task == "hang":
            time.sleep(20)
        return agents.letters(task, llm)

    (step,) = await fit(agent, "rollout.timeout_s=3", "rollout.max_attempts=1", tasks=["fine", "hang"])
    assert (step["rollouts/succeeded"], step["rollouts/failed"]) == (4, 4)
    assert "time.sleep(20)\nIt ran past rollout.timeout_s (3 s)" in capsys.readouterr().out


async def test_constant_rewards_are_no_update_and_say_so(fit, tmp_path, capsys):
    (step,) = await fit(fails_when_hard)
    assert (step["train/updated"], step["tokens/computed"], step["groups/constant_reward"]) == (0, 0, 2)
    assert "no update: every group's rewards are equal" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/summary.json").read_text())["updates"] == 0


async def test_rewards_before_the_last_are_said_to_be_unused(fit, capsys):
    def agent(task, llm):
        agl.emit_reward(100)
        return agents.letters(task, llm)

    (step,) = await fit(agent)
    assert step["train/reward"] < 1
    assert "Only its last one is used" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("owner", "method", "survived_calls"),
    [
        (LocalBackend, "learn", 3),
        (BatchReview, "check", 3),
        (LocalBackend, "save", 1),
        (Checkpoints, "promote", 1),
    ],
)
async def test_a_run_that_is_cut_off_resumes_to_the_same_weights(
    fit, exported, tmp_path, monkeypatch, owner, method, survived_calls
):
    settings = ["train.steps=5", "train.batch_size=2", "train.save_every=2", "train.keep_checkpoints=1"]
    tasks, real, calls = range(10), getattr(owner, method), []

    def cut_off(*arguments, **options):
        calls.append(1)
        if len(calls) > survived_calls:
            raise OSError("injected")
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
        patch.setattr(owner, method, cut_off)
        await fit(agents.letters, *settings, tasks=tasks)
    resumed = await fit(agents.letters, *settings, tasks=tasks)
    unbroken = await fit(agents.letters, *settings, tasks=tasks, name="unbroken")

    assert [step["step"] for step in resumed] == [1, 2, 3, 4, 5]
    assert [step["train/reward"] for step in resumed] == [step["train/reward"] for step in unbroken]
    assert sorted(rollout["task"] for rollout in exported() if rollout["step"]) == sorted([*tasks] * 4)
    weights = [load_file(path) for path in tmp_path.glob("*/checkpoints/*/model/model.safetensors")]
    assert relative_error(*weights) < 1e-4


async def test_a_replayed_step_never_samples_what_a_later_step_left_queued(fit, exported, monkeypatch):
    await cut_off_at(3, fit, monkeypatch, "train.steps=3")
    await fit(agents.letters, "train.steps=3", "train.val_every=1", val=["v"])
    assert {(each["step"], each["calls"][0]["version"]) for each in exported() if each["step"]} == {
        (1, 0), (2, 1), (3, 2)
    }  # fmt: skip


async def test_crashing_instead_of_earning_a_negative_reward_gains_nothing(fit):
    @agl.rollout
    def dodges(task, llm, rollout):
        agents.ask(llm, task)
        return {"easy": 0.0, "hard": -1.0 if rollout.mode == "val" else "crash"}[task]

    start, step = await fit(dodges, tasks=["easy", "hard"], val=["easy", "hard"])
    assert start["val/reward"] == step["train/reward"] == -0.5


async def cut_off_at(step, fit, monkeypatch, *overrides, agent=agents.letters, **options):
    real = RunContext.roll_out

    async def roll_out(batches, progress):
        if progress.startswith(f"step {step}:"):
            raise OSError("injected")
        await real(batches, progress)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
        patch.setattr(RunContext, "roll_out", roll_out)
        await fit(agent, *overrides, **options)


async def test_unsaved_steps_are_done_afresh_if_the_update_has_changed(fit, exported, monkeypatch):
    falling = itertools.count(0, -1)  # so that only step 1 is saved, as the best

    def agent(task, llm, rollout):
        return agents.letters(task, llm) + (2 * next(falling) if rollout.mode == "val" else 0)

    await cut_off_at(4, fit, monkeypatch, "train.steps=4", "train.lr=1e-2", "train.val_every=1", agent=agent, val=["v"])
    steps = await fit(agent, "train.steps=3", "train.lr=0", val=["v"])
    assert steps[3]["policy/logprob_gap"] < 1e-4
    assert "val/reward" not in steps[2]  # it was of weights that no longer exist
    assert sum(each["step"] is not None for each in exported()) == 3 * 8


async def test_a_run_that_is_ended_at_a_checkpoint_still_validates_it(fit, monkeypatch, tmp_path):
    await cut_off_at(3, fit, monkeypatch, "train.steps=3", "train.save_every=2", val=["v"])
    steps = await fit(agents.letters, "train.steps=2", val=["v"])
    assert json.loads((tmp_path / "run/summary.json").read_text())["val_reward_last"] == steps[2]["val/reward"]


async def test_a_finished_run_goes_on_with_more_steps_but_not_with_another_shape(fit):
    await fit(agents.letters, "train.steps=2", val=["v"])
    for change, refusal in [("algorithm.group_size=3", r"group_size was 4"), ("train.steps=1", "already done 2")]:
        with pytest.raises(agl.InputError, match=refusal):
            await fit(agents.letters, "train.steps=3", change, val=["v"])
    steps = await fit(agents.letters, "train.steps=3", val=["v"])
    assert [step["step"] for step in steps] == [0, 1, 2, 3]
    assert steps[3]["policy/logprob_gap"] < 1e-4


async def test_a_folder_that_is_in_use_or_holds_other_files_is_refused(fit, tmp_path):
    with RunFolder(tmp_path / "run").claim():
        assert FolderView(tmp_path / "run").status()["state"] == "running"
        with pytest.raises(agl.InputError, match="another process is training"):
            await fit(agents.letters)
        with pytest.raises(agl.InputError, match="another process is training"):
            config = {"model": {"name": "never fetched"}, "run": {"dir": str(tmp_path / "run")}}
            agl.Trainer(algorithm=agl.GRPO(config)).fit(agents.letters, ["a"])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious")
    with pytest.raises(agl.InputError, match="holds other files"):
        await fit(agents.letters, name="mine")
    assert (tmp_path / "mine/config.yaml").read_text() == "precious"


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000001/checkpoint.json"])
async def test_a_later_format_is_refused(fit, tmp_path, file):
    await fit(agents.letters)
    (tmp_path / "run" / file).write_text('{"format": 2, "step": 1}')
    with pytest.raises(agl.InputError, match="format 2; this release reads 1"):
        await fit(agents.letters, "train.steps=2")


async def test_export_replaces_an_earlier_export_but_no_other_file(fit, exported, tmp_path):
    await fit(agents.letters)
    assert exported() == exported()
    (tasks := tmp_path / "tasks.jsonl").write_text('"a"\n')
    with pytest.raises(agl.InputError, match="no earlier export"):
        export_run(tmp_path / "run", None, tasks)


async def test_export_overwrites_neither_a_model_nor_the_runs_own_files(fit, tmp_path):
    await fit(agents.letters)
    run = tmp_path / "run"
    export_run(run, tmp_path / "model", None)
    for model, rollouts in [(tmp_path / "model", None), (None, run / "metrics.jsonl"), (None, tmp_path), (None, None)]:
        with pytest.raises(agl.InputError, match="--"):
            export_run(run, model, rollouts)
    assert len(read_lines(run / "metrics.jsonl")) == 1
