"""Opens a run folder for training. `plan_resume` decides what is kept of an earlier launch; `open_run` applies it."""

import asyncio
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from agl_ray.config import Config
from agl_ray.runs.checkpoint_dir import use_checkpoint_dir
from agl_ray.runs.checkpoints import damage_of
from agl_ray.runs.folder import RunFolder, read_json
from agl_ray.runs.history import AGENT_CODE, SOURCE_AGENTS, Change, History
from agl_ray.runs.remote_checkpoints import RemoteCheckpoints
from agl_ray.runs.stopping import why_stop
from agl_ray.store import LightningStore
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Metrics
from agl_ray.utils.concurrency import run_coroutine

# The stored steps would mean something else under other values of these.
_FIXED_KEYS = (
    "model.name", "model.lora_rank", "model.lora_alpha", "algorithm.name", "algorithm.group_size", "train.batch_size",
    "train.shuffle", "run.seed", "critic.kind", "images.processor", "images.train_tower",
)  # fmt: skip
# After a change to one of these, stored rollouts are not those that the run would now sample, or a replay would not
# arrive at the weights that the later ones came from.
_REPLAYED_KEYS = (
    AGENT_CODE, "agent", "agent_config", "command", "model", "models", "algorithm", "critic", "train.lr",
    "train.adam_beta2", "train.weight_decay", "train.max_grad_norm", "train.mini_batches", "train.epochs",
    "rollout.failure_reward", "rollout.timeout_s", "sampler.max_tokens", "sampler.max_context", "sampler.temperature",
    "teacher.name", "teacher.demonstration", "teacher.coef", "teacher.reward_coef", "judge.model", "judge.rubric",
    "train.curriculum",
    "rollout.reward_weights", "train.warmup_steps", "train.lr_schedule", "train.min_lr_ratio", SOURCE_AGENTS,
)  # fmt: skip
_LONGEST_START_S = 24 * 3600
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")


@dataclass(frozen=True)
class Resume:
    """What a launch keeps of the run that is in its folder."""

    history: History  # from now on
    kept_step: int  # the last that stays; -1 if not even the first validation does
    keeps_rollouts: bool  # those of the step in progress
    notes: list[str]


def plan_resume(run: RunFolder, config: Config, fresh: History, done: list[Metrics]) -> Resume:
    """`fresh` describes this launch, and `done` are the steps in the store. It changes nothing.

    Raises InputError if the folder holds a run that this one cannot continue.
    """
    saved = run.checkpoints.newest_step()
    if not (run.config.exists() or done or saved):
        return Resume(fresh, -1, False, [])
    history, last = run.read_history(), max(int(done[-1]["step"]) if done else -1, saved or -1)
    changes = history.changes_to(fresh.project, fresh.settings, last + 1)
    fixed = [f"{change.key} was {change.before!r}" for change in changes if change.key in _FIXED_KEYS]
    refusal = ", ".join(filter(None, [fresh.project.why_another(history.project), *fixed]))
    if refusal and (saved or any(step.get("train/updated") for step in done)):
        raise InputError(_refusal_message(run, config, refusal))
    cause = refusal or ", ".join(str(change) for change in changes if _prevents_replay(change, config))
    if not cause and not run.history.exists():
        cause = "the folder does not say which code earned their rewards"
    if not saved and (cause or (last <= 0 and changes)):
        notes = [f"The run starts again, since it has no checkpoint and {cause or changes[0]}."]
        return Resume(fresh, -1, False, notes if done else [])
    kept = saved if cause else last
    if config.train.steps < kept:
        problem = f"train.steps: the run in {run.path} has already done {kept} steps"
        raise InputError(f"{problem}. Raise it, or {_how_to_start_over(config)}.")
    notes = [f"From step {kept + 1} on: {', '.join(map(str, changes))}."] if changes else []
    if kept < last:
        notes.append(f"The steps after {saved} have no checkpoint, and are sampled afresh, since {cause}.")
    keeps_rollouts = not cause and not any(change.alters_scores for change in changes)
    return Resume(history.continued(fresh, kept + 1), kept, keeps_rollouts, notes)


def _prevents_replay(change: Change, config: Config) -> bool:
    if change.key == "train.steps":
        return config.train.lr_schedule != "constant"
    section, dot, _ = change.key.partition(".")
    is_algorithms_own = bool(dot) and section not in Config.model_fields
    return is_algorithms_own or change.is_under(_REPLAYED_KEYS)


def _refusal_message(run: RunFolder, config: Config, refusal: str) -> str:
    ways = ["To resume it, start it as it was.", f"To train from the start, {_how_to_start_over(config)}."]
    if run.checkpoints.newest():
        ways.append(f"To go on from its weights, train with model.name={shlex.quote(str(run.path))} in a new run.dir.")
    return "\n  ".join([f"run.dir: {run.path} holds another run: {refusal}.", *ways])


def _how_to_start_over(config: Config) -> str:
    keys = [f"run.{key}" for key in ("dir", "checkpoint_dir", "checkpoint_url") if getattr(config.run, key)]
    return f"name a new {' and '.join(keys)}"


