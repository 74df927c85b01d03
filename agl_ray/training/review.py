"""Looks over each batch: scores it, says what went wrong with it, and stops a run in which nothing works."""

import math
from collections import deque
from collections.abc import Set

from agl_ray.config import Config
from agl_ray.runs import scores
from agl_ray.runs.comparison import compare_batches, read_batch
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import RECENT_ROLLOUTS, Evidence, diagnose
from agl_ray.runs.findings.rollouts import error_signature, most_typical
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.traces.outcomes import step_total, with_failure_rewards, with_penalties, without_need_of_rewards
from agl_ray.training.step import Step
from agl_ray.types import RolloutMode, RunError
from agl_ray.types.training import AlgorithmTraits, Group, Metrics, Outcome, outcomes_of

_MAX_DEAD_STEPS = 3
_NO_CALLS = (
    "The agent earned a reward without calling the model, so there is nothing to train on or to score. "
    "Give its client base_url=llm.endpoint, and turn off any cache of replies."
)
_EXTERNAL_CALLS = (
    "The agent called only other models, and their calls come without token ids of the model being trained. "
    "Give its client base_url=llm.endpoint and model=llm.model."
)
_EXCLUDED_CALLS = (
    "None of the agent's calls is trained on: each was made inside a reward, to a name that is declared as not "
    "trained, or outside the agents that agent_match names. Check `models`, and the pattern against the "
    "`agent.name` of your spans."
)
_COUNTED_TWICE = "The agent's last reward is the sum of its step rewards, so they count twice. Return None."
_ONLY_THE_LAST = "A rollout gave several rewards. Only its last one is used (under Tinker, the last after each call)."
_ONLY_THE_TOTAL = "This algorithm ignores step rewards, except in a rollout's total. PPO and GiGPO use them."
_UNPLACED = (
    "A reward belongs to no call: it came before the first, or its `call` is no reply in this attempt. "
    "(Counted as rewards/unplaced.)"
)


class BatchReview:
    """One for each run, whatever the source of its batches."""

    def __init__(
        self, config: Config, traits: AlgorithmTraits, run: RunFolder, store: LightningStore, console: RunConsole
    ) -> None:
        self._config, self._traits, self._run, self._store, self._console = config, traits, run, store, console
        self._anything_worked = False
        self._dead_steps = 0
        self._parts_seen: set[str] = set()
        self._recent: deque[Group] = deque(maxlen=math.ceil(RECENT_ROLLOUTS / config.algorithm.group_size))

    async def check(self, step: Step, mode: RolloutMode, groups: list[Group], *, may_stop: bool = True) -> None:
        """Counts the batch's notices and shows its problems. Raises RunError if the run is hopeless."""
        await self.count_notices(step, mode)
        is_optional = mode == "train" and not self._traits.needs_rewards
        outcomes = outcomes_of(without_need_of_rewards(groups) if is_optional else groups)
        if may_stop:
            await self._stop_if_hopeless(step, mode, outcomes)
        self._show_problems(step, mode, outcomes)
        self._show_reward_problems(outcomes)
        self._show_unused_weights(outcomes)

    async def count_notices(self, step: Step, mode: RolloutMode) -> None:
        for notice in await self._store.get_notices(self._run.id, step.number, mode):
            key = f"notices/{notice.code}"
            step.metrics[key] = step.metrics.get(key, 0) + notice.count
            self._console.warn_once(key, f"{notice.message} (Counted as {key}.)")

    def score_training(self, step: Step, groups: list[Group]) -> list[Group]:
        """Adds the batch's metrics to the step, and returns its groups as they are trained on."""
        # Only earlier steps count, so that a replay arrives at the same rewards.
        earlier = (each.get("train/reward_min", 0.0) for each in self._run.steps if each["step"] < step.number)
        trained = as_trained(self._config, self._traits, groups, min(earlier, default=0.0))
        floor = self._floor(step, "train", groups)
        step.metrics |= scores.train_metrics(groups, trained, floor, self._traits.needs_rewards)
        self._recent += groups
        return trained

    async def validation_metrics(self, step: Step, mode: RolloutMode, groups: list[Group]) -> Metrics:
        """The score, and its change since the first validation that was measured in the same way."""
        floor, weights = self._floor(step, mode, groups), self._config.val_weights
        metrics = scores.val_metrics(groups, floor, mode, weights)
        alike = self._run.read_history().comparable_with(step.number, self._run.steps)
        first = next((int(each["step"]) for each in alike if f"{mode}/reward" in each), step.number)
        if first < step.number:
            before, now = [await read_batch(self._store, self._run.id, each, mode) for each in (first, step.number)]
            if comparison := compare_batches(before, now, floor, weights):
                metrics |= comparison.as_metrics(mode) | {f"{mode}/change_since": first}
        return metrics

    def report_findings(self) -> None:
        for finding in diagnose(
            Evidence(self._config, self._run.steps, self._recent, ended=False, traits=self._traits)
        ):
            self._console.finding(finding)

    def _floor(self, step: Step, mode: RolloutMode, groups: list[Group]) -> scores.Floor:
        alike = self._run.read_history().comparable_with(step.number, self._run.steps)
        return scores.Floor.of(self._config.rollout.failure_reward, mode, [*alike, step.metrics], groups)

    async def _stop_if_hopeless(self, step: Step, mode: RolloutMode, outcomes: list[Outcome]) -> None:
        """Stops at the third step in a row in which no rollout finishes, or at once if nothing has ever worked.

        Episodes that the model itself makes fail get those three steps: a hard task begins that way.
        """
        worked = any(_problem(outcome) is None for outcome in outcomes)
        self._anything_worked |= worked or any(each.ending == "failed" and each.calls for each in outcomes)
        if mode == "train":
            self._dead_steps = 0 if worked else self._dead_steps + 1
        if self._anything_worked and self._dead_steps < min(_MAX_DEAD_STEPS, self._config.train.steps):
            return
        store = self._store
        if worked or await store.get_steps(self._run.id, step.number):  # a step that is replayed has been judged before
            return
        # The same command then tries again, once the agent is fixed.
        await store.discard_unfinished_steps(self._run.id)
        groups = [Group("", outcomes)]
        for finding in diagnose(Evidence(self._config, [], groups, ended=True, training=False, traits=self._traits)):
            self._console.finding(finding)
        problem, count = _commonest_problem(outcomes)
        if mode == "val" and not self._traits.needs_rewards and any(each.ending == "no_reward" for each in outcomes):
            problem = f"{problem}\n\nOnly validation needs a reward here. To do without it, leave out data.val."
        raise RunError(
            f"None of the {len(outcomes)} {mode} rollouts of step {step.number} worked. "
            f"{count} of them ended like this:\n\n{problem}"
        )

    def _show_problems(self, step: Step, mode: RolloutMode, outcomes: list[Outcome]) -> None:
        unexplained = [outcome for outcome in outcomes if _problem(outcome)]
        while unexplained:
            problem, count = _commonest_problem(unexplained)
            unexplained = [
                outcome for outcome in unexplained if error_signature(_problem(outcome)) != error_signature(problem)
            ]
            self._console.warn_once(
                f"problem {error_signature(problem)}",
                f"{count} of the {len(outcomes)} {mode} rollouts of step {step.number} ended like this:\n{problem}",
            )

    def _show_reward_problems(self, outcomes: list[Outcome]) -> None:
        if self._traits.uses_step_rewards:
            closed = [each for each in outcomes if each.ending == "finished" and each.closing_reward]
            if closed and not any(map(_drops_rewards, closed)):
                self._console.warn_once("twice", _COUNTED_TWICE)
        elif any(map(_drops_rewards, outcomes)) and not self._config.algorithm.group_reward:
            self._console.warn_once("rewards", _ONLY_THE_LAST)
        elif any(outcome.rewards_emitted > 1 for outcome in outcomes):
            self._console.warn_once("step rewards", _ONLY_THE_TOTAL)
        if any(outcome.unplaced_rewards for outcome in outcomes):
            self._console.warn_once("unplaced", _UNPLACED)

    def _show_unused_weights(self, outcomes: list[Outcome]) -> None:
        self._parts_seen.update(name for outcome in outcomes for name in outcome.parts)
        warning = unused_weights(self._config, self._parts_seen)
        if warning and any(each.ending == "finished" for each in outcomes):
            self._console.warn_once("reward_weights", warning)


