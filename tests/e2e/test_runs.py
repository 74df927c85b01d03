"""Whole runs on Ray, started as a user starts them."""

import asyncio
import importlib.util
import ipaddress
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch

from agl_ray.store import LightningStoreClient
from tests.support.chaos import Ordeal
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import (
    AGL,
    RAY,
    ROOT,
    agl,
    free_port,
    is_running,
    ray_head,
    read_lines,
    started,
    succeeds,
    wait_until,
    write_project,
)

pytestmark = pytest.mark.slow
CONTRACT_KEYS = {
    "step", "train/reward", "time/step_s", "tokens/sampled", "tokens/flat", "tokens/computed", "policy/logprob_gap",
    "rollouts/succeeded", "rollouts/failed", "rollouts/retried",
}  # fmt: skip


def status_of(run):
    return json.loads(succeeds(agl("status", run, "--json")))


def read(url):
    """Ray's own routes want its token."""
    token = os.environ.get("RAY_AUTH_TOKEN") or (Path.home() / ".ray/auth_token").read_text().strip()
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as response:
        return response.read().decode()


def assert_trained_on_fresh_weights(run, steps):
    _, *trained = read_lines(run / "metrics.jsonl")
    assert [(step["step"], step["train/updated"]) for step in trained] == [(n + 1, 1) for n in range(steps)]
    assert max(step["policy/logprob_gap"] for step in trained) < 1e-3  # stale weights would give about 1
    return trained


def test_hello_learns_and_its_exported_model_gives_the_recorded_logprobs(tmp_path, smol):
    run, model, rollouts = tmp_path / "run", tmp_path / "model", tmp_path / "rollouts.jsonl"
    result = agl("train", ROOT / "configs/hello.yaml", f"run.dir={run}", "model.precision=fp32")
    assert len(succeeds(result).splitlines() + result.stderr.splitlines()) < 18  # none of Ray's logs
    assert "finding" not in result.stdout and json.loads(succeeds(agl("explain", run, "--json")))["findings"] == []
    summary = json.loads((run / "summary.json").read_text())
    assert summary["val_reward_first"] < 0.5 and summary["val_reward_last"] >= 0.9
    for step in read_lines(run / "metrics.jsonl")[1:]:
        assert step.keys() >= CONTRACT_KEYS
        assert step["policy/logprob_gap"] < 1e-3
        assert (step["rollouts/succeeded"], step["rollouts/reloaded"]) == (64, 0)

    succeeds(agl("export", run, "--model", model, "--rollouts", rollouts))
    calls = [call for rollout in read_lines(rollouts) for call in rollout["calls"]]
    for version, folder in ((0, smol), (8, model)):
        plain = plain_model(folder)
        sampled = [call for call in calls if call["version"] == version]
        assert len(sampled) >= 24
        for call in sampled[:6]:
            expected = plain_logprobs(plain, call["prompt_ids"], call["output_ids"])
            np.testing.assert_allclose(call["logprobs"], expected, atol=1e-3)


def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(tmp_path, tiny):
    run, pids = tmp_path / "run", tmp_path / "pids"
    pids.touch()
    config = write_project(tmp_path, tiny(), "waits_with_a_child", tasks=[str(pids)])
    with started([*AGL, "train", config], tmp_path / "log") as driver:
        wait_until(lambda: len(pids.read_text().split()) == 4 or not is_running(driver))
        status, family = status_of(run), driver.children(recursive=True)
        assert (status["state"], status["step"]) == ("running", 0)
        roles = {process["role"]: process["pid"] for process in status["processes"]}
        assert set(roles) == {"driver", "store", "proxy", "sampler", "worker", "learner"}
        assert {*roles.values(), *map(int, pids.read_text().split())} <= {each.pid for each in [driver, *family]}
        assert asyncio.run(LightningStoreClient(status["store_url"]).statistics())["total_rollouts"] == 2 + 4
        for url in (status["dashboard_url"], status["store_url"]):
            assert httpx.get(f"{url}/dashboard/api/health", trust_env=False).status_code == 401
        key = {"Authorization": f"Bearer {status['token']}"}
        health = httpx.get(f"{status['dashboard_url']}/dashboard/api/health", headers=key, trust_env=False, timeout=60)
        assert {part["role"] for part in health.json()["parts"]} == {*roles}
        wait_until(
            lambda: re.search(r'^ray_agl_metric{.*key="val/succeeded".*} 2.0$', read(status["metrics_url"]), re.M), 90
        )
        assert_keeps_to_this_machine([driver, *family])

        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
        assert [process for process in family if is_running(process)] == []
    assert "Traceback" not in (tmp_path / "log").read_text()
    urls = dict.fromkeys(f"{role}_url" for role in ("proxy", "store", "dashboard", "metrics"))
    assert status_of(run) == {"state": "interrupted", "step": 0, **urls, "processes": []}

    pids.unlink()
    succeeds(agl("train", config))
    assert_trained_on_fresh_weights(run, 2)
    assert status_of(run)["state"] == "done"


