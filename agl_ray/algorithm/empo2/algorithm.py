"""EMPO2's batches: each step draws a mode, and afterwards the memory takes in its rollouts and rewards novelty."""

import random
import statistics
from dataclasses import replace
from typing import Any

from agl_ray.config.schema import TipsConfig
from agl_ray.training.batches import Batches
from agl_ray.training.context import Step
from agl_ray.types.training import INTRINSIC, Group, Outcome, scored

_NO_TIPS = (
    "No rollout left a tip, so EMPO2 is only GRPO with a reward for novelty. "
    "Use agl_ray.contrib.EnvAgent, or call agl.emit_tips."
)


def mode_of(step: int, seed: int, tips: TipsConfig) -> str:
    draw = random.Random(f"mode/{seed}/{step}").random()
    if draw < tips.off_policy:
        return "off-policy"
    return "on-policy-with-tips" if draw < tips.off_policy + tips.on_policy else "on-policy"


class Explorations(Batches):
    async def sample(self, step: Step) -> list[Group] | None:
        groups = await super().sample(step)
        if groups is None:
            return None
        assert self._backend.memory
        outcomes = [outcome for group in groups for outcome in scored(group) if outcome.ending == "finished"]
        with step.phase("remember"):
            novelty, counts = await self._backend.memory.absorb(step.number, outcomes)
        modes = [mode_of(group.queued_for, self._config.run.seed, self._config.tips) for group in groups]
        step.metrics |= counts | {
            "tips/shown": statistics.fmean(mode != "on-policy" for mode in modes),
            "tips/off_policy": statistics.fmean(mode == "off-policy" for mode in modes),
            "tips/episodes_without": sum(outcome.tips is None for outcome in outcomes),
            "tips/novelty": statistics.fmean([each for of_rollout in novelty for each in of_rollout[1:]] or [0]),
        }
        if not any(outcome.tips for outcome in outcomes):
            self._console.warn_once("no_tips", _NO_TIPS)
        rewarded = dict(zip(outcomes, map(_with_novelty, outcomes, novelty), strict=True))
        return [replace(group, outcomes=[rewarded.get(each, each) for each in group.outcomes]) for group in groups]

    def _as_given(self, task: Any, step: int) -> Any:
        mode = mode_of(step, self._config.run.seed, self._config.tips)
        return task | {"train_mode": mode, "global_steps": step} if isinstance(task, dict) else task


def _with_novelty(outcome: Outcome, novelty: list[float]) -> Outcome:
    """A call earns the novelty of the state that it led to. The last gets the mean, so that ending is no loss."""
    reached = [*novelty[1:], statistics.fmean(novelty[1:] or [0])]
    turns = [
        replace(turn, parts=turn.parts | {INTRINSIC: turn.parts.get(INTRINSIC, 0) + earned})
        for turn, earned in zip(outcome.turns, reached, strict=True)
    ]
    return replace(outcome, turns=turns)
