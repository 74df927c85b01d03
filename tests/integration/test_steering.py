"""Several sources, schedules, early stopping, weighted rewards, and starting from another run."""

import json
import shutil
from collections import Counter

import pytest
import yaml
from safetensors.torch import load_file

import agl_ray as agl
from agl_ray.algorithm.first_stage import first_stage_tree
from agl_ray.cli.export import export_run
from agl_ray.config.sources import Mix, TaskSet
from agl_ray.litagent.by_source import AgentsBySource
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.view import FolderView
from agl_ray.training.run_models import with_model_to_train
from tests.integration.test_dev_and_eval import run
from tests.support import agents
from tests.support.configs import load_config
from tests.support.runs import agl as command, read_lines, succeeds, write_project

pytestmark = pytest.mark.anyio
MODEL = {"model": {"name": "a/b"}}
TRAIN = Mix([TaskSet("hr", list("abc"), 2), TaskSet("shop", list("wxyz"))])
VAL = Mix([TaskSet("hr", list("uv")), TaskSet("shop", list("qrst"))])


def always_half(task, llm):
    agents.ask(llm, task)
    return 0.5


def in_parts(task, llm):
    agl.emit_reward({"letters": agents.letters(task, llm), "polite": 1, "other": 7}, primary_key="other")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"train": {"path": "a.jsonl", "weight": 2}}, "data.train: each source needs a name"),
        ({"train": {"a b": "a.jsonl"}}, "data.train: a source's name is text"),
        ({"train": {}}, "data.train: .*at least 1"),
        ({"train": {"hr": {"weight": 2}}}, r"data.train.hr: a source needs either a path, or a number of seeds"),
        ({"train": {"hr": {"path": "a", "seeds": 2}}}, r"data.train.hr: a source needs either"),
        ({"train": {"hr": {"path": "a", "weight": 0}}}, r"data.train.hr.weight: it should be greater than 0"),
        ({"val": {"hr": {"path": "a", "wieght": 1}}}, r"data.val.hr.wieght: unknown key. A source takes path, seeds"),
        ({"train": {"hr": 3}}, r"data.train.hr: it should be a path"),
        ({"train": {"hr": {"path": "a", "agent_config": {"a": 1}}}}, "go with an agent"),
        (
            {key: {"hr": {"path": "a", "agent": f"m:{key}"}} for key in ("train", "val")},
            "data.val.hr: its agent differs",
        ),
    ],
)
def test_a_malformed_source_is_refused_with_its_key(data, said):
    with pytest.raises(agl.InputError, match=said):
        load_config(MODEL | {"data": data})


def test_overrides_change_and_remove_sources_and_their_secrets_stay_out_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PASS", "hunter2-hunter2")
    hr = {"path": "a.jsonl", "agent": "m:A", "agent_config": {"key": "${oc.env:PASS}"}}
    config = load_config(
        MODEL | {"data": {"train": {"hr": hr, "shop": "b.jsonl"}}}, ["data.train.hr.weight=3", "data.train.shop=null"]
    )
    assert {name: each.weight for name, each in config.sources("train").items()} == {"hr": 3}
    assert list(load_config(config, ["data.train={other: c.jsonl}"]).data.train) == ["other"]
    (folder := RunFolder(tmp_path)).write_config(config)
    assert "hunter2" not in folder.config.read_text()
    assert folder.read_config_with_secrets().sources("train")["hr"].agent_config == {"key": "hunter2-hunter2"}


@pytest.mark.slow
async def test_each_source_has_its_share_its_agent_its_score_and_its_findings(fit, exported, tmp_path, capsys):
    both = AgentsBySource({None: agents.letters, "shop": always_half})
    settings = "train.batch_size=2", "train.val_samples=2"
    await fit(both, *settings, "train.steps=2", tasks=TRAIN, val=VAL)
    steps = await fit(both, *settings, "train.steps=6", tasks=TRAIN, val=VAL)

    trained = [each for each in exported() if each["mode"] == "train"]
    met = Counter((each["source"], each["task"]) for each in trained[::4])
    assert sorted(met[("hr", task)] for task in "abc") == [2, 3, 3] and all(met["shop", task] == 1 for task in "wxyz")
    assert {each["reward"] for each in trained if each["source"] == "shop"} == {0.5}
    last = steps[-1]
    assert (last["val/sources/shop/reward"], last["val/sources/shop/succeeded"], last["val/succeeded"]) == (0.5, 8, 12)
    assert last["val/reward"] == pytest.approx((2 * last["val/sources/hr/reward"] + 4 * 0.5) / 6)
    assert last["val/reward_low"] < last["val/reward"] < last["val/reward_high"]
    assert last["val/change"] == pytest.approx(last["val/reward"] - steps[0]["val/reward"])
    found = {(each.code, each.source) for each in await FolderView(tmp_path / "run").findings()}
    assert ("constant_rewards", "shop") in found and not {
        ("constant_rewards", "hr"),
        ("constant_rewards", None),
    } & found
    assert "shop 0.500)" in capsys.readouterr().out

    with pytest.raises(agl.InputError, match="hr, of weight 2"):
        await fit(both, *settings, "train.steps=7", tasks=Mix([TaskSet("hr", list("abc")), TRAIN.sources[1]]))