def assert_keeps_to_this_machine(processes):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    for process in filter(is_running, processes):
        for connection in process.net_connections("tcp"):
            assert is_loopback((connection.raddr or connection.laddr).ip), (process.cmdline(), connection)
    commands = {each: str(each.cmdline()) for each in filter(is_running, processes)}
    assert not any("dashboard/dashboard.py" in command for command in commands.values())  # it may query cloud metadata
    (gcs,) = [each for each, command in commands.items() if "gcs_server" in command]
    assert Path(gcs.environ()["HOME"], "ray_bootstrap_config.yaml").exists()


@pytest.mark.full
def test_an_agent_that_raises_on_what_it_cannot_parse_learns(tmp_path, smol):
    settings = ["agent=tests.support.agents:strict_parser", f"run.dir={tmp_path}", "train.steps=4"]
    print(succeeds(agl("train", ROOT / "configs/hello.yaml", *settings)))
    steps = read_lines(tmp_path / "metrics.jsonl")
    assert steps[1]["rollouts/failed"] > 16 and steps[-1]["rollouts/failed"] < 8
    assert steps[0]["val/reward"] < 0.5 and steps[-1]["val/reward"] > 0.8


@pytest.mark.full
def test_a_worker_that_dies_costs_a_retry_and_an_agent_that_hangs_has_failed(tmp_path, tiny):
    config = write_project(tmp_path, tiny(), "with_mishaps", tasks=["die", "hang", "fine"], val=["hang"])
    web_proxy = os.environ | {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}  # closed
    succeeds(agl("train", config, "train.steps=1", "rollout.timeout_s=8", "algorithm.group_size=2", env=web_proxy))
    start, step = read_lines(tmp_path / "run/metrics.jsonl")
    assert (start["val/failed"], start["val/missing"], start["val/retried"]) == (1, 0, 0)
    assert (step["rollouts/missing"], step["train/updated"]) == (0, 1)
    assert step["rollouts/succeeded"] >= 4  # one that hangs gets a second try only if its neighbour kills their worker
    assert step["rollouts/retried"] >= 2


@pytest.mark.full
def test_fit_trains_an_agent_defined_in_the_script_from_a_running_event_loop(tmp_path, tiny):
    (tmp_path / "script.py").write_text(
        f"""
import asyncio
import openai
import agl_ray as agl

@agl.rollout
async def shout(task, llm):
    async with openai.AsyncOpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        chunks = await client.chat.completions.create(model=llm.model, messages=[task], stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    return sum(map(str.isupper, text))

async def cell():
    config = {{"model": {{"name": {str(tiny())!r}, "precision": "fp32"}}, "run": {{"dir": "run"}},
              "train": {{"steps": 2, "batch_size": 4}}, "sampler": {{"max_tokens": 8, "engine": "torch"}}}}
    tasks = [{{"role": "user", "content": "hello"}}]
    agl.Trainer(algorithm=agl.GRPO(config)).fit(shout, tasks, val_dataset=tasks)

asyncio.run(cell())
"""
    )
    succeeds(subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600))
    assert_trained_on_fresh_weights(tmp_path / "run", 2)


@pytest.mark.vllm
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
def test_two_steps_through_serve_with_vllm(tmp_path, tiny):
    config = write_project(tmp_path, tiny(), "TwoTurns")
    assert "vllm replicas 1" in succeeds(agl("train", config, "sampler.engine=vllm"))
    assert_trained_on_fresh_weights(tmp_path / "run", 2)


@pytest.mark.parametrize(
    "engine", [pytest.param("torch", marks=pytest.mark.full), pytest.param("vllm", marks=pytest.mark.vllm)]
)
def test_a_frozen_model_stays_the_starting_one_on_ray(tmp_path, tiny, engine):
    pytest.importorskip(engine)
    config, exported = write_project(tmp_path, tiny(), "with_a_customer"), tmp_path / "rollouts.jsonl"
    succeeds(agl("train", config, f"sampler.engine={engine}", "models.customer=frozen", "train.lr=1e-2"))
    succeeds(agl("export", tmp_path / "run", "--rollouts", exported))
    policy, customer = read_lines(exported)[-1]["calls"]
    for call, is_the_starting_model in ((policy, False), (customer, True)):
        expected = plain_logprobs(plain_model(tiny()), call["prompt_ids"], call["output_ids"], call["temperature"])
        assert np.allclose(call["logprobs"], expected, atol=0.02) == is_the_starting_model


@pytest.mark.vllm
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs two GPUs, or none: gloo then stands in for NCCL")
def test_vllm_gets_its_weights_by_broadcast_and_comes_back_from_a_kill(tmp_path, tiny):
    with Ordeal(tmp_path, tiny(), 8, ["sampler.engine=vllm"]) as ordeal:
        ordeal.wait(lambda: ordeal.steps() > 2)
        engine = psutil.Process(ordeal.parts("sampler")[0]["pid"]).children(recursive=True)
        assert ordeal.recover(ordeal.kill("sampler", random.Random(0)))
        assert engine and not any(map(is_running, engine)), "they would hold on to the GPU"
        ordeal.finish()
    log = (tmp_path / "run/logs/sampler-0.log").read_text()
    assert "version 1 by broadcast" in log and "version 8 by broadcast" in log


