"""The training loop."""

from collections.abc import Callable, Sequence
from typing import Any

from agl_ray.config import Config
from agl_ray.loop.backend import Backend
from agl_ray.loop.batches import Batches, Demonstrate
from agl_ray.loop.order import tasks_of_step
from agl_ray.loop.run_folder import RunFolder
from agl_ray.loop.step import Step
from agl_ray.loop.terminal import Terminal
from agl_ray.rl.updates import Update
from agl_ray.types import Dataset
from agl_ray.types.training import Group

AssignCredit = Callable[[Sequence[Group]], list[Update]]


async def train(
    config: Config,
    assign_credit: AssignCredit,
    tasks: Dataset[Any],
    val_tasks: Dataset[Any] | None,
    backend: Backend,
    run: RunFolder,
    terminal: Terminal,
    demonstrate: Demonstrate | None = None,
) -> None:
    """Trains from the newest checkpoint to `train.steps`.

    Steps that were done after that checkpoint find their rollouts in the store, and so are replayed, not sampled again.
    """
    batches = Batches(config, run, backend, terminal, demonstrate)
    last, resumed_at = config.train.steps, run.checkpoints.newest_step()
    order_seed = config.run.seed if config.train.shuffle else None

    if val_tasks is not None and resumed_at in (0, last):
        step = Step(resumed_at, backend.store, run, terminal)
        await batches.validate(step, val_tasks)
        await step.commit(trained=[])

    for number in range(resumed_at + 1, last + 1):
        step = Step(number, backend.store, run, terminal)
        saving = _due(number, config.train.save_every, last)

        groups = await batches.sample(step, tasks_of_step(tasks, number, config.train.batch_size, order_seed))
        updates = assign_credit(groups)
        with step.phase("learn"):
            step.metrics |= await backend.learn(updates)
        if saving:
            with step.phase("save"):
                await backend.save(run.checkpoints.staging())
        with step.phase("publish"):
            await backend.publish(number)
        if val_tasks is not None and _due(number, config.train.val_every, last):
            await batches.validate(step, val_tasks)

        await step.commit(trained=[rollout_id for update in updates for rollout_id in update])
        if saving:  # only now, so that no checkpoint is ahead of the store
            run.checkpoints.promote(number, keep=config.train.keep_checkpoints)


def _due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)