def as_trained(config: Config, traits: AlgorithmTraits, groups: list[Group], lowest_before: float = 0.0) -> list[Group]:
    """The groups with the rewards that they are trained on: less their penalties, and with one for each failure."""
    settings = config.algorithm
    groups = groups if traits.needs_rewards else without_need_of_rewards(groups)
    failures = config.rollout.failure_reward, settings.intrinsic_coef, lowest_before
    penalties = settings.token_penalty, settings.free_tokens, settings.turn_penalty
    if traits.imitates:  # or the shortest of some equally wrong answers would be imitated
        return with_failure_rewards(groups, *failures)
    if config.rollout.failure_reward is None:  # then a failure's reward follows from the others', penalties included
        return with_failure_rewards(with_penalties(groups, *penalties), *failures)
    return with_penalties(with_failure_rewards(groups, *failures), *penalties)


def unused_weights(config: Config, parts: Set[str]) -> str | None:
    """A warning if `rollout.reward_weights` names a part that is not among the `parts` that the agent has given."""
    if not (unused := sorted(set(config.rollout.reward_weights or ()) - parts)):
        return None
    return (
        f"rollout.reward_weights names {', '.join(unused)}, which no reward has had as a part so far. They have had: "
        f"{', '.join(sorted(parts)) or 'none'}. Give parts with agl.emit_reward, and return None from the agent."
    )


def _problem(outcome: Outcome) -> str | None:
    if outcome.error or outcome.calls:
        return outcome.error
    if outcome.excluded_calls:
        return _EXCLUDED_CALLS
    return _EXTERNAL_CALLS if outcome.external_calls else _NO_CALLS


def _drops_rewards(outcome: Outcome) -> bool:
    """Whether it gave several rewards, and its total is not their sum."""
    kept = not outcome.unplaced_rewards and math.isclose(outcome.reward or 0, step_total(outcome), abs_tol=1e-9)
    return outcome.ending == "finished" and outcome.rewards_emitted > 1 and not kept


def _commonest_problem(outcomes: list[Outcome]) -> tuple[str | None, int]:
    typical, count = most_typical(outcomes, _problem)
    return _problem(typical), count