@pytest.mark.full
def test_an_agent_has_packages_and_variables_of_its_own(tmp_path, tiny):
    (package := tmp_path / "elsewhere/only_for_agents").mkdir(parents=True)
    (package / "__init__.py").write_text("VALUE = 3\n")
    (tmp_path / "picky.py").write_text("""
import os, httpx, only_for_agents, agl_ray as agl
from tests.support.agents import ask

@agl.rollout
def agent(task, llm):
    ask(llm, task)
    first, second = (httpx.Client()._transport._pool._ssl_context for _ in range(2))
    assert first is second, "a worker's clients share their certificates"
    return only_for_agents.VALUE + float(os.environ["BONUS"])
""")
    environment = json.dumps({"py_modules": [str(package)], "env_vars": {"BONUS": "0.5"}})
    succeeds(agl("train", write_project(tmp_path, tiny()), "agent=picky:agent", f"rollout.runtime_env={environment}"))
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["train/reward"] == 3.5


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="these run on a head without GPUs")
class TestOnAHead:
    @pytest.fixture(scope="class")
    @classmethod
    def head(cls):
        with ray_head("--num-cpus=2") as head:
            yield head

    def test_a_submitted_job_trains_into_a_lasting_folder(self, head, tmp_path, smol):
        env, address = head
        clone = tmp_path / "clone"
        for name in ("agl_ray", "configs", "recipes"):
            shutil.copytree(ROOT / name, clone / name)
        shutil.copy(ROOT / ".gitignore", clone)
        for name in (".venv", "runs"):
            (clone / name).mkdir()
            (clone / name / "heavy").write_text("not for upload")

        def submit(*job):
            command = [RAY, "job", "submit", "--address", address, "--working-dir", ".", "--", *job]
            return succeeds(subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True, timeout=1600))

        output = submit("python", "-m", "agl_ray", "train", "configs/hello.yaml", "train.steps=1", "train.batch_size=4")
        (folder,) = re.findall(r"Run folder: (.*)", output)
        assert folder == os.path.realpath(f"{env['HOME']}/agl-ray/runs/hello")
        assert (status_of(folder)["state"], status_of(folder)["step"]) == ("done", 1)
        uploaded = submit("find", ".", "-type", "f")
        assert "./configs/hello.yaml" in uploaded
        assert "heavy" not in uploaded

    def test_two_ranks_and_two_replicas_train_and_resume_as_one(self, head, tmp_path, tiny):
        config = write_project(tmp_path, tiny(), "TwoTurns", tasks=list(range(16)))
        wide = ["learner.ranks=2", "sampler.replicas=2", "rollout.workers=2", "algorithm.group_size=2"]
        succeeds(agl("train", config, *wide, env=head[0]))
        logs = [(tmp_path / f"run/logs/sampler-{index}.log").read_text() for index in range(2)]
        calls = [int(re.findall(r"after (\d+) calls", log)[-1]) for log in logs]
        assert min(calls) > sum(calls) / 8  # groups are spread by a hash
        succeeds(agl("train", config, "train.steps=3", "algorithm.group_size=2", env=head[0]))
        assert_trained_on_fresh_weights(tmp_path / "run", 3)

    def test_a_broken_agent_stops_the_run_and_frees_the_cluster(self, head, tmp_path, tiny):
        result = agl("train", write_project(tmp_path, tiny(), "broken"), env=head[0])
        assert result.returncode == 1
        assert 'return {"known": 1.0}["misspelt"]' in result.stderr
        assert result.stderr.rstrip().endswith("KeyError: 'misspelt'")
        wait_until(lambda: "0.0/2.0 CPU" in ray_status(head[0]), timeout=30)

    def test_a_run_that_cannot_fit_is_refused_with_the_sums(self, head, tmp_path, tiny):
        result = agl("train", write_project(tmp_path, tiny()), "sampler.replicas=8", env=head[0])
        assert result.returncode == 2
        assert re.search(r"needs 2\.4 CPUs.*sampler\.replicas=8.*2 free of 2", result.stderr)


def ray_status(env):
    return subprocess.run([RAY, "status"], env=env, capture_output=True, text=True).stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are only Ray's book-keeping")
@pytest.mark.full
@pytest.mark.parametrize(("gpus", "layout"), [(1, "shared GPUs"), (2, "their own GPUs")])
def test_gpu_layouts_are_placed_and_take_turns(tmp_path, tiny, gpus, layout):
    with ray_head("--num-cpus=2", f"--num-gpus={gpus}") as (env, _):
        assert layout in succeeds(agl("train", write_project(tmp_path, tiny()), env=env))
    assert_trained_on_fresh_weights(tmp_path / "run", 2)
