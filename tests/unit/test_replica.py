"""When a replica changes weights, with an engine that only notes what it is asked."""

import asyncio

import pytest

from agl_ray.training.sampler import Replica
from agl_ray.types.calls import Reply, Weights

pytestmark = pytest.mark.anyio


class SlowEngine:
    def __init__(self):
        self.events, self.fails = [], False

    async def generate(self, prompt, sampling, on_tokens=None):
        await asyncio.sleep(0.05)
        self.events.append(prompt)
        return Reply([1], [0.0], "stop")

    async def load(self, folder, version):
        await asyncio.sleep(0.01)
        if self.fails:
            raise OSError("injected")
        self.events.append(f"load {folder}")

    async def sleep(self, keep_weights):
        self.events.append("sleep")


@pytest.fixture
def engine():
    return SlowEngine()


@pytest.fixture
def replica(engine):
    return Replica(engine, "base")


async def version_of(replica, name, version, path):
    return (await replica.generate(name, None, Weights(version, path)))[1]


async def test_new_weights_are_loaded_once_and_do_not_wait_for_a_running_request(engine, replica):
    old = asyncio.create_task(version_of(replica, "old", 0, None))
    await asyncio.sleep(0.001)
    assert await asyncio.gather(old, *(version_of(replica, "new", 7, "seven") for _ in range(2))) == [0, 7, 7]
    assert await version_of(replica, "late", 6, "deleted by now") == 7
    assert engine.events == ["load seven", "old", "new", "new", "late"]


async def test_a_sleeping_replica_holds_requests_and_reloads_the_weights_that_it_dropped(engine, replica):
    await replica.sleep()
    held = asyncio.create_task(version_of(replica, "held", 0, None))
    await asyncio.sleep(0.1)
    assert engine.events == ["sleep"]
    await replica.serve(Weights(1, None))  # a step without an update
    assert await held == 1
    assert engine.events == ["sleep", "load base", "held"]


async def test_a_load_that_failed_is_tried_again_before_anything_is_sampled(engine, replica):
    engine.fails = True
    with pytest.raises(OSError, match="injected"):
        await replica.serve(Weights(1, "one"))
    engine.fails = False
    assert await version_of(replica, "old", 0, None) == 0
    assert await version_of(replica, "new", 1, "one") == 1
    assert engine.events == ["load base", "old", "load one", "new"]


async def test_a_caller_that_gives_up_does_not_interrupt_a_load(engine, replica):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(version_of(replica, "gone", 1, "one"), 0.002)
    assert await version_of(replica, "next", 1, "one") == 1
    assert engine.events == ["load one", "next"]


async def test_a_replica_that_kept_its_weights_only_wakes(engine, replica):
    await replica.serve(Weights.in_learner(1), "channel")
    await replica.sleep(keep_weights=True)
    same = Weights(2, Weights.in_learner(1).path)
    assert not replica.lacks(same)
    await replica.serve(same)
    assert engine.events == ["load channel", "sleep", "load None"]


async def test_a_restarted_replica_asks_the_learner_and_holds_its_requests_until_then(engine):
    replica = Replica(engine, "base", ask_for_weights=lambda: engine.events.append("ask"))
    held = asyncio.create_task(replica.generate("held", None, weights := Weights.in_learner(7)))
    await asyncio.sleep(0.1)
    assert engine.events == ["ask"] and replica.lacks(weights) and not replica.is_busy
    await replica.serve(weights, "channel")
    assert (await held)[1] == 7
