"""Decides what a launch keeps of the run that is in its folder, or refuses it."""

import shlex
from dataclasses import dataclass

from agl_ray.config import Config
from agl_ray.loop.history import AGENT_CODE, Change, History, settings_of
from agl_ray.loop.project import Project
from agl_ray.loop.run_folder import RunFolder
from agl_ray.types import InputError
from agl_ray.types.training import Metrics

# The stored steps would mean something else under other values of these.
_FIXED_KEYS = (
    "model.name", "model.lora_rank", "model.lora_alpha", "algorithm.name", "algorithm.group_size", "train.batch_size",
    "train.shuffle", "run.seed", "critic.kind",
)  # fmt: skip
# After a change to one of these, stored rollouts are not those that the run would now sample, or a replay would not
# arrive at the weights that the later ones came from.
_REPLAYED_KEYS = (
    AGENT_CODE, "agent", "agent_config", "command", "model", "models", "algorithm", "critic", "tips", "train.lr",
    "train.adam_beta2", "train.weight_decay", "train.max_grad_norm", "train.mini_batches", "train.epochs",
    "rollout.failure_reward", "rollout.timeout_s", "sampler.max_tokens", "sampler.max_context", "sampler.temperature",
)  # fmt: skip


@dataclass(frozen=True)
class Resume:
    history: History  # from now on
    kept_step: int  # the last that stays; -1 if not even the first validation does
    keeps_rollouts: bool  # those of the step in progress
    notes: list[str]


def plan_resume(run: RunFolder, config: Config, project: Project, done: list[Metrics]) -> Resume:
    """`done` are the steps in the store. Raises InputError if the folder holds a run that this one cannot continue."""
    fresh, saved = History(project, settings_of(config)), run.checkpoints.newest_step()
    if not (run.config.exists() or done or saved):
        return Resume(fresh, -1, False, [])
    history, last = run.read_history(), max(int(done[-1]["step"]) if done else -1, saved or -1)
    changes = history.changes_to(project, fresh.settings, last + 1)
    refusal = _why_not_the_same_run(history, project, changes)
    if refusal and (saved or any(step.get("train/updated") for step in done)):
        raise InputError(_with_ways_forward(run, config, refusal))
    cause = refusal or ", ".join(str(change) for change in changes if change.is_under(_REPLAYED_KEYS))
    if not cause and not run.history.exists():
        cause = "the folder does not say which code earned their rewards"
    if not saved and (cause or (last <= 0 and changes)):
        notes = [f"The run starts again, since it has no checkpoint and {cause or changes[0]}."]
        return Resume(fresh, -1, False, notes if done else [])
    kept = saved if cause else last
    if config.train.steps < kept:
        raise InputError(
            f"train.steps: the run in {run.path} has already done {kept} steps. Raise it, or {_anew(config)}."
        )
    notes = [f"From step {kept + 1} on: {', '.join(map(str, changes))}."] if changes else []
    if kept < last:
        notes.append(f"The steps after {saved} have no checkpoint, and are sampled afresh, since {cause}.")
    keeps_rollouts = not cause and not any(change.alters_scores for change in changes)
    return Resume(history.continued(project, fresh.settings, kept + 1), kept, keeps_rollouts, notes)


def _why_not_the_same_run(history: History, project: Project, changes: list[Change]) -> str | None:
    fixed = [f"{change.key} was {change.before!r}" for change in changes if change.key in _FIXED_KEYS]
    return ", ".join(filter(None, [project.why_another(history.project), *fixed])) or None


def _with_ways_forward(run: RunFolder, config: Config, refusal: str) -> str:
    ways = ["To resume it, start it as it was.", f"To train from the start, {_anew(config)}."]
    if run.checkpoints.newest():
        ways.append(
            f"To go on from its weights, run `agl export {shlex.quote(str(run.path))} --model DIR`, "
            "and train with model.name=DIR in a new run.dir."
        )
    return "\n  ".join([f"run.dir: {run.path} holds another run: {refusal}.", *ways])


def _anew(config: Config) -> str:
    return "name a new run.dir and run.checkpoint_url" if config.run.checkpoint_url else "name a new run.dir"
