"""Runs on several Ray nodes that share neither a network nor the run's disk."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from agl_ray.runs.folder import RunFolder
from tests.support.audit import acknowledged, audit
from tests.support.nodes import Cluster
from tests.support.runs import AGL, ROOT, is_running, read_lines, started, wait_until, write_project

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2"),
]


def nodes_of(run, role):
    return sorted(entry["node"] for entry in run.processes() if entry["role"] == role)


def wait_for_step(step, run, driver, log):
    wait_until(lambda: len(run.logged_steps()) > step or not is_running(driver), 900)
    assert is_running(driver), log.read_text()


def test_ranks_and_replicas_span_nodes_and_move_when_one_is_replaced(tiny, tmp_path):
    """The GPUs are only Ray's book-keeping. With one on each node, the run cannot fit on the head."""
    run, log, tasks = RunFolder(tmp_path / "run"), tmp_path / "log", list(range(48))
    config = write_project(tmp_path, tiny(), tasks=tasks)
    settings = ["train.steps=12", "train.batch_size=4", "train.lr=1e-4", "train.save_every=3", "rollout.workers=2"]
    command = [*AGL, "train", config, *settings, "learner.ranks=2", "sampler.replicas=2"]
    with Cluster(tmp_path, "--num-gpus=1") as cluster:
        doomed = cluster.add_node("--num-gpus=1")
        with started(cluster.head.inside(*command), log, cluster.env) as driver:
            wait_for_step(4, run, driver, log)
            for role in ("learner", "sampler", "worker", "proxy"):
                assert nodes_of(run, role) == ["node1", "node2"], role
            accepted = acknowledged(run.path)
            doomed.lose()
            spare = cluster.add_node("--num-gpus=1")
            wait_for_step(8, run, driver, log)
            assert nodes_of(run, "learner") == ["node1", "node3"]
            assert driver.wait(300) == 0, log.read_text()
        assert b"agl-" not in spare.sh('ls "${TMPDIR:-/tmp}"').stdout, "copies of the weights were left"
    audit(run.path, tasks, accepted)


def test_hello_learns_with_staleness_2_on_two_nodes_of_which_one_is_lost(smol, tmp_path):
    run, log = RunFolder(tmp_path / "run"), tmp_path / "log"
    command = [*AGL, "train", ROOT / "configs/hello.yaml", f"run.dir={run.path}", "train.max_staleness=2"]
    with Cluster(tmp_path) as cluster:
        doomed = cluster.add_node()
        with started(cluster.head.inside(*command, "train.val_every=0"), log, cluster.env) as driver:
            wait_for_step(1, run, driver, log)
            assert nodes_of(run, "worker") == ["node1", "node2"]
            print([(entry["role"], entry["node"]) for entry in run.processes()])
            accepted = acknowledged(run.path)
            doomed.lose()
            assert driver.wait(1200) == 0, log.read_text()
    print(log.read_text())
    steps = read_lines(run.metrics)
    assert steps[0]["val/reward"] < 0.5 and steps[-1]["val/reward"] >= 0.9
    assert max(step["staleness/max"] for step in steps[1:]) == 2
    assert accepted <= acknowledged(run.path)
    assert [step["rollouts/succeeded"] for step in steps[1:]] == [64] * 8
    assert any("restarts/worker" in step for step in steps)


def test_ranks_on_two_nodes_write_to_a_shared_folder_and_one_rank_resumes(tiny, tmp_path):
    """The nodes share only `shared`, which is outside the temporary folder that each hides."""
    run, log, tasks = RunFolder(tmp_path / "run"), tmp_path / "log", list(range(16))
    command = [*AGL, "train", write_project(tmp_path, tiny(), tasks=tasks), "train.batch_size=4", "train.lr=1e-4"]
    with TemporaryDirectory(dir="/var/tmp") as shared, Cluster(tmp_path, "--num-gpus=1") as cluster:
        cluster.add_node("--num-gpus=1")
        command.append(f"run.checkpoint_dir={shared}")
        for settings in (["train.steps=2", "learner.ranks=2", "learner.sequence_parallel=2"], ["train.steps=4"]):
            with started(cluster.head.inside(*command, *settings), log, cluster.env) as driver:
                assert driver.wait(600) == 0, log.read_text()
        assert len(list(Path(shared).glob("step-000002/model/*.safetensors"))) == 2
        audit(run.path, tasks)
