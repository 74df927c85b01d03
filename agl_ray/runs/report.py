"""The report of `agl compare`, which the dashboard shows too: which steps it takes, and what it says of them."""

import json
from dataclasses import dataclass
from typing import Any

from agl_ray.runs import scores
from agl_ray.runs.comparison import Batch, Comparison, Means, Pair, compare_batches, read_batch
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import AGENT_CODE, SCORE_KEYS, VAL_TASKS, Change
from agl_ray.store import LightningStore
from agl_ray.types import InputError
from agl_ray.types.training import differ


@dataclass(frozen=True)
class Side:
    """One validation of a run, or an evaluation."""

    run: RunFolder
    step: int
    batch: Batch
    chosen_among: int  # it is the best of so many validations

    @property
    def label(self) -> str:
        name = self.run.path.resolve().name
        return name if self.run.is_evaluation else f"{name}, step {self.step}"


async def read_side(run: RunFolder, store: LightningStore, step: int | None) -> Side:
    """Without `step`, the best after step 0."""
    steps, history, chosen_among = run.logged_steps(), run.read_history(), 1
    if not (validated := [int(each["step"]) for each in steps if "val/reward" in each]):
        raise InputError(f"{run.path} has no validation. Score it with `agl eval`, and compare the folder of that.")
    if step is None:
        trained = [each for each in validated if each] or validated
        step, chosen_among = history.best_step(steps, trained), len(trained)
    if step is None or step not in validated:
        raise InputError(f"{run.path} did not validate step {step}. Choose one of {', '.join(map(str, validated))}.")
    if not (batch := await read_batch(store, run.id, step, "val")):
        raise InputError(
            f"The store of {run.path} no longer has the rollouts of step {step}. Score that step with `agl eval`."
        )
    return Side(run, step, batch, chosen_among)


def report_on(a: Side, b: Side) -> dict[str, Any]:
    config, groups = b.run.read_config(), [group for _, group in (*a.batch, *b.batch)]
    earlier = [each for side in (a, b) for each in side.run.read_history().comparable_with(side.step, _steps(side))]
    floor = scores.Floor.of(config.rollout.failure_reward, "val", earlier, groups)
    if (comparison := compare_batches(a.batch, b.batch, floor, config.val_weights)) is None:
        raise InputError(f"{a.label} and {b.label} have no task in common. Give both the same: agl eval --tasks FILE")
    changed = [_task(comparison, pair) for pair in comparison.pairs if differ(comparison.rewards(pair))]
    changed.sort(key=lambda task: -abs(task["b"] - task["a"]))
    return {
        **_figures(comparison.overall()),
        "labels": {"a": a.label, "b": b.label},
        "steps": {"a": a.step, "b": b.step},
        "sources": {name: _figures(each) for name, each in comparison.by_source().items()},
        "parts": {name: _figures(each) for name, each in comparison.by_part().items()},
        "better": [task for task in changed if task["b"] > task["a"]],
        "worse": [task for task in changed if task["b"] < task["a"]],
        "only_in_a": comparison.only_in_a,
        "only_in_b": comparison.only_in_b,
        "notes": _notes(a, b, comparison),
    }


def _steps(side: Side) -> list[dict[str, float]]:
    return [each for each in side.run.logged_steps() if each["step"] <= side.step]


def _figures(means: Means) -> dict[str, Any]:
    difference = means.difference
    figures = {"difference": difference.mean, "interval": difference.interval, "verdict": difference.verdict}
    return figures | {"a": means.a, "b": means.b, "tasks": means.tasks}


def _task(comparison: Comparison, pair: Pair) -> dict[str, Any]:
    """With a typical rollout of each side: the one whose reward is nearest to the side's mean."""
    means = dict(zip("ab", comparison.rewards(pair), strict=True))
    rollouts = {}
    for side, tries in (("a", pair.a), ("b", pair.b)):
        distances = [abs(reward - means[side]) for reward in scores.rewards_of(tries, comparison.floor)]
        rollouts[f"rollout_{side}"] = tries[distances.index(min(distances))].rollout_id
    return {"task": pair.task, "source": pair.source} | means | rollouts


def _notes(a: Side, b: Side, comparison: Comparison) -> list[str]:
    """What a reader should know before trusting the difference."""
    notes = []
    if differences := _measured_differently(a, b):
        notes.append(f"They were measured differently, which may explain a difference: {'; '.join(differences)}.")
    if comparison.only_in_a or comparison.only_in_b:
        counts = f"{comparison.only_in_a} have a score only in A, and {comparison.only_in_b} only in B"
        notes.append(f"Some tasks are left out: {counts}.")
    failed = [sum(each.reward is None for pair in comparison.pairs for each in vars(pair)[side]) for side in "ab"]
    if any(failed):
        notes.append(
            "{} rollouts failed in A, and {} in B. Each counts as {:g}.".format(*failed, comparison.floor.reward)
        )
    notes += [
        f"{side.label} is the best of {side.chosen_among} validations, so luck flatters it a little. "
        "For a fair figure, score it on other tasks with `agl eval`."
        for side in (a, b)
        if side.chosen_among > 1
    ]
    return notes


def _measured_differently(a: Side, b: Side) -> list[str]:
    history_a, history_b = a.run.read_history(), b.run.read_history()
    before, after = history_a.settings_at(a.step), history_b.settings_at(b.step)
    changes = [Change(0, key, before[key], after[key]) for key in sorted(before.keys() & after.keys())]
    differing = [each for each in changes if each.before != each.after and each.is_under(SCORE_KEYS)]
    found = [
        f"{each.key} differs"
        if each.is_private
        else f"{each.key} is {json.dumps(each.before)} in A and {json.dumps(each.after)} in B"
        for each in differing
        if each.key not in (AGENT_CODE, VAL_TASKS)
    ]
    codes = history_a.agent_code_at(a.step), history_b.agent_code_at(b.step)
    if None not in codes and codes[0] != codes[1]:
        found.append("the agent's code differs")
    return found
