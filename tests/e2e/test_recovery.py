"""Real runs whose parts are killed, stopped or starved. scripts/chaos does the same at length."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from tests.support import boundaries
from tests.support.audit import acknowledged, assert_weights_follow_from_the_history, audit
from tests.support.chaos import Ordeal
from tests.support.configs import load_config
from tests.support.runs import AGL, ROOT, agl, is_running, read_lines, started, succeeds, wait_until, write_project

pytestmark = pytest.mark.slow


def test_a_kill_at_each_boundary_of_a_checkpoint_loses_and_repeats_nothing(tiny, tmp_path):
    command = [sys.executable, "-m", "tests.support.boundaries", tiny(), tmp_path]
    succeeds(subprocess.run(command, cwd=ROOT, capture_output=True, text=True))
    audit(tmp_path / "run", boundaries.TASKS)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000009"]


@pytest.mark.parametrize(
    ("roles", "overrides"),
    [
        (["worker", "store", "proxy", "sampler", "learner"], []),
        pytest.param(["learner", "driver", "cluster"], ["learner.ranks=2"], marks=pytest.mark.full),
    ],
)
def test_killed_parts_come_back_and_the_run_finishes(tiny, tmp_path, roles, overrides):
    with Ordeal(tmp_path, tiny(), 20, overrides) as ordeal:
        ordeal.wait(lambda: ordeal.steps() > 4)
        for role in roles:
            assert ordeal.recover(ordeal.kill(role, random.Random(0))), "the run ended before the last kill"
        ordeal.finish()
    counted = {key for step in read_lines(ordeal.run.metrics) for key in step if key.startswith("restarts/")}
    assert counted == {f"restarts/{role}" for role in roles if role not in ("driver", "cluster")}


@pytest.mark.full
def test_a_run_with_images_and_a_trained_tower_survives_its_parts_too(seeing, tmp_path):
    settings = ["agent=tests.support.agents:seeing_witness", "images.train_tower=true"]
    with Ordeal(tmp_path, seeing(), 14, settings) as ordeal:
        ordeal.wait(lambda: ordeal.steps() > 4)
        for role in ("store", "proxy", "learner"):
            assert ordeal.recover(ordeal.kill(role, random.Random(0))), "the run ended before the last kill"
        ordeal.finish()


SLOW_DISK = """
import os, pathlib, time, torch.distributed.checkpoint as dcp
from agl_ray.training.rl.objective import clipped_policy_loss
notes, real_save = pathlib.Path(__file__).parent, dcp.save

def save(*arguments, **options):
    (notes / "writing").touch()
    while (notes / "disk hangs").exists():
        time.sleep(0.1)
    real_save(*arguments, **options)

def loss(logprobs, old_logprobs, advantages, **_):
    dcp.save = save  # this runs in the learner's processes
    return clipped_policy_loss(logprobs, old_logprobs, advantages, 0.2, 0.2, 3.0)[0]
"""


@pytest.mark.parametrize(("role", "ranks"), [("learner", 2), pytest.param("cluster", 1, marks=pytest.mark.full)])
def test_sampling_goes_on_during_a_checkpoint_and_a_kill_then_loses_nothing(tiny, tmp_path, role, ranks):
    (tmp_path / "slow_disk.py").write_text(SLOW_DISK)
    (tmp_path / "disk hangs").touch()
    settings = ["algorithm.loss=slow_disk:loss", f"learner.ranks={ranks}", "train.keep_checkpoints=9"]
    with Ordeal(tmp_path, tiny(), 5, settings) as ordeal:
        ordeal.wait(lambda: (tmp_path / "writing").exists() and len(acknowledged(ordeal.run.path)) == 4 * 2 * 4)
        assert ordeal.steps() == 1 + 3 and not ordeal.run.checkpoints.newest()
        assert any(ordeal.run.checkpoints.folder.glob("incomplete-*/model/*.safetensors"))
        ordeal.kill(role, random.Random(0))
        (tmp_path / "disk hangs").unlink()
        ordeal.finish()
    assert list(ordeal.run.checkpoints.by_step()) == [3, 5]
    assert_weights_follow_from_the_history(ordeal.run.path, load_config(ordeal.run.config, ["train.steps=3"]))


@pytest.mark.full
def test_parts_that_hang_are_named_and_replaced(tiny, tmp_path):
    with Ordeal(tmp_path, tiny(), 6, ["run.silence_s=10"]) as ordeal:
        ordeal.wait(lambda: ordeal.steps() > 1)
        for role in ("store", "proxy", "sampler", "worker", "learner"):
            os.kill(ordeal.parts(role)[0]["pid"], signal.SIGSTOP)
        ordeal.finish()
    for name in ("The store", "The proxy", "Sampler replica 0", "Worker 0", "Learner rank 0"):
        assert any(line.startswith(name) and "run.silence_s" in line for line in ordeal.output().splitlines())


@pytest.mark.full
def test_a_learner_that_stalls_and_then_keeps_dying_stops_the_run_with_its_cause(tiny, tmp_path):
    (tmp_path / "fatal.py").write_text(f"""
