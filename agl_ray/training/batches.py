"""Runs a step's rollouts, says what went wrong with them, and stops a run in which nothing works."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from agl_ray.config import Config
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import RECENT_ROLLOUTS, Evidence, diagnose
from agl_ray.runs.findings.rollouts import gist, most_typical
from agl_ray.runs.folder import RunFolder
from agl_ray.store import lifecycle
from agl_ray.traces.failures import step_total, with_failure_rewards
from agl_ray.training.backends.base import Backend
from agl_ray.training.context import Step
from agl_ray.training.sources.tasks import refill_tasks, tasks_of_step
from agl_ray.types import Dataset, RolloutConfig, RolloutMode, RunError
from agl_ray.types.calls import CallRecord
from agl_ray.types.training import Group, Outcome, differ, scored

Demonstrate = Callable[[Any], list[CallRecord]]
_MAX_DEAD_STEPS = 3
_NO_CALLS = (
    "The agent earned a reward without calling the model, so there is nothing to train on or to score. "
    "Give its client base_url=llm.endpoint, and turn off any cache of replies."
)
_FOREIGN_CALLS = (
    "The agent called only other models, and their calls come without token ids of the model being trained. "
    "Give its client base_url=llm.endpoint and model=llm.model."
)
_EXCLUDED_CALLS = (
    "None of the agent's calls is trained on: each was made inside a reward, to a name that is declared as not "
    "trained, or outside the agents that agent_match names. Check `models`, and the pattern against the "
    "`agent.name` of your spans."
)


class _Stopped(Exception):
    pass


class Batches:
    def __init__(
        self,
        config: Config,
        run: RunFolder,
        backend: Backend,
        console: RunConsole,
        tasks: Dataset[Any],
        val_tasks: Dataset[Any] | None,
        demonstrate: Demonstrate | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        """Once `stopping` is set, nothing more is waited for."""
        self._stopping = stopping or threading.Event()
        self.validates = val_tasks is not None
        self._tasks, self._val_tasks = tasks, () if val_tasks is None else val_tasks
        self._folder, self._run_id, self._demonstrate = run, run.id, demonstrate
        self._config, self._backend, self._console = config, backend, console
        self._rules = rules_of(config)
        self._anything_worked = False
        self._dead_steps = 0
        self._recent: deque[Group] = deque(maxlen=math.ceil(RECENT_ROLLOUTS / config.algorithm.group_size))

    async def sample(self, step: Step) -> list[Group] | None:
        """None if the run is to end before this step."""
        if self._stopping.is_set():
            return None
        try:
            with step.phase("sample"):
                if self._demonstrate:
                    return await self._given(step, self._demonstrate)
                groups = await self._with_refills(step, await self._take(step))
                await self._judge(step, "train", groups)
        except _Stopped:
            return None
        step.metrics |= scores.staleness_metrics(groups, step.number)
        groups = self._scored(step, groups)
        return self._refilled(step, groups) if self._config.algorithm.refill_rounds else groups

    async def validate(self, step: Step) -> bool:
        """False if there is nothing to validate on, or the run is stopped first."""
        if not self.validates or self._stopping.is_set():
            return False
        tasks = self._val_tasks
        try:
            with step.phase("val"):
                groups = await self._run(step, "val", [tasks[index] for index in range(len(tasks))], 1)
                await self._judge(step, "val", groups)
        except _Stopped:
            return False
        step.metrics |= scores.val_metrics(groups, self._floor(step, "val", groups))
        return True

    def report_findings(self) -> None:
        """Each once. The errors of rollouts have been shown in full already."""
        for finding in diagnose(Evidence(self._config, self._folder.steps, self._recent, ended=False)):
            self._console.finding(finding)

    def _scored(self, step: Step, groups: list[Group]) -> list[Group]:
        """Adds their metrics to the step, and returns them as they are trained on."""
        trained = self._with_failure_rewards(step, groups)
        step.metrics |= scores.train_metrics(groups, trained, self._floor(step, "train", groups))
        self._recent += groups
        return trained

    def _with_failure_rewards(self, step: Step, groups: list[Group]) -> list[Group]:
        # Only of earlier steps, so that a replay arrives at the same rewards.
        earlier = (each.get("train/reward_min", 0.0) for each in self._folder.steps if each["step"] < step.number)
        settings = self._config.rollout.failure_reward, self._config.algorithm.intrinsic_coef
        return with_failure_rewards(groups, *settings, min(earlier, default=0.0))

    def _tasks_of(self, step: int) -> list[Any]:
        seed = self._config.run.seed if self._config.train.shuffle else None
        return tasks_of_step(self._tasks, step, self._config.train.batch_size, seed)

    async def _given(self, step: Step, demonstrate: Demonstrate) -> list[Group]:
        store, tasks = self._backend.store, self._tasks_of(step.number)
        step.metrics["conversations/given"] = len(tasks)
        await store.add_given_batch(self._run_id, step.number, [(task, demonstrate(task)) for task in tasks])
        return await store.get_groups(self._run_id, step.number, "train")

    async def _take(self, step: Step) -> list[Group]:
        """Queues as far ahead as `train.max_staleness` allows, and takes the first groups that finish."""
        store, train, number = self._backend.store, self._config.train, step.number
        replayed = bool(await store.get_steps(self._run_id, number))  # nothing new is sampled from those weights
        while not replayed:
            taking = await store.take_groups(self._run_id, number, train.batch_size, train.max_staleness, train.steps)
            for ahead in taking.to_queue:
                tasks = [self._as_given(task, ahead) for task in self._tasks_of(ahead)]
                await store.queue_groups(self._run_id, ahead, tasks, self._config.algorithm.group_size, *self._rules)
            if taking.taken:
                if taking.stale or train.max_staleness:
                    step.metrics["groups/stale"] = taking.stale
                break
            await self._roll_out(f"step {number}: {taking.finished}/{train.batch_size} groups")
        return await self._finished(step, "train")

    async def _with_refills(self, step: Step, groups: list[Group]) -> list[Group]:
        size, algorithm = self._config.train.batch_size, self._config.algorithm
        while len(groups) < size * (1 + algorithm.refill_rounds):
            trained = self._with_failure_rewards(step, groups)
            if len(_informative(trained)) >= size or not any(map(scored, trained)):
                break
            more = refill_tasks(self._tasks, step.number, len(groups), size, self._config.run.seed)
            tasks = [self._as_given(task, step.number) for task in more]
            groups = await self._run(step, "train", tasks, algorithm.group_size, after=len(groups))
        return groups

    def _as_given(self, task: Any, step: int) -> Any:
        """A training task as the agent gets it."""
        return task

    def _refilled(self, step: Step, groups: list[Group]) -> list[Group]:
        """The first batch of groups whose rewards differ. With none, all: the learner then says why it did nothing."""
        size, informative = self._config.train.batch_size, _informative(groups)
        step.metrics |= {"groups/refilled": len(groups) - size, "groups/surplus": max(0, len(informative) - size)}
        if len(informative) < size:
            self._console.warn_once(
                "refill",
                f"Step {step.number} has only {len(informative)} of {size} groups whose rewards differ, "
                f"after sampling {len(groups)}, as many as algorithm.refill_rounds allows.",
            )
        return (informative or groups)[:size]

    def _floor(self, step: Step, mode: RolloutMode, groups: list[Group]) -> scores.Floor:
        alike = self._folder.read_history().comparable_with(step.number, self._folder.steps)
        return scores.Floor.of(self._config.rollout.failure_reward, mode, [*alike, step.metrics], groups)

    async def _run(
        self, step: Step, mode: RolloutMode, tasks: Sequence[Any], group_size: int, after: int = 0
    ) -> list[Group]:
        """Adds groups to a batch that has `after` already. Returns all of them."""
        await self._backend.store.open_batch(self._run_id, step.number, mode, tasks, group_size, *self._rules, after)
        return await self._finished(step, mode)

    async def _finished(self, step: Step, mode: RolloutMode) -> list[Group]:
        batch = self._run_id, step.number, mode
        while True:
            finished, total = lifecycle.progress(await self._backend.store.count_batch(*batch))
            if finished == total:
                return await self._backend.store.get_groups(*batch)
            await self._roll_out(f"step {step.number}: {finished}/{total} {mode} rollouts")

    async def _roll_out(self, progress: str) -> None:
        if self._stopping.is_set():
            raise _Stopped
        self._console.activity(progress)
        await self._backend.roll_out()

    async def _judge(self, step: Step, mode: RolloutMode, groups: list[Group]) -> None:
        await self._count_notices(step, mode)
        outcomes = scores.outcomes_of(groups)
        await self._stop_if_hopeless(step, mode, outcomes)
        self._explain(step, mode, outcomes)

    async def _count_notices(self, step: Step, mode: RolloutMode) -> None:
        for notice in await self._backend.store.get_notices(self._run_id, step.number, mode):
            key = f"notices/{notice.code}"
            step.metrics[key] = step.metrics.get(key, 0) + notice.count
            self._console.warn_once(key, f"{notice.message} (Counted as {key}.)")

    async def _stop_if_hopeless(self, step: Step, mode: RolloutMode, outcomes: list[Outcome]) -> None:
        """Stops at the third step in a row in which no rollout finishes, or at once if nothing has ever worked.

        Episodes that fail by their own doing get those three steps: a hard task begins that way.
        """
        worked = any(_problem(outcome) is None for outcome in outcomes)
        self._anything_worked |= worked or any(each.ending == "failed" and each.calls for each in outcomes)
        if mode == "train":
            self._dead_steps = 0 if worked else self._dead_steps + 1
        if self._anything_worked and self._dead_steps < min(_MAX_DEAD_STEPS, self._config.train.steps):
            return
        store = self._backend.store
        if worked or await store.get_steps(self._run_id, step.number):  # a step that is replayed has been judged before
            return
        # The same command then tries again, once the agent is mended.
        await store.discard_unfinished_steps(self._run_id)
        groups = [Group("", outcomes)]
        for finding in diagnose(Evidence(self._config, [], groups, ended=True, training=False)):
            self._console.finding(finding)
        problem, count = _commonest_problem(outcomes)
        raise RunError(
            f"None of the {len(outcomes)} {mode} rollouts of step {step.number} worked. "
            f"{count} of them ended like this:\n\n{problem}"
        )

    def _explain(self, step: Step, mode: RolloutMode, outcomes: list[Outcome]) -> None:
        unexplained = [outcome for outcome in outcomes if _problem(outcome)]
        while unexplained:
            problem, count = _commonest_problem(unexplained)
            unexplained = [outcome for outcome in unexplained if gist(_problem(outcome)) != gist(problem)]
            self._console.warn_once(
                f"problem {gist(problem)}",
                f"{count} of the {len(outcomes)} {mode} rollouts of step {step.number} ended like this:\n{problem}",
            )
        if not self._config.algorithm.uses_step_rewards and any(map(_drops_rewards, outcomes)):
            self._console.warn_once(
                "rewards",
                "A rollout gave several rewards. Only its last one is used (under Tinker, the last after each call).",
            )
        closed = [each for each in outcomes if each.ending == "finished" and each.closing_reward]
        if self._config.algorithm.uses_step_rewards and closed and not any(map(_drops_rewards, closed)):
            self._console.warn_once(
                "twice", "The agent's last reward is the sum of its step rewards, so they count twice. Return None."
            )
        if any(outcome.unplaced_rewards for outcome in outcomes):
            self._console.warn_once(
                "unplaced",
                "A reward belongs to no call: it came before the first, or its `call` is no reply in this attempt. "
                "(Counted as rewards/unplaced.)",
            )


def rules_of(config: Config) -> tuple[RolloutConfig, int, str | None]:
    """What the store needs to queue a batch: when to retry, the seed, and whose calls count."""
    retries = RolloutConfig(
        timeout_seconds=config.rollout.timeout_s,
        max_attempts=config.rollout.max_attempts,
        retry_condition=["failed", "timeout", "unresponsive"],
    )
    return retries, config.run.seed, config.algorithm.agent_match


def _informative(groups: list[Group]) -> list[Group]:
    return [group for group in groups if differ([each.reward or 0.0 for each in scored(group)])]


def _drops_rewards(outcome: Outcome) -> bool:
    """Not so if its total is their sum."""
    kept = not outcome.unplaced_rewards and math.isclose(outcome.reward or 0, step_total(outcome), abs_tol=1e-9)
    return outcome.ending == "finished" and outcome.rewards_emitted > 1 and not kept


def _problem(outcome: Outcome) -> str | None:
    if outcome.error or outcome.calls:
        return outcome.error
    return _EXCLUDED_CALLS if outcome.excluded_calls else _FOREIGN_CALLS if outcome.external_calls else _NO_CALLS


def _commonest_problem(outcomes: list[Outcome]) -> tuple[str | None, int]:
    typical, count = most_typical(outcomes, _problem)
    return _problem(typical), count
