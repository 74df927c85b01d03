"""The driver's side of recovery, at moments that a real kill would hit only by chance."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from agl_ray.config.schema import RunConfig
from agl_ray.runs.checkpoints import Checkpoints
from agl_ray.runs.folder import RunFolder
from agl_ray.training.backends.ray.learner import Learners
from agl_ray.training.backends.ray.watchdog import Deaths, Watchdog
from agl_ray.types import RunError
from agl_ray.types.training import DataPosition

pytestmark = pytest.mark.anyio


async def test_ranks_whose_checkpoint_is_pruned_as_they_load_it_start_again_from_the_next(tmp_path, monkeypatch):
    checkpoints, loaded = Checkpoints(tmp_path), []

    def save(step):
        checkpoints.staging()
        checkpoints.promote(step, DataPosition([], []))
        checkpoints.prune(keep=1, spared=())

    async def load(meeting, checkpoint, sharers, oom_retries):
        loaded.append(checkpoint.name)
        if len(loaded) == 1:
            save(6)
        return []

    save(3)
    monkeypatch.setattr("ray.kill", id)
    rank = SimpleNamespace(load=SimpleNamespace(remote=load), node=SimpleNamespace(remote=lambda: asyncio.sleep(0)))
    await Learners(lambda index: rank, 1, 1, checkpoints, mock.Mock()).call("node")
    assert loaded == ["step-000003", "step-000006"]


async def test_a_dead_learner_is_overdue_only_once_the_driver_has_asked_for_another(tmp_path, monkeypatch):
    monkeypatch.setattr("agl_ray.training.backends.ray.watchdog.on_node", mock.AsyncMock(return_value=False))
    run, terminal = RunFolder(tmp_path), mock.Mock()
    watchdog = Watchdog(run, RunConfig(silence_s=10, stall_s=40), deaths := Deaths(run, terminal), terminal)
    entry = {"role": "learner", "index": 0, "pid": 1, "born": 0, "beat": 0, "progress": None, "node": "", "node_id": ""}

    async def watch(rounds):
        for _ in range(rounds):
            await watchdog._check(watchdog._follow(entry))

    await watch(1000)
    deaths.note("learner", 0)
    with pytest.raises(RunError, match="nothing has replaced it"):
        await watch(1000)
