"""The recipes that lead from a baseline to a served model, and that sweep a setting."""

import json
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from tests.e2e.test_docs import blocks, in_shell
from tests.support.runs import AGL, ROOT, agl, ray_head, read_lines, started, succeeds, wait_until, write_project


@pytest.fixture
def recipe(tmp_path):
    return shutil.copytree(ROOT / "recipes/sql", tmp_path / "sql", ignore=shutil.ignore_patterns("data", "runs"))


@pytest.mark.slow
def test_no_question_is_in_two_splits_and_a_query_can_only_read(recipe):
    in_shell("python make_data.py", recipe)
    rows = [row for file in (recipe / "data").glob("*.jsonl") for row in read_lines(file)]
    questions = [row.get("question") or row["messages"][1]["content"] for row in rows]
    assert len(set(questions)) == len(questions) > 600
    refused = [
        "DELETE FROM employees",
        "ATTACH 'x.db' AS x",
        "SELECT count(*) FROM employees a, employees b, employees c",
    ]
    program = f"""
import sqlite3, pytest, agent
for query in {refused}:
    pytest.raises(sqlite3.Error, agent.run_query, "hr", query)
"""
    in_shell(f"python -c {shlex.quote(program)}", recipe)


@pytest.mark.full
def test_the_tutorial_runs_and_rl_gains_over_sft_on_unseen_questions(recipe):
    *steps, host, ask = blocks("recipes/sql/README.md", "sh")
    began = time.monotonic()
    for step in steps:
        print(
            step, in_shell(step.replace("cd recipes/sql", ""), recipe), f"{time.monotonic() - began:.0f} s", flush=True
        )
    evaluations = (recipe / "runs/evals" / name for name in ("sft", "rl"))
    report = json.loads(succeeds(agl("compare", *evaluations, "--json")))
    assert report["interval"][0] > 0 and report["parts"]["correct"]["interval"][0] > 0
    with started([*AGL, *shlex.split(host)[1:]], log := recipe / "log", cwd=recipe):
        wait_until(lambda: "Serving" in log.read_text() or "error" in log.read_text())
        print(answer := in_shell(ask, recipe), f"{time.monotonic() - began:.0f} s")
    assert answer.startswith("[(")


@pytest.mark.full
def test_a_sweep_gives_each_trial_a_folder_and_reports_its_validations(tmp_path, tiny):
    config = write_project(tmp_path, tiny())
    command = [sys.executable, "-m", "recipes.sweep.sweep", config, "train.steps=2", "train.val_every=1"]
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    with ray_head("--num-cpus=2") as (environment, _):
        output = succeeds(subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True))
    trials = [read_lines(file) for file in (tmp_path / "runs/sweep/tune").glob("*/result.json")]
    assert sorted(trial[0]["config"]["train.lr"] for trial in trials) == [1e-5, 1e-4] and "The best is" in output
    for trial in trials:
        steps = read_lines(f"{trial[0]['folder']}/metrics.jsonl")
        assert [(each["step"], each["val/reward"]) for each in trial] == [
            (each["step"], each["val/reward"]) for each in steps
        ]
        assert steps[-1]["step"] == 2 and steps[-1]["train/lr"] == trial[0]["config"]["train.lr"]
