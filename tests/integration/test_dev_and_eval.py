"""`agl init`, `agl dev` and `agl eval`."""

import json
import re

import pytest
from typer.testing import CliRunner

from agl_ray.cli import app
from agl_ray.runs.intervals import interval
from tests.support import agents
from tests.support.configs import load_config
from tests.support.runs import agl, succeeds, write_project
from tests.support.upstream import upstream


def test_init_writes_a_project_and_never_over_one(tmp_path):
    folder = tmp_path / "my: ${project}"
    assert CliRunner().invoke(app, ["init", str(folder)]).exit_code == 0
    config = load_config(folder / "config.yaml")
    assert (config.agent, config.run.dir) == (f"{folder}/agent.py:solve", "runs/my: ${project}")
    (folder / "agent.py").write_text("mine")
    again = CliRunner().invoke(app, ["init", str(folder)])
    assert again.exit_code == 2 and "already has agent.py" in again.stderr
    assert (folder / "agent.py").read_text() == "mine"


@pytest.mark.slow
def test_dev_shows_a_new_projects_rollouts_and_keeps_nothing(tmp_path, tiny):
    succeeds(agl("init", "demo", cwd=tmp_path))
    shown = succeeds(agl("dev", "demo/config.yaml", f"model.name={tiny()}", "-n", 2, cwd=tmp_path))
    assert shown.count("user: Let's play a game") == 2
    assert shown.count("succeeded, reward 0, advantage +0.00") == shown.count("assistant [") == 8
    assert "Nothing would be trained." in shown and "constant_rewards" in shown
    assert [path.name for path in tmp_path.iterdir()] == ["demo"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("command", ["dev", "eval"])
def test_a_task_that_the_agent_refuses_is_named_before_the_model_is_looked_for(command, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"text": "a"}\n{"txet": "b"}\n')
    keys = {"agent": ["echo", "{task.text}"], "command": {"verifier": ["true"]}, "model": {"name": str(tmp_path)}}
    (config := tmp_path / "c.yaml").write_text(
        json.dumps(keys | {"data": dict.fromkeys(["train", "val"], "tasks.jsonl")})
    )
    refused = run(command, config)
    assert refused.exit_code == 2 and "task 2 cannot be used" in refused.stderr


@pytest.mark.slow
@pytest.mark.anyio
async def test_dev_counts_what_the_first_step_would_train(tmp_path, tiny, fit):
    shown = run("dev", write_project(tmp_path, tiny(), "TwoTurns")).stdout
    (step,) = await fit(agents.TwoTurns)
    counts = re.search(r"on (\d+) sampled tokens of 8 rollouts.* (\d+) tokens, or (\d+) as", shown).groups()
    assert list(map(int, counts)) == [step[f"tokens/{key}"] for key in ("sampled", "flat", "computed")]


@pytest.mark.slow
def test_dev_shows_the_error_of_a_broken_agent_and_fails(tmp_path, tiny):
    result = run("dev", write_project(tmp_path, tiny(), "broken"), "-n", 1)
    assert result.exit_code == 1 and "agent_errors" in result.stdout and "KeyError: 'misspelt'" in result.stdout


def fails_on_w(task, llm):
    agents.ask(llm, task)
    print("noise")
    return {"v": 1.0, "x": -1.0}[task]


@pytest.mark.slow
def test_eval_counts_a_failure_as_the_lowest_reward(tmp_path, tiny):
    config = write_project(tmp_path, tiny(), val=["v", "v", "w", "x"])
    report = json.loads(run("eval", config, f"agent={__name__}:fails_on_w", "-k", 3, "--json").stdout)
    assert (report["mean"], report["failed"], report["rollouts"]) == (0, 3, 12)
    assert report["pass_at"] == {"1": 0.5, "2": 0.5, "3": 0.5}
    assert report["interval"] == pytest.approx(interval([1, 1, -1, -1]))


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("rank", [0, 4])
async def test_eval_of_a_run_gives_what_its_own_validation_gave(tmp_path, fit, rank):
    settings = "train.steps=3", "train.lr=1e-2", "sampler.val_temperature=0", f"model.lora_rank={rank}"
    steps = await fit(agents.letters, *settings, val=list("uvwxyz"))
    (tasks := tmp_path / "tasks.json").write_text(json.dumps(list("uvwxyz")))
    command = "eval", tmp_path / "run", "agent=tests.support.agents:letters", "--tasks", tasks, "--json"
    scores = [json.loads(run(*command, *step).stdout)["mean"] for step in (["--step", 0], [])]
    assert scores == pytest.approx([steps[0]["val/reward"], steps[3]["val/reward"]]) and scores[0] != scores[1]
    assert "a step that has a checkpoint: 3." in run(*command, "--step", 2).stderr


@pytest.mark.slow
def test_eval_scores_a_hosted_model(tmp_path):
    config = write_project(tmp_path, "never/fetched")
    with upstream() as server:
        result = run("eval", config, "--hosted", "hosted_vllm/theirs", "--api-base", server.url, "--limit", 1)
    assert "hosted_vllm/theirs: 1 rollouts of 1 tasks" in result.stdout and "no_model_calls" not in result.stderr
    assert [(body["model"], body["max_tokens"]) for body in server.requests] == [("theirs", 6)]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["data.val=null"], "--tasks FILE"),
        (["agent=null"], "agent: missing"),
        (["--step", 1], "give a run folder"),
        (["--api-base", "http://127.0.0.1:1"], "goes with --hosted"),
        (["--tasks", "none.jsonl"], "--tasks: there is no file"),
    ],
)
def test_eval_refuses_bad_input_before_it_reads_the_model(tmp_path, arguments, said):
    result = run("eval", write_project(tmp_path, "never/fetched"), *arguments)
    assert result.exit_code == 2 and said in result.stderr
