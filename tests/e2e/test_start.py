"""What the processes of a run load, and what its first rollouts wait for."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.runs import AGL, agl, is_running, started, succeeds, wait_until, write_project

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]
RAYS_FIXED_AGENT_PORT = 52365
WAITS_IN_STEP_2 = """
import pathlib, time
import agl_ray, openai

HERE = pathlib.Path(__file__).parent

@agl_ray.rollout
def agent(task, llm):
    if (metrics := HERE / "run/metrics.jsonl").exists() and "time/learn_s" in metrics.read_text():
        (HERE / "home").write_text(str(pathlib.Path.home()))
        while not (HERE / "go").exists():
            time.sleep(0.1)
    client = openai.OpenAI(base_url=llm.endpoint, api_key=llm.api_key)
    form = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
    reply = client.chat.completions.create(
        model=llm.model, messages=[{"role": "user", "content": task}], response_format=form
    )
    return float(reply.choices[0].message.content.startswith("t"))
"""
LEARNER_FAILS = """
import pathlib, time
import agl_ray

HERE = pathlib.Path(__file__).parent

@agl_ray.rollout
def agent(task, llm):
    (HERE / "began").touch()
    time.sleep(600)

def fail_once_a_rollout_runs():
    while not (HERE / "began").exists():
        time.sleep(0.1)
    raise ValueError("this learner cannot start")

class Unloadable:
    def __reduce__(self):
        return fail_once_a_rollout_runs, ()

    def roles(self, config):
        return ["policy"]

class Broken(agl_ray.GRPO):
    def prepare_run(self, spec):
        import dataclasses

        return dataclasses.replace(super().prepare_run(spec), objective=Unloadable())
"""


def has_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def test_only_learner_and_sampler_load_torch_and_ray_runs_nothing_spare(tiny, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS_IN_STEP_2)
    command = [*AGL, "train", write_project(tmp_path, tiny()), "agent=waits.py:agent"]
    with started(command, log := tmp_path / "log") as driver:
        wait_until(lambda: (tmp_path / "home").exists() or not is_running(driver))
        assert is_running(driver), log.read_text()
        family = [driver, *driver.children(recursive=True)]
        listed = json.loads(succeeds(agl("status", tmp_path / "run", "--json")))["processes"]
        roles = {each["pid"]: each["role"] for each in listed}
        assert {"driver", "store", "proxy", "worker"} <= set(roles.values())
        assert sorted(roles.get(each.pid, each.name()) for each in family if has_torch(each)) == ["learner", "sampler"]

        of_ray = {" ".join(each.cmdline()): each for each in family if each.pid not in roles}
        assert len(of_ray) == 5, list(of_ray)  # the GCS, the raylet, its two agents, and Serve's controller
        assert "Traceback" not in ray_log(of_ray, "dashboard_agent.log")
        ports = {each.laddr.port for process in family for each in process.net_connections() if each.status == "LISTEN"}
        assert ports and RAYS_FIXED_AGENT_PORT not in ports  # another run on this machine would want it too
        assert (tmp_path / "home").read_text() == os.environ["HOME"]

        (tmp_path / "go").touch()
        assert driver.wait(120) == 0, log.read_text()
        assert not any(psutil.pid_exists(each.pid) for each in family)
    assert "PyTorch" not in log.read_text()


def ray_log(processes, name):
    folders = (word for line in processes for word in line.split() if word.startswith("--log_dir="))
    return Path(next(folders).partition("=")[2], name).read_text()


def test_rollouts_begin_without_the_learner_whose_failure_ends_the_run_at_once(tiny, tmp_path):
    (tmp_path / "fails.py").write_text(LEARNER_FAILS)
    command = [*AGL, "train", write_project(tmp_path, tiny()), "agent=fails.py:agent", "algorithm.name=fails.py:Broken"]
    with started(command, log := tmp_path / "log") as driver:
        assert driver.wait(200) == 1, log.read_text()
    assert "The learner failed" in log.read_text() and "this learner cannot start" in log.read_text()
