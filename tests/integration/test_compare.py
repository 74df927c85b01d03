"""`agl compare`, the folder that `agl eval` keeps, and where a change is said to be within noise."""

import asyncio
import json

import pytest

from agl_ray.runs.folder import RunFolder
from agl_ray.runs.intervals import paired_difference
from agl_ray.runs.model_card import model_card
from tests.integration.test_dev_and_eval import run
from tests.support.runs import read_lines, write_project
from tests.support.validated import solving, write_validated_run

STEPS = {0: solving(range(4), range(10)), 2: solving(range(18), range(1, 11)), 4: solving(range(5), range(10))}


@pytest.fixture
def written(tmp_path):
    return lambda name, steps, *more: asyncio.run(write_validated_run(tmp_path / name, "a/b", steps, *more))


def compared(*arguments):
    result = run("compare", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_one_run_is_compared_from_step_0_to_its_best_by_source_part_and_task(written):
    report = compared(folder := written("a", STEPS))
    expected = paired_difference(*([reward for *_, reward in STEPS[step]] for step in (0, 2)))
    assert (report["difference"], *report["interval"]) == pytest.approx((14 / 40, *expected.interval))
    assert report["steps"] == {"a": 0, "b": 2} and "best of 2 validations" in report["notes"][0]
    assert {name: each["verdict"] for name, each in report["sources"].items()} == {
        "hr": "better",
        "shop": "within noise",
    }
    assert {name: each["difference"] for name, each in report["parts"].items()} == {"right": 0.35, "tidy": 0}
    assert [each["task"] for each in report["worse"]] == ["shop 0"] and len(report["better"]) == 15
    shown = run("compare", folder).stdout
    assert "0.350 -> 0.700, +0.350 (95% interval +0." in shown and "and 5 more" in shown
    assert compared(folder, "--step-b", 4)["verdict"] == "within noise"


def test_tasks_pair_by_their_content_and_all_that_is_left_out_or_differs_is_said(written):
    a = written("a", {0: [(None, {"q": 1, "r": 2}, 0.0), (None, "b", 1.0), (None, "only a", 1.0)]})
    rows = [("hr", "b", None), ("hr", "only b", 0.0), ("hr", {"r": 2, "q": 1}, 1.0), ("hr", {"q": 1, "r": 2}, 0.0)]
    report = compared(a, written("b", {0: rows}, "sampler.val_temperature=0"))
    assert (report["tasks"], report["a"], report["b"], report["only_in_a"], report["only_in_b"]) == (2, 0.5, 0.25, 1, 1)
    notes = " ".join(report["notes"])
    assert (
        "sampler.val_temperature is null in A and 0.0 in B" in notes and "0 rollouts failed in A, and 1 in B" in notes
    )


def test_what_cannot_be_compared_is_refused_with_a_way_out(written, tmp_path):
    a, other = written("a", STEPS), written("other", {0: [(None, "x", 1.0)]})
    for arguments, said in (
        ([a, other], "no task in common"),
        ([other], "only one score"),
        ([a, "--step-b", 3], "Choose one of 0, 2, 4"),
        ([written("none", {})], "has no validation"),
        ([tmp_path], "not a run folder"),
    ):
        result = run("compare", *arguments)
        assert result.exit_code == 2 and said in result.stderr


def test_explain_and_the_card_say_whether_a_change_is_within_noise(written):
    folder = RunFolder(written("a", STEPS))
    explained = run("explain", folder.path).stdout
    assert "val/reward: 0.350 [0.221, 0.505] at first" in explained and "source hr: 0.200" in explained
    assert "+0.025 (95% interval" in explained and "more than noise" not in explained
    cards = [model_card(folder, folder.logged_steps(), step, False, [], False) for step in (2, 4)]
    assert ["which is more than noise.\n" in card for card in cards] == [True, False] and "| hr | 0.900 |" in cards[0]


@pytest.mark.slow
def test_an_evaluation_is_kept_for_export_and_comparison(tmp_path, tiny):
    config, sources = write_project(tmp_path, tiny()), "data.val={hr: train.jsonl, shop: val.jsonl}"
    a, b = (json.loads(run("eval", config, sources, "-k", 2, f"run.seed={seed}", "--json").stdout) for seed in (0, 1))
    assert b["folder"] == a["folder"] + "-2" and a["folder"].startswith(f"{tmp_path}/evals/run-")
    assert not (tmp_path / "run").exists() and a["pass_at_interval"]["2"][1] > a["pass_at"]["2"]
    report = compared(a["folder"], b["folder"])
    assert report["difference"] == pytest.approx(b["mean"] - a["mean"]) != 0
    assert report["sources"]["hr"]["a"] == pytest.approx(a["sources"]["hr"]["mean"]) and not report["notes"]
    assert run("export", a["folder"], "--rollouts", tmp_path / "kept.jsonl").exit_code == 0
    assert [(each["source"], len(each["calls"])) for each in read_lines(tmp_path / "kept.jsonl")] == [("hr", 1)] * 4 + [
        ("shop", 1)
    ] * 4
    for arguments, said in (
        (["train", config, f"run.dir={a['folder']}"], "holds an evaluation"),
        (["eval", config, "--out", a["folder"]], "Name a new folder"),
        (["export", a["folder"], "--model", tmp_path / "m"], "has rollouts but no weights"),
    ):
        result = run(*arguments)
        assert result.exit_code == 2 and said in result.stderr
