"""The training loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext

from agl_ray.runs.remote_checkpoints import RemoteCheckpoints
from agl_ray.training.algorithm import TrainingAlgorithm
from agl_ray.training.context import RunContext
from agl_ray.training.rl.updates import advantages_in
from agl_ray.training.sources import BatchSource
from agl_ray.types import RunError


async def train(algorithm: TrainingAlgorithm, source: BatchSource, context: RunContext) -> None:
    """Trains from the newest checkpoint to `train.steps`. With `train.max_staleness`, sampling goes on throughout.

    Steps that were done after that checkpoint find their rollouts in the store, and so are replayed, not sampled again.
    """
    settings, backend, run = context.config.train, context.backend, context.run
    last, resumed_at = settings.steps, run.checkpoints.newest_step()
    if _is_due(resumed_at, settings.val_every, last) and not run.is_validated(resumed_at):
        await _validate_and_save(context, resumed_at)

    for number in range(resumed_at + 1, last + 1):
        step = context.step(number)
        saving = _is_due(number, settings.save_every, last)
        validating = context.val_tasks is not None and _is_due(number, settings.val_every, last)

        await backend.take_times()  # discards those of the last validation
        groups = None if context.stopping.is_set() else await source.next_batch(step)
        if groups is None:
            return await _validate_and_save(context, number - 1)
        groups = await algorithm.process_batch(groups, step, backend.memory)
        step.metrics |= await backend.take_times()

        updates = algorithm.assign_credit(groups)
        with step.phase("learn"):
            step.metrics |= await backend.learn(updates)
        if saving or validating:  # a validated step may turn out to be the best
            with step.phase("save"):
                await backend.save(run.checkpoints.staging())
        async with _beside(run.checkpoints.flush_staging) if saving else nullcontext():  # the disk works meanwhile
            with step.phase("publish"):
                await backend.publish(number)
            if validating:
                await context.validate(step)

        await step.commit(trained=advantages_in(updates, has_critic=algorithm.critic_loss() is not None))
        context.review.report_findings()
        # Only after the commit, so that no checkpoint is ahead of the store.
        candidates = [*run.checkpoints.by_step(), number]
        if saving or (validating and run.read_history().best_step(run.steps, candidates) == number):
            await _keep_checkpoint(context, number)
        await asyncio.to_thread(run.checkpoints.drop_staging)


def _is_due(step: int, every: int, last: int) -> bool:
    return step in (0, last) or (every > 0 and step % every == 0)


@asynccontextmanager
async def _beside(work: Callable[[], None]) -> AsyncIterator[None]:
    """Does `work` on a thread during the block, and waits for it at the end."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        yield
        await done
    finally:
        done.cancel()


async def _validate_and_save(context: RunContext, number: int) -> None:
    """For a step that is already trained: step 0, or the one at which the run ends."""
    step = context.step(number)
    if await context.validate(step):
        await step.commit(trained={})
    if number > context.run.checkpoints.newest_step():
        await context.backend.save(context.run.checkpoints.staging())
        await _keep_checkpoint(context, number)


async def _keep_checkpoint(context: RunContext, step: int) -> None:
    """Makes the staged checkpoint the newest, removes old ones, and copies it to `run.checkpoint_url`."""
    config, run = context.config, context.run
    keep, url = config.train.keep_checkpoints, config.run.checkpoint_url
    await asyncio.to_thread(run.checkpoints.promote, step, await context.store.get_data_position(run.id, step))
    await asyncio.to_thread(run.prune, keep)
    try:
        if url:
            await asyncio.to_thread(lambda: RemoteCheckpoints(url, run).upload(keep))
    except (RunError, ValueError) as error:
        if step == config.train.steps:
            raise RunError(f"{error} The run is done, and the same command tries the copy again.") from None
        context.console.warn_once(
            f"upload {step}", f"{error} The run goes on, and tries again with the next checkpoint."
        )
