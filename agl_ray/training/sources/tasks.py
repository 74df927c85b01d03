"""Batches made from a data set: rollouts of its tasks, or its conversations as given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agl_ray.config import Config
from agl_ray.config.sources import DrawnTask, sources_of
from agl_ray.runs import scores
from agl_ray.store import LightningStore
from agl_ray.traces.outcomes import with_failure_rewards
from agl_ray.training.context import RunContext, StopRequested, queue_arguments
from agl_ray.training.sources import BatchSource, curriculum
from agl_ray.training.sources.curriculum import Curriculum
from agl_ray.training.sources.order import refill_tasks, tasks_of_step
from agl_ray.training.sources.selection import choose_groups, steps_to_queue
from agl_ray.training.step import Step
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import Group, GroupBuffer, differ, scored

if TYPE_CHECKING:
    from agl_ray.model.chat import ChatCodec


class TaskSource(BatchSource):
    """Has the workers run a group of rollouts for each of a step's tasks."""

    def __init__(self, context: RunContext, tasks: Dataset[Any], prepare_task: Callable[[Any, int], Any]) -> None:
        self._context, self._config, self._tasks, self._prepare_task = context, context.config, tasks, prepare_task
        self._curriculum = None
        if context.config.train.curriculum:
            self._curriculum = Curriculum(sources_of(tasks), context.config.run.seed, context.run.checkpoints.newest())

    async def next_batch(self, step: Step) -> list[Group] | None:
        review = self._context.review
        try:
            with step.phase("sample"):
                await self._take_groups(step)
                groups = await self._refill(step, await self._context.finished_batch(step, "train"))
                await review.check(step, "train", groups)
        except StopRequested:
            return None
        step.metrics |= scores.staleness_metrics(groups, step.number)
        trained = review.score_training(step, groups)
        if self._curriculum:
            self._curriculum.learn_from(self._without_penalties(groups))
            step.metrics |= self._curriculum.counts() | {"curriculum/replaced": self._count_replaced(groups)}
        if not self._config.algorithm.refill_rounds:
            return trained
        chosen = {group.group_id for group in self._most_informative(step, self._without_penalties(groups))}
        return [group for group in trained if group.group_id in chosen]

    def checkpoint_files(self) -> dict[str, str]:
        return {curriculum.FILE: self._curriculum.dumps()} if self._curriculum else {}

    def _without_penalties(self, groups: list[Group]) -> list[Group]:
        """For telling whose rewards differ. With penalties, nearly every group's would."""
        return with_failure_rewards(groups, self._config.rollout.failure_reward, self._config.algorithm.intrinsic_coef)

    def _tasks_for(self, step: int) -> list[DrawnTask]:
        usual = tasks_for(self._config, self._tasks, step)
        return self._prepared(self._curriculum.edit(usual, step) if self._curriculum else usual, step)

    def _count_replaced(self, groups: list[Group]) -> int:
        """Those of the batch, less any refills, whose task the usual order did not have in its step."""
        batch = groups[: self._config.train.batch_size]
        steps = {group.queued_for for group in batch}
        usual = {
            (step, each.source, each.index) for step in steps for each in tasks_for(self._config, self._tasks, step)
        }
        return sum((group.queued_for, group.source, group.task_index) not in usual for group in batch)

    async def _take_groups(self, step: Step) -> None:
        """Queues as far ahead as `train.max_staleness` allows, and takes the first groups that finish."""
        context, train, number = self._context, self._config.train, step.number
        if await context.store.get_steps(context.run_id, number):
            return  # the step is replayed, and nothing new may be sampled from its old weights
        while True:
            buffer = await take_finished_groups(
                context.store, context.run_id, number, train.batch_size, train.max_staleness
            )
            for ahead in steps_to_queue(
                buffer, number, min(number + train.max_staleness, train.steps), train.batch_size
            ):
                arguments = queue_arguments(self._config, self._tasks_for(ahead), self._config.algorithm.group_size)
                await context.store.queue_groups(context.run_id, ahead, **arguments)
            if buffer.is_taken:
                break
            finished = sum(group.is_finished for group in buffer.waiting)
            await context.roll_out(f"step {number}: {finished}/{train.batch_size} groups")
        if buffer.dropped or train.max_staleness:
            step.metrics["groups/stale"] = buffer.dropped

    async def _refill(self, step: Step, groups: list[Group]) -> list[Group]:
        """Samples further tasks until enough groups have unequal rewards, within `algorithm.refill_rounds`."""
        size, algorithm = self._config.train.batch_size, self._config.algorithm
        while len(groups) < size * (1 + algorithm.refill_rounds):
            so_far = self._without_penalties(groups)
            if len(_informative(so_far)) >= size or not any(map(scored, so_far)):
                break
            more = refill_tasks(self._tasks, step.number, len(groups), size, self._config.run.seed)
            tasks = self._prepared(more, step.number)
            groups = await self._context.run_batch(step, "train", tasks, algorithm.group_size, after=len(groups))
        return groups

    def _prepared(self, tasks: list[DrawnTask], step: int) -> list[DrawnTask]:
        return [replace(each, task=self._prepare_task(each.task, step)) for each in tasks]

    def _most_informative(self, step: Step, groups: list[Group]) -> list[Group]:
        """The first batch of groups whose rewards differ. With none, all: the learner then says why it did nothing."""
        size, informative = self._config.train.batch_size, _informative(groups)
        step.metrics |= {"groups/refilled": len(groups) - size, "groups/surplus": max(0, len(informative) - size)}
        if len(informative) < size:
            step.console.warn_once(
                "refill",
                f"Step {step.number} has only {len(informative)} of {size} groups whose rewards differ, "
                f"after sampling {len(groups)}, as many as algorithm.refill_rounds allows.",
            )
        return (informative or groups)[:size]


