"""What a call and a batch cost does not grow with the turns before them. Work is counted here, and never timed."""

import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from agl_ray.training.rl.planning import Planner
from agl_ray.training.rl.samples import samples_of
from agl_ray.types import RolloutConfig
from agl_ray.types.calls import Call, Reply
from agl_ray.types.training import Credit, Trajectory
from tests.support.batches import backward
from tests.support.episodes import scripted, whole
from tests.support.models import END
from tests.unit.test_learner import start

pytestmark = pytest.mark.anyio
REPLY = [70, 71, END]


def trained_ids(trajectories):
    samples = samples_of(trajectories, dict.fromkeys(trajectories, Credit(1.0, 1.0)))
    return [[*sample.inputs(), sample.call.output_ids[-1]] for sample in samples]


@pytest.mark.slow
async def test_the_store_does_and_is_sent_as_much_at_turn_100_as_at_turn_4(episode, store, tiny):
    work, perform = [], store.perform

    async def counted(name, args, kwargs, request_id):
        if name == "begin_call":
            work.append(Counter())
            await perform("get_group_buffer", ("run", 1), {}, None)  # the driver asks for this all the time
        result = await perform(name, args, kwargs, request_id)
        if work:
            work[-1]["bytes"] += len(pickle.dumps((args, kwargs, result)))
        return result

    store.perform, store._next_watch = counted, float("inf")
    store._db._connection.set_progress_handler(lambda: work[-1].update(["steps"]) if work else None, 1)
    async with episode(scripted(*[REPLY] * 100), tiny("long")) as one:
        store._db.run("UPDATE groups SET pooled = 1, queued_for = 1, position = 0")
        await one.converse(*["hello"] * 100)
        assert dict(work[99]) == pytest.approx(dict(work[3]), rel=0.05)
        trajectories, calls = await store.get_trajectories(one.ids[:1]), await one.calls()
    assert trained_ids(trajectories) == list(map(whole, calls)) and not any(each.forked for each in calls)
    (trajectory,) = trajectories.values()
    assert sum(len(call.prompt_ids) + len(call.output_ids) for call in trajectory.calls) == len(whole(calls[-1]))


async def test_a_call_may_continue_any_earlier_one_also_after_the_proxy_has_forgotten_it(episode, store):
    async with episode(scripted(*[REPLY] * 6)) as one:
        sent = await one.converse("a", "b", "c", "d", "e")
        await one.chat([*sent[1][:-1], {"role": "user", "content": "again"}])
        first, *_, last = calls = await one.calls()
        assert whole(last)[: len(whole(first))] == whole(first) and not last.forked
        assert trained_ids(await store.get_trajectories(one.ids[:1])) == list(map(whole, calls))


async def test_tokens_keep_their_own_versions_from_the_engine_to_the_loss(episode, store, tiny):
    async def generate(*_):
        return Reply(REPLY, [-30.0, -30.0, -5.0], "stop", versions=[3, 3, 4]), 3

    async with episode(generate) as one:
        await one.chat()
        trajectories = await store.get_trajectories(one.ids[:1])
    (call,) = trajectories[one.ids[0]].calls
    assert (call.version, call.versions.tolist()) == (3, [3, 3, 4])
    learner = start(tiny())
    learner.version = 4
    metrics = backward(learner, trajectories, {one.ids[0]: Credit(1.0, 1.0)})
    assert metrics["policy/capped_fraction"] == pytest.approx(2 / 3) and metrics["policy/logprob_gap"] < 10


def test_planning_takes_memory_for_distinct_tokens_and_not_for_whole_prompts():
    random, turns, added = np.random.default_rng(0), 100, 500

    def trajectory(name):
        calls = [
            Call(*random.integers(0, 999, (2, added // 2), np.int32), np.zeros(added // 2), 1, 0, "stop")
            for _ in range(turns)
        ]
        return Trajectory(name, calls, {turn: (turn - 1, turn * added) for turn in range(1, turns)})

    trajectories = {name: trajectory(name) for name in "abcd"}
    tracemalloc.start()
    samples = samples_of(trajectories, dict.fromkeys(trajectories, Credit(1.0, 1.0)))
    plans = Planner(samples, tree=True).plan(turns * added, ranks=4)
    assert plans[0][0].build(samples).nodes == turns * added - 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole_prompts = 4 * sum(sample.length for sample in samples)
    assert peak < whole_prompts / 5


async def test_a_new_group_goes_to_the_least_loaded_replica_and_stays_there(store):
    await store.open_batch("run", 1, "train", list(range(65)), 2, RolloutConfig(), 0)
    rollouts = [(each.rollout_id, each.attempt.attempt_id) for each in await store.dequeue_many_rollouts(limit=130)]

    async def replica_of(attempt):
        return (await store.begin_call("run", *attempt, replicas=48)).replica

    first, second = [[await replica_of(each) for each in rollouts[start:128:2]] for start in (0, 1)]
    assert first == second and Counter(Counter(first).values()) == {1: 32, 2: 16}
    for rollout_id, attempt_id in rollouts[80:82]:
        await store.update_attempt(rollout_id, attempt_id, status="succeeded")
    assert await replica_of(rollouts[128]) == first[40]
