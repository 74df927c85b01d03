"""The pool of swarm episodes, on a clock that the test moves."""

import time
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

import agl_ray as agl
from agl_ray.training.sources.selection import BatchRule
from agl_ray.training.sources.swarm import ServedRun
from agl_ray.types.calls import Weights

pytestmark = pytest.mark.anyio
RULE = BatchRule(batch_size=2, group_size=2, until="tasks", max_open=99, quiet_s=30, last_step=99)


class Swarm:
    def __init__(self):
        self.store, self.now = agl.InMemoryLightningStore(), time.time()
        self.run = ServedRun(self.store, "run", Path(), "", RULE, "val")

    async def begin(self, idle_s=600):
        return await self.run.claim("", uuid4().hex, uuid4().hex, "train", idle_s)

    async def end(self, name, task):
        await self.store.end_episode(name, "", uuid4().hex, task, task, 1.0, {}, {})
        self.store._db.update("episodes", {"usable": 1}, rollout_id=name)  # as if it had made a call

    async def play(self, tasks):
        for task in tasks:
            await self.end(await self.begin(), task)

    async def step(self, number, takes_s=0):
        """The sizes of its groups."""
        await self.run.take_batch(number, None)
        self.now += takes_s
        await self.store.publish_weights("run", Weights(number, None))
        await self.store.commit_step("run", number, {}, {})
        return sorted(len(group.outcomes) for group in await self.store.get_groups("run", number, "train"))

    async def pool(self):
        self.store._next_watch = 0
        pool = await self.run.pool()
        return SimpleNamespace(**vars(pool), waiting=pool.waiting, full=RULE.why_ready(pool))


@pytest.fixture
def swarm(monkeypatch):
    swarm = Swarm()
    monkeypatch.setattr(time, "time", lambda: swarm.now)
    return swarm


async def test_the_time_that_a_step_takes_is_not_silence_of_the_clients(swarm):
    late = [await swarm.begin(), await swarm.begin()]
    await swarm.play("aabb")
    await swarm.run.take_batch(1, None)
    for name in late:
        await swarm.end(name, "c")
    await swarm.step(1, takes_s=100)
    assert (await swarm.pool()).full is None
    swarm.now += 31
    assert (await swarm.pool()).full == "quiet"


async def test_a_short_group_waits_one_step_however_early_it_began(swarm):
    slow = await swarm.begin()
    await swarm.play("aabb")
    assert await swarm.step(1) == [2, 2]
    await swarm.end(slow, "slow")
    await swarm.play("aabb")
    assert await swarm.step(2) == [2, 2]
    await swarm.play("aabb")
    assert await swarm.step(3) == [1, 2, 2]


async def test_a_pool_that_overflows_takes_no_more_and_waits_for_its_open_episodes(swarm):
    late = [await swarm.begin(), await swarm.begin()]
    await swarm.play("abcdefgh")
    assert ((await swarm.pool()).full, await swarm.begin()) == (None, None)
    for name, task in zip(late, "ab", strict=True):
        await swarm.end(name, task)
    assert (await swarm.pool()).full == "complete"


async def test_episodes_of_forgotten_weights_do_not_return_to_the_pool(swarm):
    for number in (1, 2, 3):
        await swarm.play("aabb")
        await swarm.step(number)
    still_open = await swarm.begin()
    await swarm.store.forget_steps_after("run", 1)
    assert await swarm.store.why_episode_is_over(still_open, "") == "has failed or was aborted"
    assert (await swarm.pool()).waiting == 4  # those of step 2, which came from the weights of step 1


async def test_an_episode_is_not_idle_while_its_server_starts(swarm):
    await swarm.begin(idle_s=10)
    await swarm.store.restart_idle_clocks("run", 3600)
    swarm.now += 100
    assert (await swarm.pool()).open == 1
    await swarm.store.restart_idle_clocks("run")
    swarm.now += 11
    assert (await swarm.pool()).open == 0
