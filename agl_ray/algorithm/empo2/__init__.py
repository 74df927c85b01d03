"""Exploratory Memory-Augmented On- and Off-Policy Optimisation (arXiv 2602.23008).

The agent's side is `emit_tips` and a request to the route `tips`. `contrib.EnvAgent` does both.
"""

import functools
import itertools
import random
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.empo2.tips import TipsConfig, TipsQuery, tips_of
from agl_ray.algorithm.grpo import GRPO
from agl_ray.config.sources import check_sources
from agl_ray.training.backend import MemoryHandle, MemorySpec
from agl_ray.training.spec import RunSpec
from agl_ray.training.step import Step
from agl_ray.types import InputError
from agl_ray.types.training import INTRINSIC, Group, Outcome, scored

_NO_TIPS = (
    "No rollout left a tip, so EMPO2 is only GRPO with a reward for novelty. "
    "Use agl_ray.contrib.EnvAgent, or call agl.emit_tips."
)


class EMPO2(GRPO):
    """GRPO on batches that explore with the model's own tips, and earn a reward for novelty."""

    name = "empo2"
    Settings, section = TipsConfig, "tips"

    def memory(self) -> MemorySpec:
        start = functools.partial(_start_memory, TipsConfig(**dict(self.settings)))
        return MemorySpec(start, routes={"tips": TipsQuery}, models={"tips.encoder": self.settings.encoder})

    def prepare_run(self, spec: RunSpec) -> RunSpec:
        if spec.swarm:
            raise InputError(
                "algorithm.name: EMPO2 tells each task its mode, so it cannot train on a swarm's episodes."
            )
        return super().prepare_run(spec)

    def checked_spec(self, spec: RunSpec) -> RunSpec:
        check_sources("data.train", spec.tasks, _check_is_dict)
        return spec

    def prepare_task(self, task: Any, step: int) -> Any:
        return task | {"train_mode": mode_of(step, self.config.run.seed, self.settings), "global_steps": step}

    async def process_batch(self, groups: list[Group], step: Step, memory: MemoryHandle | None) -> list[Group]:
        """The memory takes in the step's tips and states, and each call is rewarded for novelty."""
        assert memory
        finished = [[each for each in scored(group) if each.ending == "finished"] for group in groups]
        outcomes = list(itertools.chain(*finished))
        with step.phase("remember"):
            novelty, counts = await memory.update("absorb", step.number, finished)
        modes = [mode_of(group.queued_for, self.config.run.seed, self.settings) for group in groups]
        without_tips = sum(tips_of(outcome) is None for outcome in outcomes)
        step.metrics |= counts | {
            "tips/shown": statistics.fmean(mode != "on-policy" for mode in modes),
            "tips/off_policy": statistics.fmean(mode == "off-policy" for mode in modes),
            "tips/episodes_without": without_tips,
            "tips/novelty": statistics.fmean([each for of_rollout in novelty for each in of_rollout[1:]] or [0]),
        }
        if without_tips == len(outcomes):
            step.console.warn_once("no_tips", _NO_TIPS)
        by_outcome = dict(zip(outcomes, novelty, strict=True))
        return [reward_novelty(group, by_outcome) for group in groups]


def _check_is_dict(task: Any) -> None:
    if not isinstance(task, dict):
        raise ValueError('EMPO2 tells a task its mode in a field, so it must be a dict, such as {"seed": 0}')


def _start_memory(config: TipsConfig, saved: Path | None) -> Any:
    from agl_ray.algorithm.empo2.memory import Memory  # it loads torch, which only the memory's process needs

    return Memory(config, saved)


def mode_of(step: int, seed: int, tips: TipsConfig) -> str:
    draw = random.Random(f"mode/{seed}/{step}").random()
    if draw < tips.off_policy:
        return "off-policy"
    return "on-policy-with-tips" if draw < tips.off_policy + tips.on_policy else "on-policy"


def reward_novelty(group: Group, novelty: dict[Outcome, list[float]]) -> Group:
    """Rewards each call for what it reached beyond the least that the group reached with the call of that number.

    Novelty that all rollouts get owes nothing to their actions. Divided by its small deviation, it would be loud noise.
    A rollout that has ended counts with its last call.
    """
    reached = {each: _reached_by_calls(novelty[each]) for each in group.outcomes if each in novelty}
    longest = max(map(len, reached.values()), default=0)
    least = [min(earned[min(call, len(earned) - 1)] for earned in reached.values()) for call in range(longest)]
    rewarded = {
        outcome: _with_bonuses(outcome, [own - floor for own, floor in zip(earned, least, strict=False)])
        for outcome, earned in reached.items()
    }
    return replace(group, outcomes=[rewarded.get(each, each) for each in group.outcomes])


def _reached_by_calls(novelty: list[float]) -> list[float]:
    """The novelty of the state that each call led to. The last gets the mean, so that ending is no loss."""
    return [*novelty[1:], statistics.fmean(novelty[1:] or [0])]


def _with_bonuses(outcome: Outcome, bonuses: list[float]) -> Outcome:
    turns = [
        replace(turn, parts=turn.parts | {INTRINSIC: turn.parts.get(INTRINSIC, 0) + bonus})
        for turn, bonus in zip(outcome.turns, bonuses, strict=True)
    ]
    return replace(outcome, turns=turns)
