"""The training loop."""

from agl_ray.training.algorithm import TrainingAlgorithm
from agl_ray.training.context import RunContext
from agl_ray.training.rl.updates import advantages_in
from agl_ray.training.saver import Saver
from agl_ray.training.sources import BatchSource


async def train(algorithm: TrainingAlgorithm, source: BatchSource, context: RunContext) -> None:
    """Trains from the newest checkpoint to the last step. With `train.max_staleness`, sampling goes on throughout.

    Steps that were done after that checkpoint find their rollouts in the store, and so are replayed, not sampled again.
    """
    settings, backend, run = context.config.train, context.backend, context.run
    number = run.checkpoints.newest_step()
    async with Saver(context, source) as saver:
        if _is_due(number, settings.val_every, settings.steps) and not run.is_validated(number):
            await _validate_and_save(context, saver, number)

        while number < (last := run.last_step(settings)):  # a validation may bring it forward
            number += 1
            step = context.step(number)
            saving = _is_due(number, settings.save_every, last)
            validating = context.val_tasks is not None and _is_due(number, settings.val_every, last)

            await backend.take_times()  # discards those of the last validation
            groups = None if context.stopping.is_set() else await source.next_batch(step)
            if groups is None:
                return await _validate_and_save(context, saver, number - 1)
            groups = await algorithm.process_batch(groups, step, backend.memory)
            step.metrics |= await backend.take_times()

            updates = algorithm.assign_credit(groups)
            with step.phase("learn"):
                step.metrics |= await backend.learn(updates)
            if saving or validating:  # a validated step may turn out to be the best
                with step.phase("save"):
                    await saver.begin()
            with step.phase("publish"):
                await backend.publish(number)
            if validating:
                await context.validate(step)

            await step.commit(trained=advantages_in(updates, is_per_token=algorithm.objective().is_per_token))
            # Only after the commit, so that no checkpoint is ahead of the store.
            await saver.end_step(number, keep=saving or number == run.last_step(settings))
            context.review.report_findings()

        if number < settings.steps:
            await context.store.discard_unfinished_steps(run.id, keep_finished=True)  # what was sampled ahead


def _is_due(step: int, every: int, last: int) -> bool:
    return step in (0, last) or (every > 0 and step % every == 0)


async def _validate_and_save(context: RunContext, saver: Saver, number: int) -> None:
    """For a step that is already trained: step 0, or the one at which the run ends."""
    step = context.step(number)
    if await context.validate(step):
        await step.commit(trained={})
    await saver.wait()
    if number > context.run.checkpoints.newest_step():
        await saver.begin()
        await saver.end_step(number, keep=True)