@pytest.mark.slow
async def test_a_weighted_source_counts_in_validation_by_its_weight(fit):
    weights = "data.val={hr: {path: a, weight: 3}, shop: b}"
    first, _ = await fit(AgentsBySource({None: agents.letters, "shop": always_half}), weights, val=VAL)
    assert first["val/reward"] == pytest.approx((3 * first["val/sources/hr/reward"] + 0.5) / 4)


@pytest.mark.slow
async def test_the_rate_in_the_metrics_is_the_one_that_moved_the_weights(fit, tmp_path):
    steps = await fit(
        agents.letters,
        "train.steps=4",
        "train.warmup_steps=2",
        "train.lr_schedule=linear",
        "train.save_every=1",
        "train.keep_checkpoints=9",
    )
    assert [step["train/lr"] for step in steps] == pytest.approx([0.5e-3, 1e-3, 2e-3 / 3, 1e-3 / 3])
    await fit(agents.letters, "train.lr=0.5e-3", name="plain")
    ours, plain = (
        load_file(tmp_path / name / "checkpoints/step-000001/model/model.safetensors") for name in ("run", "plain")
    )
    assert all((ours[name] - plain[name]).abs().max() < 1e-5 for name in plain)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
async def test_a_run_that_stops_improving_ends_early_and_more_patience_continues_it(fit, tmp_path, staleness):
    settings = "train.steps=20", "train.val_every=2", f"train.max_staleness={staleness}"
    for patience, last in ((2, 4), (2, 4), (3, 6)):
        steps = await fit(always_half, *settings, f"train.patience={patience}", val=["v", "w"])
        assert steps[-1]["step"] == RunFolder(tmp_path / "run").checkpoints.newest_step() == last
    assert json.loads((tmp_path / "run/summary.json").read_text())["val_change"]["verdict"] == "within noise"


@pytest.mark.slow
async def test_a_run_ends_at_its_target(fit):
    steps = await fit(
        agents.letters, "train.steps=30", "train.lr=1e-2", "train.val_every=1", "train.target_reward=0.8", val=range(12)
    )
    assert [step["val/reward"] >= 0.8 for step in steps] == [False] * (len(steps) - 1) + [True] and 1 < len(steps) < 30


@pytest.mark.slow
async def test_weighted_parts_are_the_reward_everywhere(fit, exported, tmp_path, capsys):
    (step,) = await fit(in_parts, "rollout.reward_weights={letters: 2, polite: -0.5, rare: 9}")
    assert step["train/reward"] == pytest.approx(2 * step["train/parts/letters"] - 0.5) and step["train/updated"]
    rewards = {each["rollout_id"]: each["reward"] for each in exported()}
    assert all(
        each["reward"] == pytest.approx(2 * each["calls"][0]["reward_parts"]["letters"] - 0.5) for each in exported()
    )
    async with FolderView(tmp_path / "run").reading() as store:
        assert {each["rollout_id"]: each["reward"] for each in (await store.find_rollouts())["rollouts"]} == rewards
    assert "rollout.reward_weights names rare, which no reward has had" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
async def test_a_run_starts_from_a_step_of_another_which_may_then_prune_it(fit, tmp_path, rank):
    settings = "train.lr=1e-2", "sampler.val_temperature=0", "train.val_every=1", f"model.lora_rank={rank}"
    earlier = await fit(agents.letters, *settings, "train.steps=2", "train.save_every=1", val=range(6))
    export_run(tmp_path / "run", tmp_path / "exported", None, step=1)

    def start(*more):
        return with_model_to_train(
            load_config({"model": {"name": str(tmp_path / "run")}}, [f"run.dir={tmp_path / 'next'}", *more])
        )

    name = start("model.step=1").model.name
    shutil.rmtree(tmp_path / "run/checkpoints/step-000001")
    assert start("model.step=1").model.name == name != start().model.name
    assert start("model.step=0").model.name == str(fit.model)
    kept, written = (load_file(f"{folder}/model.safetensors") for folder in (name, tmp_path / "exported"))
    assert all(kept[key].equal(written[key]) for key in written)
    later = await fit(agents.letters, *settings, f"model.name={name}", val=range(6), name="next")
    assert later[0]["val/reward"] == pytest.approx(earlier[1]["val/reward"]) != earlier[0]["val/reward"]
    assert start().model.name == name, "a run that has begun keeps its start"
    with pytest.raises(agl.InputError, match=r"model.step: choose a step that has a checkpoint: 2"):
        start("model.step=5")


