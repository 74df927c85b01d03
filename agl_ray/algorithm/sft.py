"""Supervised fine-tuning, on the model's own best rollouts or on given conversations."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config.schema import Section
from agl_ray.config.tasks import is_conversation
from agl_ray.training.rl.objective import LossTerm, unclipped
from agl_ray.types import Dataset
from agl_ray.types.training import Advantages, AlgorithmTraits, Group, Outcome, differ, reaches, scored


class SFT(WeightTraining):
    """Each step rolls out, keeps the best fraction, and trains on those replies."""

    name = "sft"
    traits = AlgorithmTraits(compares_within_groups=False, imitates=True)

    class Settings(Section):
        """SFT's keys under `algorithm`."""

        keep_fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
        """SFT: at most this share of a step's rollouts is trained on, the best first."""
        imitate: Literal["auto", "rollouts", "conversations"] = "auto"
        """SFT: what to train on. `auto` is conversations if the first task is one."""

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        fraction = 1 if any(group.is_demonstration for group in groups) else self.settings.keep_fraction
        return dict.fromkeys(best_rollouts(groups, fraction), 1.0)

    def policy_loss(self) -> LossTerm:
        if ":" in self.config.algorithm.loss:  # the user's own
            return super().policy_loss()
        return LossTerm(lambda tokens: unclipped(-tokens.advantages * tokens.logprobs), scales_with_advantage=True)

    def uses_demonstrations(self, tasks: Dataset[Any]) -> bool:
        imitate = self.settings.imitate
        return is_conversation(tasks[0]) if imitate == "auto" else imitate == "conversations"


def best_rollouts(groups: Sequence[Group], fraction: float) -> list[Outcome]:
    """The best `fraction` of those that finished, spread over as many tasks as ties allow.

    Rollouts with the batch's lowest reward never make up the number: imitating failures would teach them. If all
    earned the same, they are taken for failures unless that reward is positive.
    """
    ranked: list[tuple[float, int, Outcome]] = []
    for group in groups:
        rewarded = [(each.reward or 0.0, each) for each in scored(group) if each.ending == "finished"]
        rewarded.sort(key=lambda pair: -pair[0])
        ranked += [(reward, place, outcome) for place, (reward, outcome) in enumerate(rewarded)]
    ranked.sort(key=lambda entry: (-entry[0], entry[1]))
    if not ranked:
        return []
    floor = ranked[-1][0] if differ([ranked[0][0], ranked[-1][0]]) else 0
    best = ranked[: max(1, math.floor(fraction * len(ranked)))]
    return [outcome for reward, _, outcome in best if not reaches(floor, reward)]