import os, pathlib, time
def loss(**tensors):
    if not (seen := pathlib.Path({str(tmp_path / "seen")!r})).exists():
        seen.touch()
        time.sleep(3600)
    print("The card fell off the bus.", flush=True)
    os._exit(1)
""")
    result = agl("train", write_project(tmp_path, tiny()), "algorithm.loss=fatal:loss", "run.stall_s=40")
    assert result.returncode == 1
    assert "no progress for 40 s (run.stall_s)" in result.stdout
    assert "Learner rank 0 has died 5 times" in result.stderr and "The card fell off the bus." in result.stderr


@pytest.mark.full
def test_a_learner_that_runs_out_of_memory_halves_its_activations_and_carries_on(tiny, tmp_path):
    (tmp_path / "greedy.py").write_text("""
import torch
def loss(logprobs, advantages, **_):
    if len(logprobs) >= 12:  # two whole replies. One of a single token adds no input, so it is never split off
        torch.empty(2**50)
    return -advantages * logprobs
""")
    settings = "algorithm.loss=greedy:loss", "learner.pack_tokens=44", "data.val=null"
    output = succeeds(agl("train", write_project(tmp_path, tiny()), *settings))
    assert "Learner rank 0 ran out of memory, and starts again with half as much for activations." in output
    assert [step["train/updated"] for step in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 1]


def test_sigterm_to_the_whole_group_saves_the_last_step(tiny, tmp_path):
    run, config = tmp_path / "run", write_project(tmp_path, tiny())
    with started([*AGL, "train", config, "train.steps=10000", "train.save_every=0"], tmp_path / "log") as driver:
        wait_until(lambda: "step     3/" in (tmp_path / "log").read_text() or not is_running(driver))
        family = driver.children(recursive=True)
        os.killpg(driver.pid, signal.SIGTERM)
        assert driver.wait(60) == 130, (tmp_path / "log").read_text()
    assert not any(map(is_running, family))
    summary = json.loads((run / "summary.json").read_text())
    assert summary["state"] == "interrupted" and summary["steps"] >= 3
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{summary['steps']:06d}"]


@pytest.mark.full
def test_sigterm_while_the_model_loads_exits_with_130(tiny, tmp_path):
    with started([*AGL, "train", write_project(tmp_path, tiny())], log := tmp_path / "log") as driver:
        wait_until(lambda: any(tmp_path.glob("run/live/learner-0.json")) or not is_running(driver))
        driver.terminate()
        assert driver.wait(60) == 130 and "Traceback" not in log.read_text(), log.read_text()


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(tiny, tmp_path):
    config, disk = write_project(tmp_path, tiny()), tmp_path / "disk"
    disk.mkdir()
    script = """
        mount -t tmpfs -o size=12m none disk
        "$@" train.keep_checkpoints=100; echo "exit $?"; ls disk/run/checkpoints | sed 's/^/kept /'
        mount -o remount,size=100m disk
        "$@"; echo "exit $?"; cp disk/run/metrics.jsonl .
    """
    command = [*AGL, "train", config, f"run.dir={disk}/run", "train.steps=12", "train.save_every=1"]
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *command],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True,
    )  # fmt: skip
    lines = result.stdout.splitlines()
    assert [line for line in lines if line.startswith("exit")] == ["exit 1", "exit 0"], result.stdout + result.stderr
    last = int([line for line in lines if line.startswith("kept")][-1].removeprefix("kept step-"))
    assert f"is full. The checkpoint of step {last} is whole." in result.stderr
    assert "Traceback" not in result.stderr and "kept incomplete" not in result.stdout
    steps = read_lines(tmp_path / "metrics.jsonl")
    assert [(step["step"], step["rollouts/failed"]) for step in steps[1:]] == [(n, 0) for n in range(1, 13)]