def test_a_first_stage_has_its_own_algorithm_folder_and_tasks(tmp_path):
    stage = {"algorithm": {"name": "sft"}, "data": {"train": {"demos": "d.jsonl"}}, "train": {"steps": 3}}
    tree = MODEL | {"data": {"train": {"hr": "a.jsonl"}, "val": "v.jsonl"}, "first_stage": stage}
    config = load_config(tree, ["algorithm.variant=dapo", "train.lr=0.5", f"run.dir={tmp_path}/rl"])
    first = load_config(first_stage_tree(config))
    assert (first.algorithm.refill_rounds, first.train.steps, first.train.lr) == (0, 3, 0.5)
    assert (list(first.data.train), first.data.val, first.run.dir) == (
        ["demos"],
        "v.jsonl",
        f"{tmp_path}/rl-first-stage",
    )


@pytest.mark.parametrize(("main", "stage", "teacher"), [("grpo", "distill", "a/b"), ("distill", "sft", None)])
def test_only_a_first_stage_that_can_use_the_teacher_inherits_it(main, stage, teacher):
    tree = {"algorithm": {"name": main}, "teacher": {"name": "a/b"}, "first_stage": {"algorithm": {"name": stage}}}
    config = load_config(MODEL | tree, ["train.steps=3"])
    assert load_config(first_stage_tree(config)).teacher.name == teacher


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["first_stage.train.stpes=3"], "first_stage.train.stpes: unknown key"),
        (["first_stage.train.steps=3", "data.val=none.jsonl"], "data.val: there is no file"),
        (["train.patience=2", "data.val=null"], "train.patience: it goes by validation"),
        (["model.step=best"], "model.name is no run"),
        (["data.train={hr: none.jsonl}"], "data.train.hr: there is no file"),
        (["agent=null", "data.train={hr: {path: train.jsonl, agent: 'm:a'}}"], "data.val: no agent runs these tasks"),
        (["rollout.workers=0", "data.train={hr: {path: train.jsonl, agent: 'm:a'}}"], "needs the run's own workers"),
        (["rollout.reward_weights={a: 0}"], "every reward would be 0"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_read(tmp_path, overrides, said):
    result = run("train", write_project(tmp_path, "never/fetched"), *overrides)
    assert result.exit_code == 2 and said in result.stderr and not list(tmp_path.glob("run*"))


@pytest.mark.slow
def test_one_config_runs_sft_and_then_rl_on_sources_with_their_own_agents(tmp_path, tiny):
    file = write_project(tmp_path, tiny())
    demo = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "hello"}]}
    (tmp_path / "demos.jsonl").write_text(json.dumps(demo) + "\n")
    (tmp_path / "beside.py").write_text(
        "from tests.support.agents import ask\ndef two(task, llm):\n    ask(llm, task)\n    return 2.0\n"
    )
    tree = yaml.safe_load(file.read_text()) | {
        "data": {
            "train": {"hr": "train.jsonl", "shop": {"path": "train.jsonl", "agent": "beside:two"}},
            "val": {"shop": "val.jsonl"},
        },
        "first_stage": {"algorithm": {"name": "sft"}, "data": {"train": "demos.jsonl", "val": None}},
    }
    file.write_text(yaml.safe_dump(tree))
    settings = "train={val_every: 1, steps: 5, patience: 2}", "first_stage.train.steps=1"
    output = succeeds(command("train", file, *settings))
    start = tmp_path / "run-first-stage/models/run-first-stage-step-1"
    assert f"It starts from {start}." in output and "Stopped early, since no validation" in output
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert [step["val/sources/shop/reward"] for step in steps] == [2] * 3
    assert steps[1]["train/sources/hr/reward"] <= 1 < steps[1]["train/sources/shop/reward"]
    assert "which is within noise" in output and load_config(tmp_path / "run/config.yaml").model.name == str(start)
    assert succeeds(command("train", file, *settings)).count("Nothing to do") == 1
