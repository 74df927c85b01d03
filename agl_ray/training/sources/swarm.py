"""Batches of the episodes that swarm clients bring."""

import asyncio
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

from agl_ray.runs.comparison import one_group_per_task, read_batch
from agl_ray.runs.console import describe_step
from agl_ray.store import LightningStore
from agl_ray.training.context import RunContext, StopRequested
from agl_ray.training.sources import BatchSource
from agl_ray.training.sources.selection import BatchRule
from agl_ray.training.step import Step
from agl_ray.types import RolloutMode
from agl_ray.types.training import EpisodePool, Group, Metrics, outcomes_of

_POLL_S = 0.2
_EVALUATION_OVER_S = 2.0
_SHORT_BATCHES = {
    "overflow": "too few tasks had algorithm.group_size episodes. Give the episodes of one task the same task_id",
    "quiet": "no episode had been open for swarm.quiet_s",
}


@dataclass(frozen=True)
class ServedRun:
    """A run that is ready for episodes."""

    store: LightningStore
    run_id: str
    folder: Path
    proxy_url: str
    rule: BatchRule
    eval_mode: RolloutMode  # "test" if "val" is taken by the run's own validation

    async def pool(self) -> EpisodePool:
        return await self.store.get_episode_pool(self.run_id)

    async def claim(
        self, client_id: str, claim_id: str, key_digest: str, mode: RolloutMode, idle_s: float
    ) -> str | None:
        """The rollout id of a new episode, or None if there is no room now. Callers must take turns."""
        pool = await self.pool()
        version = pool.version if self.rule.has_room(pool) else None
        return await self.store.claim_episode(self.run_id, client_id, claim_id, key_digest, mode, idle_s, version)

    async def take_batch(self, step: int, agent_match: str | None) -> None:
        chosen, passed_over = self.rule.choose(await self.pool(), await self.store.get_ended_episodes(self.run_id))
        await self.store.take_episodes(self.run_id, step, chosen, passed_over, agent_match)


@dataclass
class SwarmState:
    """What the loop shares with the server that clients talk to, on another thread."""

    run: ServedRun | None = None  # None while it starts or stops
    closing: threading.Event = field(default_factory=threading.Event)  # ends the run after the step being learned


class SwarmSource(BatchSource):
    """Waits until the clients have brought enough episodes, and takes them."""

    def __init__(self, context: RunContext, state: SwarmState) -> None:
        config, run = context.config, context.run
        swarm, train, group_size = config.swarm, config.train, config.algorithm.group_size
        self._context, self._store, self._console, self._state = context, context.store, context.console, state
        self._rule = BatchRule(
            train.batch_size, group_size, swarm.batch_until, swarm.max_episodes, swarm.quiet_s, train.steps
        )
        eval_mode: RolloutMode = "val" if context.val_tasks is None else "test"
        self._run = state.run = ServedRun(
            self._store, run.id, run.path, run.url_of("proxy") or "", self._rule, eval_mode
        )
        self._clocks_run = False
        self._console.say(f"Ready for episodes: {train.batch_size} tasks a step, {group_size} episodes of each.")

    def close(self) -> None:
        """Call it before the backend goes, so that the server sends no more requests there."""
        self._state.run = None

    async def next_batch(self, step: Step) -> list[Group] | None:
        run_id, review = self._run.run_id, self._context.review
        if not self._clocks_run:
            await self._store.restart_idle_clocks(run_id)
            self._clocks_run = True
        with step.phase("sample"):
            if not await self._store.count_batch(run_id, step.number, "train"):
                if not await self._wait_for_batch(step):
                    return None
                await self._run.take_batch(step.number, self._context.config.algorithm.agent_match)
            try:
                groups = await self._context.groups_of(step, "train")
            except StopRequested:
                return None
        await review.check(step, "train", groups, may_stop=False)
        trained = review.score_training(step, groups)
        ended = _without_lost(trained)
        outcomes = outcomes_of(ended)
        abandoned = sum(each.ending == "lost" and each.status != "succeeded" for each in outcomes_of(trained))
        step.metrics |= {
            "episodes/abandoned": abandoned,
            "episodes/stale": sum(each.oldest_version not in (None, step.number - 1) for each in outcomes),
            "groups/short": sum(len(group.outcomes) < self._rule.group_size for group in ended),
        }
        step.metrics |= await self._logged_by_clients(step.number, "train")
        if abandoned:
            self._console.warn_once("abandoned", f"{abandoned} episodes expired or were aborted (episodes/abandoned).")
        return ended

    async def report_evaluations(self) -> None:
        """Adds the scores of the evaluation episodes that have ended to the steps whose weights they ran on."""
        run_id, mode, review = self._run.run_id, self._run.eval_mode, self._context.review
        for number in await self._store.take_evaluations(run_id):
            step = self._context.step(number)
            groups = one_group_per_task(await read_batch(self._store, run_id, number, mode))
            metrics = await review.validation_metrics(step, mode, groups)
            metrics[f"{mode}/abandoned"] = metrics[f"{mode}/lost"]
            await review.count_notices(step, mode)
            step.metrics = metrics | await self._logged_by_clients(number, mode)
            await step.amend()
            self._console.say(describe_step({"step": number} | metrics, self._rule.last_step))

    async def _wait_for_batch(self, step: Step) -> bool:
        """False if the run is told to stop first."""
        while not self._context.stopping.is_set():
            closing = self._state.closing.is_set()
            pool = await self._run.pool()
            is_ready = self._rule.why_ready(pool) is not None
            if pool.evaluated and (closing or is_ready or pool.quiet_s > _EVALUATION_OVER_S):
                await self.report_evaluations()
            self._show(step, pool)
            if closing or is_ready:
                return is_ready
            await asyncio.sleep(_POLL_S)
        return False

    def _show(self, step: Step, pool: EpisodePool) -> None:
        groups = f"{self._rule.whole_groups(pool)}/{self._rule.batch_size} groups"
        self._console.activity(f"step {step.number}: {groups}, {pool.open} episodes open")
        if pool.unusable:
            self._console.warn_once(
                "unusable", "An episode ended without a reward, or without a call to train on. It is not trained on."
            )
        if why := _SHORT_BATCHES.get(self._rule.why_ready(pool) or ""):
            self._console.warn_once(why, f"Step {step.number} went ahead with {groups}: {why}.")

    async def _logged_by_clients(self, step: int, mode: RolloutMode) -> Metrics:
        means = await self._store.get_episode_metrics(self._run.run_id, step, mode)
        return {f"agent/{mode}/{name}": mean for name, mean in means.items()}


def _without_lost(groups: list[Group]) -> list[Group]:
    kept = (replace(group, outcomes=[each for each in group.outcomes if each.ending != "lost"]) for group in groups)
    return [group for group in kept if group.outcomes]