class DemonstrationSource(BatchSource):
    """Stores each conversation as a rollout that has earned 1. Nothing is sampled."""

    def __init__(self, context: RunContext, conversations: Dataset[Any], codec: "ChatCodec") -> None:
        self._context, self._conversations, self._codec = context, conversations, codec

    async def next_batch(self, step: Step) -> list[Group]:
        context = self._context
        with step.phase("sample"):
            given = tasks_for(context.config, self._conversations, step.number)
            step.metrics["conversations/given"] = len(given)
            return await add_demonstrations(context.store, context.run_id, step.number, given, self._codec)


def tasks_for(config: Config, tasks: Dataset[Any], step: int) -> list[DrawnTask]:
    return tasks_of_step(tasks, step, config.train.batch_size, config.run.seed if config.train.shuffle else None)


async def take_finished_groups(
    store: LightningStore, run_id: str, step: int, size: int, max_staleness: int
) -> GroupBuffer:
    """Gives the step its batch if enough groups have finished, and drops the stale ones. Safe to repeat."""
    buffer = await store.get_group_buffer(run_id, step)
    if buffer.is_taken:
        return buffer
    chosen, stale = choose_groups(buffer.waiting, size, oldest_allowed=step - 1 - max_staleness)
    return await store.take_groups(run_id, step, chosen, stale) if chosen or stale else buffer


async def add_demonstrations(
    store: LightningStore, run_id: str, step: int, conversations: Sequence[DrawnTask], codec: "ChatCodec"
) -> list[Group]:
    from agl_ray.model.chat.conversations import as_calls, images_of

    given = []
    for each in conversations:
        shown = images_of(codec, each.task).items()
        images = {digest: image._replace(id=await store.add_image(image.url)) for digest, image in shown}
        given.append((each.task, as_calls(codec, each.task, images)))
    await store.add_given_batch(run_id, step, given, [each.source for each in conversations])
    return [replace(group, is_demonstration=True) for group in await store.get_groups(run_id, step, "train")]


def check_demonstrations(conversations: Dataset[Any], codec: "ChatCodec") -> None:
    for source in sources_of(conversations):
        _check_conversations(source.key_under("data.train"), source.tasks, codec)


def _check_conversations(key: str, conversations: Dataset[Any], codec: "ChatCodec") -> None:
    from agl_ray.model.chat.conversations import as_calls, images_of

    for index in range(len(conversations)):
        conversation = conversations[index]
        try:
            as_calls(codec, conversation, images_of(codec, conversation))
            if "rollout_id" in conversation and conversation.get("mode") in ("val", "test"):
                raise ValueError("it is from a validation, which must stay unseen. Export the chats again")
        except ValueError as error:
            raise InputError(f"{key}: conversation {index + 1} cannot be used: {error}.") from None


def _informative(groups: list[Group]) -> list[Group]:
    return [group for group in groups if differ([each.reward or 0.0 for each in scored(group)])]
