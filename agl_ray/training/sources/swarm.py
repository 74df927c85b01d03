"""A step's rollouts when swarm clients bring them: wait until there are enough, and take them."""

import asyncio
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agl_ray.config import Config
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole, describe_step
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.backends.base import Backend
from agl_ray.training.batches import Batches
from agl_ray.training.context import Step
from agl_ray.types import Dataset, RolloutMode
from agl_ray.types.episodes import BatchRule, Pool
from agl_ray.types.training import Group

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


@dataclass
class SwarmState:
    """Where the loop meets the server that clients talk to, on another thread."""

    opening: ServedRun | None = None
    closing: threading.Event = field(default_factory=threading.Event)  # ends the run after the step being learned


class Episodes(Batches):
    def __init__(
        self,
        config: Config,
        run: RunFolder,
        backend: Backend,
        console: RunConsole,
        val_tasks: Dataset[Any] | None,
        state: SwarmState,
        stopping: threading.Event | None = None,
    ) -> None:
        super().__init__(config, run, backend, console, (), val_tasks, stopping=stopping)
        swarm, train = config.swarm, config.train
        sizes = train.batch_size, config.algorithm.group_size
        self._rule = BatchRule(*sizes, swarm.batch_until, swarm.max_episodes, swarm.quiet_s, train.steps)
        self._eval_mode: RolloutMode = "test" if self.validates else "val"
        self._store, self._state = backend.store, state
        self._clocks_run = False
        state.opening = ServedRun(
            backend.store, run.id, run.path, run.url_of("proxy") or "", self._rule, self._eval_mode
        )

        console.say(f"Ready for episodes: {sizes[0]} tasks a step, {sizes[1]} episodes of each.")

    def close(self) -> None:
        """Before the backend goes, so that no request is sent into the void."""
        self._state.opening = None

    async def sample(self, step: Step) -> list[Group] | None:
        if self._stopping.is_set():
            return None
        if not self._clocks_run:
            await self._store.restart_idle_clocks(self._run_id)
            self._clocks_run = True
        with step.phase("sample"):
            if not await self._store.count_batch(self._run_id, step.number, "train"):
                if not await self._wait_for_batch(step):
                    return None
                await self._store.take_episodes(
                    self._run_id, step.number, self._rule, self._config.algorithm.agent_match
                )
            groups = await self._store.get_groups(self._run_id, step.number, "train")
        await self._count_notices(step, "train")
        self._explain(step, "train", scores.outcomes_of(groups))
        ended = _without_lost(trained := self._scored(step, groups))
        outcomes = scores.outcomes_of(ended)
        abandoned = len(scores.outcomes_of(trained)) - len(outcomes)
        step.metrics |= {
            "episodes/abandoned": abandoned,
            "episodes/stale": sum(each.oldest_version not in (None, step.number - 1) for each in outcomes),
            "groups/short": sum(len(group.outcomes) < self._rule.group_size for group in ended),
        }
        step.metrics |= await self._logged(step.number, "train")
        if abandoned:
            self._console.warn_once("abandoned", f"{abandoned} episodes expired or were aborted (episodes/abandoned).")
        return ended

    async def _wait_for_batch(self, step: Step) -> bool:
        """False if the run is told to stop first."""
        while not self._stopping.is_set():
            closing = self._state.closing.is_set()
            pool = await self._store.get_pool(self._run_id, self._rule)
            if pool.evaluated and (closing or pool.full or pool.quiet_s > _EVALUATION_OVER_S):
                await self.report_evaluations()
            self._show(step, pool)
            if closing or pool.full:
                return bool(pool.full)
            await asyncio.sleep(_POLL_S)
        return False

    def _show(self, step: Step, pool: Pool) -> None:
        groups = f"{pool.groups}/{self._rule.batch_size} groups"
        self._console.activity(f"step {step.number}: {groups}, {pool.open} episodes open")
        if pool.unusable:
            self._console.warn_once(
                "unusable",
                "An episode ended without a reward, or without a call to train on. It is not trained on.",
            )
        if why := _SHORT_BATCHES.get(pool.full or ""):
            self._console.warn_once(why, f"Step {step.number} went ahead with {groups}: {why}.")

    async def report_evaluations(self) -> None:
        for number in await self._store.take_evaluations(self._run_id):
            step = Step(number, self._store, self._folder, self._console)
            groups = await self._store.get_groups(self._run_id, number, self._eval_mode)
            metrics = scores.val_metrics(groups, self._floor(step, self._eval_mode, groups), self._eval_mode)
            metrics[f"{self._eval_mode}/abandoned"] = metrics[f"{self._eval_mode}/lost"]
            await self._count_notices(step, self._eval_mode)
            step.metrics = metrics | await self._logged(number, self._eval_mode)
            await step.amend()
            self._console.say(describe_step({"step": number} | metrics, self._rule.last_step))

    async def _logged(self, step: int, mode: RolloutMode) -> dict[str, float]:
        means = await self._store.get_episode_metrics(self._run_id, step, mode)
        return {f"agent/{mode}/{name}": mean for name, mean in means.items()}


def _without_lost(groups: list[Group]) -> list[Group]:
    kept = (replace(group, outcomes=[each for each in group.outcomes if each.ending != "lost"]) for group in groups)
    return [group for group in kept if group.outcomes]
