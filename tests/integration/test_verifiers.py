"""Sources that name a verifiers environment, with the real package in its own Python."""

import json
import os
from pathlib import Path

import psutil
import pytest
import yaml

import agl_ray as agl
from agl_ray.contrib import VerifiersAgent
from agl_ray.types.calls import Reply
from tests.integration.test_dev_and_eval import run
from tests.support.runs import wait_until
from tests.support.upstream import upstream

pytestmark = [pytest.mark.anyio, pytest.mark.full]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Whatever is meant for another machine goes to a server of the test's own, which must get nothing."""
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="{ROOT}/tests/support/tasksets" exec "{ROOT}/.venv-verifiers/bin/python" "$@"'
    )
    python.chmod(0o700)

    def of(task=None, taskset=None, **env):
        return {
            "python": str(python),
            "env": {"taskset": {"id": "echo-words", "task": task or {}} | (taskset or {})} | env,
        }

    with upstream() as outside:
        connections, outside.verify_request = [], lambda *peer: connections.append(peer)
        for name in ("https_proxy", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, outside.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield of
        assert not connections


def write_config(tmp_path, settings, model="m", seeds=2):
    agent = {"agent": "agl_ray.contrib:VerifiersAgent", "agent_config": settings, "model": {"name": str(model)}}
    data = {"train": {"words": {"seeds": seeds}}, "val": {"words": {"seeds": seeds}}}
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(agent | {"data": data}))
    return config


def evaluate(tmp_path, settings, *options, seeds=2):
    with upstream() as server:
        config = write_config(tmp_path, settings, seeds=seeds)
        return run("eval", config, "--hosted", "hosted_vllm/m", "--api-base", server.url, *options), server.requests


def test_eval_takes_the_last_tasks_and_weighs_their_rewards(tmp_path, settings):
    result, requests = evaluate(tmp_path, settings(), "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["mean"] == pytest.approx(2 + 0.01 * len("re: Say word9"))
    assert sorted(body["messages"][-1]["content"] for body in requests) == ["Say word8", "Say word9"]
    assert not any(body.get("tools") for body in requests)  # verifiers' own default would offer a shell


def test_a_tasks_own_tool_is_offered_and_called(tmp_path, settings):
    result, requests = evaluate(tmp_path, settings({"has_tool": True}), seeds=1)
    assert result.exit_code == 0, result.output
    assert [tool["function"]["name"] for tool in requests[0]["tools"]] == ["add"]
    assert "word2" in str(requests[1]["messages"][-1]["content"])


def test_dev_shows_an_episode_with_its_rewards(tmp_path, settings, tiny):
    result = run("dev", write_config(tmp_path, settings(), tiny(), seeds=1), "sampler.max_tokens=4")
    assert result.exit_code == 0, result.output
    assert "Say word0" in result.stdout and "repeats" in result.stdout


@pytest.mark.parametrize(
    ("task", "said"), [({"asks_default_judge": True}, "nothing is sent to"), ({"is_broken": True}, "ZeroDivisionError")]
)
def test_a_fault_in_the_reward_is_named_and_is_not_the_models(tmp_path, settings, task, said):
    result, _ = evaluate(tmp_path, settings(task), seeds=1)
    assert result.exit_code == 1 and said in " ".join(result.output.split()) and "RewardError" in result.output


async def test_training_goes_on_when_the_environments_process_is_killed(fit, exported, settings):
    def programs():
        return [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]

    async def kill_once(prompt, sampling, *_):
        for program in () if killed else set(programs()) - before:
            killed.append(program)
            program.kill()
        return Reply([20, 21, sampling.stop_ids[0]], [-1.0] * 3, "stop"), 0

    killed, before = [], set(programs())
    agent = VerifiersAgent(settings(taskset={"size": None}) | {"limit": 4})
    (step,) = await fit(agent, "algorithm.group_size=2", tasks=[{"seed": 3}], generate=kill_once)
    assert len(killed) == 1 and (step["rollouts/succeeded"], step["rollouts/retried"]) == (2, 2)
    first, second = exported()
    assert first["reward"] == second["reward"] == pytest.approx(0.01 * len(first["calls"][0]["text"].strip()))


def test_tasks_beyond_the_taskset_or_in_both_sets_are_refused(settings):
    before = set(psutil.Process().children())
    with VerifiersAgent(settings()).task_checker() as check:
        wait_until(lambda: set(psutil.Process().children()) <= before)
        for seed in (6, 6, 10**9 + 2):
            check({"seed": seed})
        with pytest.raises(ValueError, match="only 10 tasks"):
            check({"seed": 10})
        with pytest.raises(ValueError, match="a training task too"):
            check({"seed": 10**9 + 3})


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"taskset": {"id": "no-such-words"}}, "'no-such-words' not found"),
        ({"taskset": {"size": None}}, "agent_config.limit"),
        ({"task": {"judges": [{"id": "reference"}]}}, "would send the episodes to"),
        ({"agent": {"harness": {"id": "bash"}}}, "runs code that the model writes"),
        ({"id": "user-sim"}, "these do: assistant, user"),
    ],
)
def test_an_environment_that_cannot_be_used_is_refused(settings, given, said):
    with pytest.raises(agl.InputError, match=said):
        VerifiersAgent(settings(**given)).task_checker().__enter__()


@pytest.mark.parametrize(("python", "said"), [(os.devnull, "cannot be run"), (ROOT / ".venv/bin/python", "verifiers")])
def test_a_python_without_verifiers_is_refused(python, said):
    with pytest.raises(agl.InputError, match=said):
        VerifiersAgent({"python": str(python), "env": {}}).task_checker().__enter__()


def test_a_taskset_that_never_loads_is_refused_and_its_process_ended(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n")
    python.chmod(0o755)
    monkeypatch.setattr("agl_ray.contrib.verifiers_agent._START_S", 1)
    monkeypatch.setattr("agl_ray.contrib.verifiers_agent._CLEAN_UP_S", 0)
    agent = VerifiersAgent({"python": str(python), "env": {}})
    with pytest.raises(agl.InputError, match="did not load in 1 s"), agent.task_checker():
        pass
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