def nothing_to_do(run: RunFolder, config: Config, fresh: History) -> str | None:
    """What to say if the folder holds this run, finished and undamaged. The folder is then left exactly as it is."""
    if read_json(run.summary).get("state") != "done":
        return None
    run.check_format()
    if (newest := run.checkpoints.newest()) and damage_of(newest):
        return None
    run.steps = run.logged_steps()
    steps, validating = run.last_step(config.train), fresh.project.val_tasks is not None
    if not (run.steps and run.steps[-1]["step"] == steps and run.is_finished(config.train, validating)):
        return None
    resume = plan_resume(run, config, fresh, run.steps)  # refuses another project
    if (early := why_stop(config.train, resume.history, run.steps)) is None and steps < config.train.steps:
        return None  # scores are measured differently now, so the reason to stop no longer holds
    if config.run.checkpoint_url:
        RemoteCheckpoints(config.run.checkpoint_url, run).upload(config.train.keep_checkpoints)
    lines = [f"Nothing to do: the run in {run.path} has done its {steps} steps. Raise train.steps to go on."]
    if early:
        lines = [f"Nothing to do: the run in {run.path} stopped at step {steps}, since {early}. Change that to go on."]
    if changes := run.read_history().changes_to(fresh.project, fresh.settings, steps + 1):
        lines.append(f"This would apply only to further steps, or in a new run.dir: {', '.join(map(str, changes))}.")
    return "\n".join(lines)


def take_up_checkpoints(run: RunFolder, config: Config) -> list[str]:
    """Those that are kept outside the folder, which must be claimed. Returns what the user should be told."""
    notes = use_checkpoint_dir(run, config.run.checkpoint_dir)
    run.checkpoints.set_damaged_aside()
    return notes + (RemoteCheckpoints(config.run.checkpoint_url, run).restore() if config.run.checkpoint_url else [])


@contextmanager
def open_run(run: RunFolder, config: Config, fresh: History) -> Iterator[list[str]]:
    """Locks the folder, and keeps its summary correct however the run ends. Yields what the user should be told."""
    with run.claim():
        if not config.store.url:
            run.check_store()
        notes = take_up_checkpoints(run, config)
        with _reporting_full_disk(run), run.open_store(config.store.url) as store:
            resume = plan_resume(run, config, fresh, run_coroutine(_stored_steps(run, store)))
            run.restore_steps(run_coroutine(_apply(resume, run, config, store)))
            run.write_history(resume.history)
            run.write_config(config)
        run.prune(config.train.keep_checkpoints)  # a kill may have come before that, or before the upload
        if config.run.checkpoint_url:
            RemoteCheckpoints(config.run.checkpoint_url, run).upload(config.train.keep_checkpoints)
        run.write_summary("running")
        try:
            with _reporting_full_disk(run):
                yield notes + resume.notes
        except BaseException as error:
            _record_early_end(run, config, error)
            if isinstance(error, ConnectionError):
                raise RunError(f"{error} The same command resumes the run.") from None
            raise
        run.write_summary("done")


def _record_early_end(run: RunFolder, config: Config, error: BaseException) -> None:
    with suppress(OSError):  # the error that ended the run is the one to show
        if isinstance(error, Exception):
            run.write_summary("failed", str(error))
        else:
            run.write_summary("interrupted")
    if config.store.url:  # its runners would go on calling a proxy that has gone
        with run.open_store(config.store.url) as store, suppress(TimeoutError, ConnectionError):
            run_coroutine(asyncio.wait_for(store.discard_unfinished_steps(run.id, keep_finished=True), 3))


@contextmanager
def _reporting_full_disk(run: RunFolder) -> Iterator[None]:
    """SQLite, torch and safetensors each report it in their own way, and torch without saying what it was."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not (_FULL_DISK.search(str(error)) or run.lacks_space()):
            raise
    else:
        return
    place = f"{run.path} or {run.checkpoints.folder}" if run.checkpoints.is_elsewhere else run.path
    run.checkpoints.drop_staging()
    shutil.rmtree(run.scratch, ignore_errors=True)
    kept = f"The checkpoint of step {step} is whole. " if (step := run.checkpoints.newest_step()) else ""
    raise RunError(f"The disk of {place} is full. {kept}Free some space; the same command then resumes the run.")


async def _stored_steps(run: RunFolder, store: LightningStore) -> list[Metrics]:
    while True:
        with suppress(ConnectionError):  # an outside store may start later; its client says that it is waiting
            return await store.get_steps(run.id)


async def _apply(resume: Resume, run: RunFolder, config: Config, store: LightningStore) -> list[Metrics]:
    """Returns the steps that are done."""
    await store.restart_idle_clocks(run.id, _LONGEST_START_S)
    if await store.get_steps(run.id, resume.kept_step + 1):
        await store.forget_steps_after(run.id, resume.kept_step)
    done, saved = await store.get_steps(run.id), run.checkpoints.newest_step()
    if saved and (not done or done[-1]["step"] < saved):  # another store, or one that was in memory
        await store.set_data_position(run.id, run.checkpoints.data_position())
        for metrics in run.logged_steps():
            if (number := int(metrics.pop("step"))) <= saved:
                await store.commit_step(run.id, number, metrics, {})
        done = await store.get_steps(run.id)
    # Whoever stopped a run before its first step may have fixed what we cannot see, such as a tool.
    was_killed = read_json(run.summary).get("state") == "running"
    still_fit = resume.keeps_rollouts and (bool(done) or was_killed)
    if still_fit and not config.has_outside_runners:
        await store.requeue_interrupted()
    else:  # an outside runner would take what is queued at the wrong time
        await store.discard_unfinished_steps(run.id, keep_finished=still_fit)
    return done
