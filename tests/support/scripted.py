"""Fills a store as a run would, without a model: for tests of what only reads it."""

import numpy as np

import agl_ray as agl
from agl_ray.types.calls import Call, CallRecord, Transcript


def record(number, messages, text, ids=(7, 8), logprobs=(-0.1, -6.0), **more):
    call = Call(np.arange(3 * number, dtype=np.int32), np.int32(ids), np.float32(logprobs), 1.0, 0, "stop")
    return CallRecord(number, call, messages, text, Transcript(1, "digest", 1), False, 1.0, 2.0, **more)


async def play_step(store, run_id, step, tasks, play, size=2, metrics=None):
    """`play(task, member)` gives a rollout's calls, and its last spans or the error that ends it."""
    await store.open_batch(run_id, step, "train", tasks, size, agl.RolloutConfig(), 0)
    names = []
    for place, rollout in enumerate(await store.dequeue_many_rollouts(limit=len(tasks) * size, worker_id="Worker-1")):
        ids = rollout.rollout_id, rollout.attempt.attempt_id
        calls, ending = play(rollout.input, place % size)
        for call in calls:
            await store.get_next_span_sequence_id(*ids)
            await store.add_call(*ids, call)
        if isinstance(ending, str):
            await store.finish_attempt(*ids, "failed", metadata={"error": ending})
        else:
            await store.finish_attempt(*ids, "succeeded", last_spans=ending)
        names.append(rollout.rollout_id)
    advantages = {name: [place % size - 0.5] for place, name in enumerate(names)}
    await store.commit_step(run_id, step, metrics or {}, advantages)
    return names


def earning(value, **options):
    return [agl.emit_reward(value, propagate=False, **options)]
