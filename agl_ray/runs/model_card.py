"""The README of an exported model. It is made to be published, so it names no path, URL or secret of the config."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from agl_ray import __version__
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import AGENT_CODE, VAL_TASKS, Change, History
from agl_ray.runs.scores import Score, change_of, of_source, score_of, sources_in
from agl_ray.types.training import Metrics

_SETTINGS = (
    "algorithm.name", "algorithm.variant", "algorithm.group_size", "algorithm.kl_coef", "train.batch_size", "train.lr",
    "train.lr_schedule", "train.warmup_steps", "train.val_samples", "model.lora_rank",
    "sampler.max_tokens", "sampler.temperature", "sampler.val_temperature", "rollout.failure_reward",
    "images.processor", "run.seed",
)  # fmt: skip


def model_card(
    run: RunFolder, every_step: Sequence[Metrics], last: int, is_adapter: bool, serving: Sequence[str], sees: bool
) -> str:
    """`serving` has the lines of the section on how to serve it."""
    history, steps = run.read_history(), [step for step in every_step if step["step"] <= last]
    settings = history.settings_at(last)
    start = Path(run.read_config().model.name)
    base = _first_model(start)
    name = _plain(base.name if base.is_absolute() else str(base))
    header = {
        **({} if base.is_absolute() or (is_adapter and base != start) else {"base_model": name}),
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "tags": ["agl-ray", settings["algorithm.name"]],
    }
    rollouts = sum(
        step.get("rollouts/succeeded", step.get("conversations/given", 0)) + step.get("rollouts/failed", 0)
        for step in steps
    )
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# `{name}`, trained with agl-ray\n",
        f"{'A LoRA adapter' if is_adapter else 'The model'} after step {last} of a run with {rollouts} rollouts so "
        f"far, exported by agl-ray {__version__}. The licence of the starting model still applies.\n",
        *([f"That run began with the weights of an earlier one, `{_plain(start.name)}`.\n"] if base != start else []),
        "## Validation\n",
        *_validation(history, every_step, last),
        "\nThe reward is that of one agent on its own tasks. Nothing else that the model can do was measured.\n",
        "## Serving\n",
        *serving,
        "\n## Settings\n",
        f"| Key | Value in step {last} |\n|---|---|",
        *(f"| `{key}` | {settings[key]} |" for key in _SETTINGS if settings.get(key) is not None),
        *_changes([change for change in history.changes if change.step <= last]),
    ]
    return "\n".join(lines) + "\n"


def _first_model(start: Path) -> Path:
    """The model that a chain of runs began with."""
    earlier = RunFolder(start.parent.parent)
    is_of_a_run = start.is_absolute() and start.parent == earlier.models and earlier.exists()
    return _first_model(Path(earlier.read_config().model.name)) if is_of_a_run else start


def _plain(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _validation(history: History, steps: Sequence[Metrics], last: int) -> list[str]:
    succeeded = {step["step"]: step.get("val/succeeded") for step in steps}
    scores = {step: score for step, score in history.scores_of(steps, "val").items() if step <= last}
    if not scores:
        return ["The run was not validated."]
    lines = ["| Step | Mean reward | Finished | Failed | Missing | 95% interval |", "|---|---|---|---|---|---|"]
    for step, score in scores.items():
        lines.append(
            f"| {step} | {score.figure} | {succeeded[step]} | {score.failed} | {score.missing} | {_range(score)} |"
        )
    lines += _changes_in_reward(next((step for step in steps if step["step"] == last), {"step": last}))
    if len(scores) > 2 and history.best_step(steps, [step for step in scores if step]) == last:
        lines.append("\nThis is the best of several validations, so luck flatters its score a little.")
    if any(score.failed or score.missing for score in scores.values()):
        worth = history.settings["rollout.failure_reward"]
        counts_as = "0, or the lowest reward if that is negative" if worth is None else f"{worth:g}"
        lines.append(f"\nA failed episode counts as {counts_as}. A missing one could not be measured.")
    edits = sorted({step for step in history.score_changes if min(scores) < step <= last})
    lines += [f"\nScores from step {step} on were measured otherwise, and do not compare." for step in edits]
    if last not in scores:
        lines.append(f"\nThese weights, of step {last}, were not validated.")
    return lines


def _range(score: Score) -> str:
    return "{:.3f} to {:.3f}".format(*score.interval) if score.interval else ""


def _changes_in_reward(step: Metrics) -> list[str]:
    lines = []
    if change := change_of(step):
        lines.append(f"\nSince step {step['val/change_since']}, the change on the same tasks is {change}.")
    if names := sources_in([step], "val"):
        lines += ["\n| Source | Mean reward | 95% interval | Change |", "|---|---|---|---|"]
    for name in names:
        if score := score_of(own := of_source(step, name), "val"):
            lines.append(f"| {name} | {score.figure} | {_range(score)} | {change_of(own) or ''} |")
    return lines


def _changes(changes: Sequence[Change]) -> list[str]:
    """A value that is text may be a path, so only its key is named."""

    def described(change: Change) -> str:
        is_plain = all(isinstance(value, int | float | None) for value in (change.before, change.after))
        return str(change) if is_plain or change.key in (*_SETTINGS, AGENT_CODE, VAL_TASKS) else f"{change.key} changed"

    listed = [f"- From step {each.step} on: {described(each)}." for each in changes if each.key != "train.steps"]
    return ["\nEarlier steps had other settings:\n", *listed] if listed else []
