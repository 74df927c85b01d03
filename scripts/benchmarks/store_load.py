"""Whole rollout lives against a store, with either package's client: store_load.py PACKAGE URL. Prints the rate."""

import asyncio
import importlib
import sys
import time

IN_FLIGHT = 16
SPANS = 3
WARM_UP_S, MEASURE_S = 1, 5


async def life(agl, store) -> None:
    await store.enqueue_rollout({"question": "x" * 200}, mode="train")
    rollout = await store.dequeue_rollout(worker_id="worker")
    ids = {"rollout_id": rollout.rollout_id, "attempt_id": rollout.attempt.attempt_id}
    for _ in range(SPANS):
        sequence_id = await store.get_next_span_sequence_id(**ids)
        await store.add_span(agl.Span.from_attributes(attributes={"text": "x" * 1200}, sequence_id=sequence_id, **ids))
    await store.update_attempt(**ids, status="succeeded")
    finished, spans = await store.get_rollout_by_id(rollout.rollout_id), await store.query_spans(rollout.rollout_id)
    if (finished.status, len(spans)) != ("succeeded", SPANS):
        raise RuntimeError(f"The store lost something: {finished}")


async def main(package: str, url: str) -> None:
    agl = importlib.import_module(package)
    store = agl.LightningStoreClient(url)

    async def lives_until(deadline: float) -> int:
        count = 0
        while time.perf_counter() < deadline:
            await life(agl, store)
            count += 1
        return count

    for seconds in (WARM_UP_S, MEASURE_S):
        began = time.perf_counter()
        lives = sum(await asyncio.gather(*(lives_until(began + seconds) for _ in range(IN_FLIGHT))))
    print(lives / (time.perf_counter() - began))
    await store.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
