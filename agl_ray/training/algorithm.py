"""What the launcher and the loop ask of an algorithm. docs/algorithms.md shows how to write one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agl_ray.config import Config
from agl_ray.training.backend import MemoryHandle, MemorySpec
from agl_ray.training.judging import GroupReward
from agl_ray.training.rl.objective import (
    USER_LOSS_ARGUMENTS,
    LossTerm,
    Objective,
    Teacher,
    entropy_term,
    kl_term,
    policy_term,
    try_objective,
)
from agl_ray.training.rl.updates import Update, plan_updates
from agl_ray.training.spec import RunSpec
from agl_ray.training.step import Step
from agl_ray.types import Dataset, InputError, RunError
from agl_ray.types.training import Advantages, AlgorithmTraits, Group, Outcome, scored
from agl_ray.utils.imports import import_named

_FIXED_LENGTH = 512  # the scale of the aggregation `fixed_length`, if replies have no limit


class TrainingAlgorithm(ABC):
    """Only `advantages` must be overridden. The other methods declare loss terms, extra models and batch hooks."""

    config: Config
    traits = AlgorithmTraits()

    @abstractmethod
    def advantages(self, groups: Sequence[Group]) -> Advantages:
        """The rollouts to train on, each with one advantage, or one for each of its turns."""

    def policy_loss(self) -> LossTerm:
        return policy_term(self.config.algorithm)

    def extra_losses(self) -> list[LossTerm]:
        """Terms that are added to the policy loss."""
        settings, terms = self.config.algorithm, []
        if settings.kl_coef and not settings.kl_in_reward:
            terms.append(kl_term(settings.kl_coef))
        if settings.entropy_coef:
            terms.append(entropy_term(settings.entropy_coef))
        return terms

    def critic_loss(self) -> LossTerm | None:
        """With one, the learner trains a critic, and takes what `advantages` gives as rewards."""
        return None

    def teacher(self) -> Teacher | None:
        """With one, the learner adds its part to the advantage of each token."""
        return None

    def group_reward(self) -> GroupReward | None:
        """What scores each training group as a whole, before anything else sees its rewards."""
        return None

    def memory(self) -> MemorySpec | None:
        """State that the algorithm keeps between steps."""
        return None

    def uses_demonstrations(self, tasks: Dataset[Any]) -> bool:
        """Whether these tasks are conversations to train on as given, with no agent."""
        return False

    def prepare_run(self, spec: RunSpec) -> RunSpec:
        """The run as this algorithm needs it. Raises InputError if it cannot train on it."""
        modules = self._user_modules()
        return replace(spec, config=self.config, objective=self.objective(), memory=self.memory(), user_modules=modules)

    def checked_spec(self, spec: RunSpec) -> RunSpec:
        """Raises InputError if it cannot use the tasks, or a model of its own. The policy has been read by then."""
        return spec

    def prepare_task(self, task: Any, step: int) -> Any:
        """A training task of that step, as the agent gets it."""
        return task

    async def process_batch(self, groups: list[Group], step: Step, memory: MemoryHandle | None) -> list[Group]:
        """The groups to take advantages of. It may add to `step.metrics`."""
        return groups

    def objective(self) -> Objective:
        return Objective(
            self.policy_loss(), self.extra_losses(), self.critic_loss(), self.traits.imitates, self.teacher()
        )

    def checked_group_reward(self) -> GroupReward | None:
        if (reward := self.group_reward()) and (
            self.traits.uses_step_rewards or not self.traits.compares_within_groups
        ):
            raise InputError(
                "algorithm.group_reward: its scores are of whole rollouts, and mean nothing outside their group, so "
                f"{self.config.algorithm.name} cannot use them. Choose grpo."
            )
        return reward

    def check_losses(self) -> None:
        """Tries the loss terms of a user's class on made-up tokens, so that a wrong one is found before training."""
        if self._user_modules():
            try_objective(self.objective(), self.config.algorithm)

    def checked_advantages(self, given: Any) -> Advantages:
        try:
            per_turn = {outcome: _per_turn(own, outcome) for outcome, own in given.items()}
            return {outcome: own if np.ndim(given[outcome]) else own[0] for outcome, own in per_turn.items()}
        except (AttributeError, IndexError, TypeError, ValueError):
            raise RunError(
                f"{type(self).__name__} gave advantages that cannot be used. They must be a dict from each rollout "
                f"that made a call to a finite number, or to one for each of its turns. It gave {given!r:.200}"
            ) from None

    def assign_credit(self, groups: Sequence[Group]) -> list[Update]:
        """The step's optimiser updates."""
        settings, train = self.config.algorithm, self.config.train
        if groups is None:
            raise RunError(f"{type(self).__name__}.process_batch must return the groups to train on.")
        if settings.advantage:
            advantages = _users_advantages(settings.advantage, groups)
        else:
            advantages = self.checked_advantages(self.advantages(groups))
        max_tokens = self.config.sampler.max_tokens or _FIXED_LENGTH
        return plan_updates(advantages, settings.aggregation, train.mini_batches, train.epochs, max_tokens)

    def _user_modules(self) -> list[str]:
        classes = [each for each in type(self).__mro__ if issubclass(each, TrainingAlgorithm)]
        return sorted({each.__module__ for each in classes if not each.__module__.startswith("agl_ray.")})


def _per_turn(advantage: Any, outcome: Outcome) -> tuple[float, ...]:
    """Raises ValueError unless it is one finite number, or one for each turn."""
    return tuple(np.broadcast_to(np.asarray_chkfinite(advantage, float), outcome.calls).tolist())


def check_user_functions(config: Config) -> None:
    """Imports `algorithm.advantage` and `algorithm.loss`, and checks their arguments."""
    settings = config.algorithm
    if settings.advantage:
        _check_arguments("algorithm.advantage", settings.advantage, "group", None)
    if settings.group_reward not in (None, "judge"):
        _check_arguments("algorithm.group_reward", str(settings.group_reward), "task, conversations", None, None)
    if ":" in settings.loss:
        _check_arguments(
            "algorithm.loss", settings.loss, ", ".join(USER_LOSS_ARGUMENTS), **dict.fromkeys(USER_LOSS_ARGUMENTS)
        )


def _check_arguments(key: str, name: str, form: str, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(import_named(key, name)).bind(*args, **kwargs)
    except TypeError:
        raise InputError(f"{key}: {name} must be a function of ({form}).") from None


def _users_advantages(name: str, groups: Sequence[Group]) -> Advantages:
    function, advantages = import_named("algorithm.advantage", name), Advantages()
    for group in filter(None, map(scored, groups)):
        given = function(group)
        try:
            for outcome, own in zip(group, given, strict=True):
                advantages[outcome] = _per_turn(own, outcome)
        except (TypeError, ValueError):
            raise RunError(
                f"algorithm.advantage: {name} returned {given!r:.200}. For each of the group's {len(group)} rollouts "
                "it must give a finite number, or a list with one for each of its turns."
            ) from None
    return advantages
