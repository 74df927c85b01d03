"""A run folder with scripted validations, for tests of what compares and shows them."""

from contextlib import closing

import agl_ray as agl
from agl_ray.runs import scores
from agl_ray.runs.comparison import compare_batches, read_batch
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import History, Project, settings_of
from agl_ray.store import SqliteLightningStore
from agl_ray.types.training import AlgorithmTraits
from tests.support.configs import load_config
from tests.support.scripted import earning, record

FLOOR = scores.Floor(0, is_known=True)


async def write_validated_run(path, model, validations, *overrides):
    """`validations` gives for each step a list of (source, task, reward). A reward of None is a failure."""
    run, config = RunFolder(path), load_config({"model": {"name": str(model)}, "train": {"lr": 1e-6}}, overrides)
    with run.claim(), closing(SqliteLightningStore(run.store)) as store:
        run.write_config(config)
        run.write_history(History(Project(), settings_of(config.model_dump(mode="json")), AlgorithmTraits()))
        for step, rows in validations.items():
            await _validate(store, run.id, step, rows)
            first, now = [await read_batch(store, run.id, each, "val") for each in (min(validations), step)]
            metrics = scores.val_metrics([group for _, group in now], FLOOR)
            if step > min(validations):
                metrics |= compare_batches(first, now, FLOOR, {}).as_metrics("val") | {"val/change_since": 0}
            await store.commit_step(run.id, step, metrics, {})
            run.log_step({"step": step} | metrics)
        run.write_summary("done")
    return path


async def _validate(store, run_id, step, rows):
    sources, tasks, rewards = zip(*rows, strict=True)
    await store.open_batch(run_id, step, "val", tasks, 1, agl.RolloutConfig(), 0, sources=sources)
    for rollout, reward in zip(await store.dequeue_many_rollouts(limit=len(rows)), rewards, strict=True):
        ids = rollout.rollout_id, rollout.attempt.attempt_id
        asked = [{"role": "user", "content": str(rollout.input)}]
        await store.add_call(*ids, record(await store.get_next_span_sequence_id(*ids), asked, f"at step {step}"))
        if reward is None:
            await store.finish_attempt(*ids, "failed", metadata={"error": "ValueError"})
        else:
            await store.finish_attempt(
                *ids, "succeeded", last_spans=earning({"right": reward, "tidy": 1}, primary_key="right")
            )


def solving(hr, shop):
    """Twenty tasks in each of two sources, of which those with these numbers are solved."""
    return [
        (name, f"{name} {n}", float(n in solved)) for name, solved in (("hr", hr), ("shop", shop)) for n in range(20)
    ]
