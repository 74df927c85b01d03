"""`agl serve` on Ray, with clients that are processes of their own."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from agl_ray.runs.view import FolderView
from agl_ray.swarm import AgentJetJob, SwarmClient, SwarmStopped
from tests.integration.test_swarm import ask, play
from tests.support.runs import AGL, ROOT, free_port, is_running, read_lines, started, wait_until


def serve(folder, port, *arguments, env=None):
    return started([*AGL, "serve", *arguments, "--port", port], folder / "serve.log", env, cwd=folder)


def wait_for_server(folder):
    wait_until(lambda: "The swarm server is at" in (folder / "serve.log").read_text())


@pytest.mark.full
def test_a_job_starts_the_server_and_resumes_it_after_a_kill(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    port, arguments = free_port(), ["train.steps=2", "model.precision=fp32"]
    job = AgentJetJob(model=tiny(), batch_size=1, num_repeat=2, lr=1e-2, max_response_length_in_one_turn=6)
    job.experiment_name = "../escape"
    client = SwarmClient(f"http://127.0.0.1:{port}")
    with serve(tmp_path, port, *arguments):
        wait_for_server(tmp_path)
        client.auto_sync_train_config_and_start_engine(job)
        play(client, "a", 0), play(client, "a", 1), play(client, "b", 0)
        (folder,) = (tmp_path / "runs").iterdir()
        wait_until(lambda: FolderView(folder).status()["step"] == 1)
        episode = client.episode({"task_id": "b"})
        ask(in_flight := episode.__enter__())
    with serve(tmp_path, port, *arguments) as server:
        in_flight.reward = 1
        episode.__exit__(None, None, None)
        with pytest.raises(SwarmStopped):
            client.begin_episode()
        assert server.wait(60) == 0
    steps = read_lines(folder / "metrics.jsonl")
    assert [(step["step"], step["rollouts/succeeded"], step["train/updated"]) for step in steps] == [
        (1, 2, 1),
        (2, 2, 1),
    ]
    assert max(step["policy/logprob_gap"] for step in steps) < 1e-3


@pytest.mark.full
def test_a_forced_restart_begins_a_new_run_and_a_stop_saves_it(tiny, tmp_path):
    port = free_port()
    job = AgentJetJob(model=tiny(), batch_size=1, num_repeat=2, max_response_length_in_one_turn=6)
    client = SwarmClient(f"http://127.0.0.1:{port}")
    with serve(tmp_path, port) as server:
        wait_for_server(tmp_path)
        with pytest.raises(RuntimeError, match=r"model\.name"):
            client.auto_sync_train_config_and_start_engine(AgentJetJob(model=tmp_path))
        client.auto_sync_train_config_and_start_engine(job)
        client.auto_sync_train_config_and_start_engine(job, force_restart=True)
        play(client, "a", 0), play(client, "a", 1)
        client.stop_engine()
        assert is_running(server)
    first, second = sorted((tmp_path / "runs").iterdir())
    assert [FolderView(run).status()["step"] for run in (first, second)] == [0, 1]
    assert (second / "checkpoints/step-000001").is_dir()


@pytest.mark.full
def test_hello_learns_through_two_clients_of_which_one_is_killed(smol, tmp_path):
    port, run = free_port(), tmp_path / "run"
    command = [sys.executable, "recipes/hello/swarm_client.py", f"http://127.0.0.1:{port}"]
    env = os.environ | {"AGL_TOKEN": "s3cret"}
    with serve(tmp_path, port, ROOT / "configs/hello.yaml", f"run.dir={run}", env=env) as server:
        wait_until(lambda: (run / "metrics.jsonl").exists() and read_lines(run / "metrics.jsonl"))
        with started(command, tmp_path / "steady.log", env) as steady:
            (steady_id,) = wait_until(lambda: _open_episodes(run))
            with started(command, tmp_path / "killed.log", env):
                wait_until(lambda: FolderView(run).status()["step"] >= 2)
                wait_until(lambda: any(n > 8 for client, n in _open_episodes(run).items() if client != steady_id))
            with started(command, tmp_path / "restarted.log", env) as restarted:
                assert [process.wait(1400) for process in (server, steady, restarted)] == [0, 0, 0]
    steps = read_lines(run / "metrics.jsonl")
    print((tmp_path / "serve.log").read_text())
    print(
        [(step.get("episodes/abandoned"), step.get("episodes/stale"), step.get("rollouts/succeeded")) for step in steps]
    )
    assert steps[0]["val/reward"] < 0.5
    assert steps[-1]["val/reward"] >= 0.9
    with closing(sqlite3.connect(run / "store.db")) as db:
        by_client = "SELECT count(usable OR NULL), count(NOT usable OR NULL) FROM episodes GROUP BY client_id"
        finished, cut_off = zip(*db.execute(by_client), strict=True)
    assert (len(finished), min(finished) > 0, max(cut_off) > 0) == (3, True, True)


def _open_episodes(run):
    with closing(sqlite3.connect(run / "store.db")) as db:
        return dict(db.execute("SELECT client_id, count(*) FROM episodes WHERE NOT usable GROUP BY client_id"))
