"""Commands as agents, and the examples for other SDKs."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.config.tasks import check_tasks
from agl_ray.litagent.configured import agent_of
from agl_ray.litagent.source import AgentName, resolve_agent
from agl_ray.types.errors import RewardError
from tests.support import runs
from tests.support.configs import load_config
from tests.support.episodes import saying
from tests.support.runs import ROOT, is_running, read_lines, succeeds, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
LLM = {"main_llm": agl.LLM(endpoint="http://127.0.0.1:9/rollout/r/attempt/a/v1", model="m")}
# A child, and a daemon that has left its parent and its session.
FAMILY = 'sleep 600 & echo $! >>"$0"; (setsid sleep 600 & echo $! >>"$0"); echo $$ >>"$0"; wait'


def python(code):
    return ["python", "-c", code]


def family_in(file):
    wait_until(lambda: file.exists() and len(file.read_text().split()) == 3, 30)
    return [psutil.Process(int(pid)) for pid in file.read_text().split()]


async def test_a_command_gets_a_fresh_folder_the_endpoint_and_the_task_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")
    (files := tmp_path / "files").mkdir()
    (files / "given.txt").write_text("given")
    report = "print(json.dumps([sys.argv[1:], os.listdir(), dict(os.environ), os.getcwd()])); open('left', 'w')"
    keep = "shutil.copy(os.environ['AGL_OUTPUT_FILE'], sys.argv[1]); print(os.environ['OPENAI_API_KEY'])"
    agent = agl.CommandAgent(
        [*python(f"import json, os, sys; {report}"), "{task.text}", "n={task.n}"],
        [*python(f"import os, shutil, sys; {keep}; print(len(os.listdir()) / 4)"), str(tmp_path / "out")],
        files=files,
    )
    text = "$(touch hacked); `touch hacked` 'é\" {task.n}\n"
    assert [await agent.rollout_async({"text": text, "n": [1]}, LLM, None) for _ in range(2)] == [0.5, 0.5]
    arguments, listed, env, folder = json.loads((tmp_path / "out").read_text())
    assert (arguments, listed, Path(folder).exists()) == ([text, "n=[1]"], ["given.txt"], False)
    assert env["OPENAI_BASE_URL"] == env["ANTHROPIC_BASE_URL"] + "/v1" == LLM["main_llm"].endpoint
    assert (env["OPENAI_API_KEY"], env["ANTHROPIC_API_KEY"], "AGL_TOKEN" in env) == ("unused", "unused", False)


@pytest.mark.parametrize(
    ("command", "verifier", "error"),
    [
        (python("raise SystemExit('no luck')"), ["echo", "1"], "no luck\nThe agent's command exited with 1"),
        (["true"], python("1 / 0"), "ZeroDivisionError.*\nThe verifier exited with 1"),
        (["true"], ["echo", "nan"], "last line is no number"),
    ],
)
async def test_a_failure_is_an_error_and_never_a_zero(command, verifier, error):
    with pytest.raises((RuntimeError, RewardError), match=error):
        await agl.CommandAgent(command, verifier).rollout_async("task", LLM, None)


async def test_the_timeout_ends_the_whole_process_tree(store, tmp_path):
    runner = agl.LitAgentRunner(agl.DummyTracer())
    runner.init(agl.CommandAgent(["sh", "-c", FAMILY, str(tmp_path / "pids")], ["echo", "1"]))
    runner.init_worker(0, store)
    await store.add_resources(LLM)
    rollout = await store.enqueue_rollout("task", config=agl.RolloutConfig(timeout_seconds=2))
    _, family = await asyncio.gather(runner.run_queue(), asyncio.to_thread(family_in, tmp_path / "pids"))
    assert (await store.get_latest_attempt(rollout.rollout_id)).status == "timeout"
    assert wait_until(lambda: not any(map(is_running, family)), 10)


def test_no_process_outlives_a_caller_that_is_killed(tmp_path):
    code = "import asyncio, sys, agl_ray; asyncio.run(agl_ray.run_command(sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", code, "sh", "-c", FAMILY, tmp_path / "pids"]) as caller:
        family = family_in(tmp_path / "pids")
        caller.kill()
    assert wait_until(lambda: not any(map(is_running, family)), 10)


@pytest.mark.parametrize(
    ("keys", "task", "named"),
    [
        ({"agent": ["sh", "-c", "echo {task}"]}, "a", "would be run as code"),
        ({"agent": ["env", "bash", "-o", "pipefail", "-ec", "echo '{task.text}'"]}, "a", "would be run as code"),
        ({"agent": ["bash", "-euo", "pipefail", "-cx", "echo {task}"]}, "a", "would be run as code"),
        ({"agent": ["python", "-W", "ignore", "-c", "print('{task}')"]}, "a", "would be run as code"),
        ({"agent": ["perl", "-e", "1;", "-e", "{task}"]}, "a", "would be run as code"),
        ({"agent": ["python", "slove.py"]}, "a", "there is no slove.py"),
        ({"agent": ["python solve.py"]}, "a", "an item of its own"),
        ({"agent": ["{task}"]}, "a", "there is no program"),
        ({"agent": ["echo", "{task.text}"]}, {"txet": "a"}, "task 1 cannot be used: .*{task.text}"),
        ({"agent": ["echo", "{task}"]}, "--help", "taken for an option"),
        ({"agent": ["echo", "{task}"]}, "a\0b", "AGL_TASK_FILE"),
        ({"agent": ["echo"], "command": {}}, "a", "command.verifier: missing"),
        ({"agent": "my:agent"}, "a", "only if `agent` is a list"),
        ({"agent": []}, "a", "^agent: "),
    ],
)
def test_what_cannot_be_run_safely_is_refused_before_the_run(keys, task, named):
    with pytest.raises(agl.InputError, match=named):
        config = load_config({"model": {"name": "m"}, "command": {"verifier": ["true"]}} | keys)
        with agent_of(config, []).task_checker() as check:
            check_tasks("data.train", [task], check)


def test_a_config_names_scripts_beside_it_and_may_leave_out_quotes(tmp_path):
    (tmp_path / "solve.py").touch()
    (tmp_path / "out.txt").touch()
    (tmp_path / "c.yaml").write_text("model: {name: m}\nagent: [python, solve.py, {task}, 5, out.txt, '\\${HOME}']\n")
    config = load_config(tmp_path / "c.yaml")
    assert config.agent == ["python", str(tmp_path / "solve.py"), "{task}", "5", "out.txt", "${HOME}"]
    assert load_config(config) == config


@pytest.mark.full
def test_the_shipped_command_trains_on_ray_behind_a_token(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    sizes = ["train.steps=1", "train.batch_size=2", "sampler.max_tokens=6", "rollout.workers=1", "data.val=null"]
    succeeds(runs.agl("train", "configs/hello-command.yaml", f"model.name={tiny()}", f"run.dir={tmp_path}/run", *sizes))
    (step,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert (step["rollouts/succeeded"], step["calls/total"]) == (8, 8)


@pytest.mark.parametrize("name", ["openai_agents", "langgraph", "anthropic"])
async def test_an_sdk_example_runs_its_tool_and_its_turns_share_their_tokens(episode, shaped, store, name):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call>'
    tokenizer = AutoTokenizer.from_pretrained(shaped("qwen3"))
    runner = agl.LitAgentRunner(agl.AgentOpsTracer())
    runner.init(resolve_agent(AgentName(f"with_{name}.py:solve", (ROOT / "recipes/sdks",))))
    runner.init_worker(0, store)
    async with episode(saying(tokenizer, call, "It is 42."), shaped("qwen3")) as one:
        llm = agl.ProxyLLM(endpoint=f"{one.root}/v1", model="tiny", api_key="unused")
        rollout = await runner.step({"question": "20 + 22?", "answer": "42"}, resources={"main_llm": llm})
    _, second = await store.get_calls(rollout.rollout_id, rollout.attempt.attempt_id)
    assert "<tool_response>\n42\n</tool_response>" in tokenizer.decode(second.call.prompt_ids)
    assert not second.forked
    triplets = agl.TracerTraceToTriplet()(await store.query_spans(rollout.rollout_id))
    assert [triplet.reward for triplet in triplets] == [None, 1]
