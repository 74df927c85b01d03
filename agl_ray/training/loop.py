"""The training loop."""

import asyncio
from collections.abc import Callable, Sequence

from agl_ray.config import Config
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.remote_checkpoints import RemoteCheckpoints
from agl_ray.training.backends.base import Backend
from agl_ray.training.batches import Batches
from agl_ray.training.context import Step
from agl_ray.training.rl.updates import Update, advantages_in
from agl_ray.types import RunError
from agl_ray.types.training import Group

AssignCredit = Callable[[Sequence[Group]], list[Update]]


async def train(
    config: Config, assign_credit: AssignCredit, batches: Batches, backend: Backend, run: RunFolder, console: RunConsole
) -> None:
    """Trains from the newest checkpoint to `train.steps`. With `train.max_staleness`, sampling goes on throughout.

    Steps that were done after that checkpoint find their rollouts in the store, and so are replayed, not sampled again.
    """
    last, resumed_at = config.train.steps, run.checkpoints.newest_step()

    async def end_with(number: int) -> None:
        """Gives a step that is already trained what the first and the last always get."""
        if await batches.validate(step := Step(number, backend.store, run, console)):
            await step.commit(trained={})
        if number > run.checkpoints.newest_step():
            await backend.save(run.checkpoints.staging())
            await _promote(number, config, backend, run, console)

    if _due(resumed_at, config.train.val_every, last) and not run.is_validated(resumed_at):
        await end_with(resumed_at)

    for number in range(resumed_at + 1, last + 1):
        step = Step(number, backend.store, run, console)
        saving = _due(number, config.train.save_every, last)
        validating = batches.validates and _due(number, config.train.val_every, last)

        await backend.take_times()  # validation is no part of a step
        groups = await batches.sample(step)
        if groups is None:
            return await end_with(number - 1)
        step.metrics |= await backend.take_times()
        updates = assign_credit(groups)
        with step.phase("learn"):
            step.metrics |= await backend.learn(updates)
        if saving or validating:  # it may turn out to be the best
            with step.phase("save"):
                await backend.save(run.checkpoints.staging())
        with step.phase("publish"):
            await backend.publish(number)
        if validating:
            await batches.validate(step)

        await step.commit(trained=advantages_in(updates, has_critic=config.algorithm.name == "ppo"))
        batches.report_findings()
        # Only now, so that no checkpoint is ahead of the store.
        if saving or (validating and run.best_step(run.steps, [*run.checkpoints.by_step(), number]) == number):
            await _promote(number, config, backend, run, console)
        await asyncio.to_thread(run.checkpoints.drop_staging)


def _due(step: int, every: int, last: int) -> bool:
    return step in (0, last) or (every > 0 and step % every == 0)


async def _promote(step: int, config: Config, backend: Backend, run: RunFolder, console: RunConsole) -> None:
    keep, url = config.train.keep_checkpoints, config.run.checkpoint_url
    await asyncio.to_thread(run.checkpoints.promote, step, await backend.store.get_data_position(run.id, step))
    await asyncio.to_thread(run.prune, keep)
    try:
        if url:
            await asyncio.to_thread(lambda: RemoteCheckpoints(url, run).upload(keep))
    except (RunError, ValueError) as error:
        if step == config.train.steps:
            raise RunError(f"{error} The run is done, and the same command tries the copy again.") from None
        console.warn_once(f"mirror {step}", f"{error} The run goes on, and tries again with the next checkpoint.")
