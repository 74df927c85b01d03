"""Agents that leave processes behind, print without end, hang their worker or kill it."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import agl_ray as agl
from agl_ray.cli.evaluate import Evaluation, evaluate
from agl_ray.runner.pool import ForkedWorker, WorkerPool, WorkerSpec
from agl_ray.training.backends.ray.context import MAX_LOG_BYTES, keep_bounded
from tests.support import agents
from tests.support.runs import free_port, is_running, wait_until, write_project

pytestmark = pytest.mark.slow


@agl.rollout
def unruly(task, llm):
    """Its task is what to do, and for a daemon also the file to note its pid in."""
    what, _, file = task.partition(" ")
    if what == "daemon":
        subprocess.run(["sh", "-c", '(env -i setsid sleep 900 & echo $! >>"$0") >/dev/null 2>&1', file], check=True)
    if what == "exit":
        os._exit(1)
    if what == "regex":
        re.match(r"(a+)+$", "a" * 60 + "b")
    return agents.letters(task, llm) if llm.model != "none" else 1.0


def has_ended(pids):
    def ended(pid):
        try:
            return not is_running(psutil.Process(pid))
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(ended(int(pid)) for pid in Path(pids).read_text().split()), 20)


@pytest.mark.anyio
@pytest.mark.parametrize("mishap", ["exit", "regex"])
async def test_a_task_that_takes_its_runner_down_fails_no_other(store, tmp_path, monkeypatch, mishap):
    monkeypatch.setattr("agl_ray.runner.pool.SILENCE_S", 5)
    await store.add_resources({"main_llm": agl.LLM(endpoint="http://127.0.0.1:9/v1", model="none")})
    tasks = [f"daemon {tmp_path}/pids", mishap, "a", "b"]
    ids = [(await store.enqueue_rollout(task)).rollout_id for task in tasks]
    worker_spec = WorkerSpec(unruly, agl.LitAgentRunner(agl.DummyTracer(), concurrency=4))
    await (server := agl.LightningStoreServer(store, port=free_port())).start()
    try:
        client = agl.LightningStoreClient(server.endpoint)
        with WorkerPool(lambda _: ForkedWorker(worker_spec, client, None), 1, store).running(0):
            ended = await store.wait_for_rollouts(rollout_ids=ids, timeout=90)
    finally:
        await server.stop()
    assert {each.input: each.status for each in ended} == dict.fromkeys(tasks, "succeeded") | {mishap: "failed"}
    assert await asyncio.to_thread(has_ended, tmp_path / "pids")


@pytest.mark.anyio
@pytest.mark.parametrize(("timeout", "silent_s"), [(None, 61), (5, 10)])
async def test_so_it_is_when_only_the_leases_tell(store, monkeypatch, timeout, silent_s):
    for task in "ab":
        await store.enqueue_rollout(task, config=agl.RolloutConfig(timeout_seconds=timeout))
    await store.dequeue_many_rollouts(limit=2, worker_id="hung", leased=True)
    later = time.time() + silent_s
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(store, "_next_watch", 0)
    assert [each.status for each in await store.query_rollouts()] == ["requeuing"] * 2
    assert len(await store.dequeue_many_rollouts(limit=2, worker_id="next", leased=True)) == 1


def test_so_it_is_under_eval(tmp_path, tiny):
    config = write_project(tmp_path, tiny(), val=[f"daemon {tmp_path}/pids", "exit", "a"])
    report = evaluate(config, [f"agent={__name__}:unruly", "rollout.max_attempts=1"], Evaluation(samples=1))
    assert (report["rollouts"], report["failed"], report["missing"]) == (2, 0, 1), json.dumps(report)
    assert has_ended(tmp_path / "pids")


@pytest.mark.anyio
async def test_a_command_that_prints_without_end_fills_no_disk():
    # No file may grow past 4 MiB, so the output cannot have been on the disk.
    call = "agl_ray.run_command(['head', '-c', '50M', '/dev/zero'])"
    flood = f"import asyncio, agl_ray; print(asyncio.run({call}).stdout[:26])"
    ran = await agl.run_command(["prlimit", f"--fsize={2**22}", sys.executable, "-c", flood])
    assert ran.stdout.strip() == f"[{49 * 2**20} bytes left out]"


def test_a_log_keeps_its_end_and_says_so(tmp_path):
    with (log := tmp_path / "log").open("ab", buffering=0) as writer:
        writer.write(b"." * MAX_LOG_BYTES + b"last")
        assert keep_bounded(log) and not keep_bounded(log)
        writer.write(b" next")
    text = log.read_text()
    assert text.startswith("[The log grew past 16 MiB") and text.endswith(".last next") and len(text) < 2**21
