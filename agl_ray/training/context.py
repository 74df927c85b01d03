"""A running run, as the loop and the sources of batches see it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

from agl_ray.config import Config
from agl_ray.config.sources import DrawnTask, every_task
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore, lifecycle
from agl_ray.training.backend import Backend
from agl_ray.training.judging import GroupReward, judge_batch
from agl_ray.training.review import BatchReview
from agl_ray.training.step import Step
from agl_ray.types import Dataset, RolloutConfig, RolloutMode
from agl_ray.types.training import AlgorithmTraits, Group


class StopRequested(Exception):
    """The run was asked to end while it waited for rollouts."""


class RunContext:
    """The run's config, folder, backend and console, and the running of batches on that backend."""

    def __init__(
        self,
        config: Config,
        traits: AlgorithmTraits,
        run: RunFolder,
        backend: Backend,
        console: RunConsole,
        val_tasks: Dataset[Any] | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        """Once `stopping` is set, no more rollouts are waited for."""
        self.config, self.run, self.backend, self.console = config, run, backend, console
        self.store, self.run_id, self.val_tasks = backend.store, run.id, val_tasks
        self.stopping = stopping or threading.Event()
        self.group_reward: GroupReward | None = None  # the launcher sets the algorithm's
        self.review = BatchReview(config, traits, run, backend.store, console)

    def step(self, number: int) -> Step:
        return Step(number, self.store, self.run, self.console)

    async def validate(self, step: Step) -> bool:
        """False if there are no validation tasks, or if the run is stopped first."""
        if self.val_tasks is None or self.stopping.is_set():
            return False
        try:
            with step.phase("val"):
                groups = await self.run_batch(step, "val", every_task(self.val_tasks), self.config.train.val_samples)
                await self.review.check(step, "val", groups)
        except StopRequested:
            return False
        step.metrics |= await self.review.validation_metrics(step, "val", groups)
        return True

    async def run_batch(
        self, step: Step, mode: RolloutMode, tasks: Sequence[DrawnTask], group_size: int, after: int = 0
    ) -> list[Group]:
        """Adds groups to a batch that has `after` already, and returns all of them once they have finished."""
        arguments = queue_arguments(self.config, tasks, group_size)
        await self.store.open_batch(self.run_id, step.number, mode, after=after, **arguments)
        return await self.finished_batch(step, mode)

    async def finished_batch(self, step: Step, mode: RolloutMode) -> list[Group]:
        async for progress in batch_progress(self.store, self.run_id, step.number, mode):
            await self.roll_out(f"step {step.number}: {progress} {mode} rollouts")
        return await self.groups_of(step, mode)

    async def groups_of(self, step: Step, mode: RolloutMode) -> list[Group]:
        """Of a batch that has finished. A group reward scores only training: its scores mean nothing across groups."""
        if mode != "train" or not self.group_reward:
            return await self.store.get_groups(self.run_id, step.number, mode)
        self.console.activity(f"step {step.number}: scoring the groups")
        timeout_s = self.config.rollout.timeout_s
        judging = asyncio.create_task(judge_batch(self.group_reward, self.store, self.run_id, step.number, timeout_s))
        while not (await asyncio.wait([judging], timeout=0.2))[0]:
            if self.stopping.is_set():
                judging.cancel()
                raise StopRequested
        groups, metrics = judging.result()
        step.metrics |= metrics
        return groups

    async def roll_out(self, progress: str) -> None:
        """Lets the workers work for a moment."""
        if self.stopping.is_set():
            raise StopRequested
        self.console.activity(progress)
        await self.backend.roll_out()


async def batch_progress(store: LightningStore, run_id: str, step: int, mode: RolloutMode) -> AsyncIterator[str]:
    """Yields "finished/total" until all the rollouts of the batch have finished."""
    while True:
        finished, total = lifecycle.progress(await store.count_batch(run_id, step, mode))
        if finished == total:
            return
        yield f"{finished}/{total}"


def queue_arguments(config: Config, tasks: Sequence[DrawnTask], group_size: int) -> dict[str, Any]:
    """What the store needs to queue a group for each task."""
    retries = RolloutConfig(
        timeout_seconds=config.rollout.timeout_s,
        max_attempts=config.rollout.max_attempts,
        retry_condition=["failed", "timeout", "unresponsive"],
    )
    return {
        "tasks": [each.task for each in tasks],
        "sources": [each.source for each in tasks],
        "task_indices": [each.index for each in tasks],
        "group_size": group_size,
        "config": retries,
        "seed": config.run.seed,
        "agent_match": config.algorithm.agent_match,
        "reward_weights": config.rollout.reward_weights,
    }
