"""Opens a run folder for training, new or resumed, and leaves its summary true however the run ends."""

import asyncio
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agl_ray.config import Config
from agl_ray.config.secrets import concealed
from agl_ray.loop.blocking import run_coroutine
from agl_ray.loop.checkpoints import damage_of
from agl_ray.loop.history import settings_of
from agl_ray.loop.mirror import Mirror
from agl_ray.loop.project import Project
from agl_ray.loop.resume import Resume, plan_resume
from agl_ray.loop.run_folder import RunFolder, read_json, write_whole
from agl_ray.store import LightningStore
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Metrics

_LONGEST_START_S = 24 * 3600
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")


def nothing_to_do(run: RunFolder, config: Config, project: Project) -> str | None:
    """What to say if the folder holds this run, done and whole. The folder is then left exactly as it is."""
    if read_json(run.summary).get("state") != "done":
        return None
    run.check_format()
    if (newest := run.checkpoints.newest()) and damage_of(newest):
        return None
    run.steps, steps = run.logged_steps(), config.train.steps
    if not (run.steps and run.steps[-1]["step"] == steps and run.is_finished(steps, project.val_tasks is not None)):
        return None
    plan_resume(run, config, project, run.steps)  # refuses another project
    if config.run.checkpoint_url:
        Mirror(config.run.checkpoint_url, run).upload(config.train.keep_checkpoints)
    lines = [f"Nothing to do: the run in {run.path} has done its {steps} steps. Raise train.steps to go on."]
    if changes := run.read_history().changes_to(project, settings_of(config), steps + 1):
        lines.append(f"This would apply only to further steps, or in a new run.dir: {', '.join(map(str, changes))}.")
    return "\n".join(lines)


@contextmanager
def launch(run: RunFolder, config: Config, project: Project) -> Iterator[list[str]]:
    """Yields what the user should be told."""
    notes: list[str] = []
    with run.claim():
        if not config.store.url:
            run.check_store()
        run.checkpoints.set_damaged_aside()
        mirror = Mirror(config.run.checkpoint_url, run) if config.run.checkpoint_url else None
        if mirror and (fetched := mirror.restore()):
            notes.append(f"Fetched the checkpoint of step {fetched} from {concealed(config.run.checkpoint_url)}.")
        notes += [
            f"The copy of step {step} is damaged, and is not used." for step in (mirror.damaged if mirror else ())
        ]
        with _naming_a_full_disk(run), run.open_store(config.store.url) as store:
            resume = plan_resume(run, config, project, run_coroutine(_stored_steps(run, store)))
            run.restore_steps(run_coroutine(_apply(resume, run, config, store)))
            write_whole(run.history, resume.history.dumps())
            run.write_config(config)
        notes += resume.notes
        run.prune(config.train.keep_checkpoints)  # a kill may have come before that, or before the copy
        if mirror:
            mirror.upload(config.train.keep_checkpoints)
        run.write_summary("running")
        try:
            with _naming_a_full_disk(run):
                yield notes
        except BaseException as error:
            stopped = not isinstance(error, Exception)
            with suppress(OSError):  # the error that ended the run is the one to show
                run.write_summary("interrupted" if stopped else "failed", None if stopped else str(error))
            if config.store.url:  # its runners would go on calling a proxy that has gone
                with run.open_store(config.store.url) as store, suppress(TimeoutError, ConnectionError):
                    run_coroutine(asyncio.wait_for(store.discard_unfinished_steps(run.id, keep_finished=True), 3))
            if isinstance(error, ConnectionError):
                raise RunError(f"{error} The same command resumes the run.") from None
            raise
        run.write_summary("done")


@contextmanager
def _naming_a_full_disk(run: RunFolder) -> Iterator[None]:
    """SQLite, torch and safetensors each report it in their own way, and torch without saying what it was."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not (_FULL_DISK.search(str(error)) or run.lacks_space()):
            raise
    else:
        return
    run.checkpoints.drop_staging()
    shutil.rmtree(run.scratch, ignore_errors=True)
    kept = f"The checkpoint of step {step} is whole. " if (step := run.checkpoints.newest_step()) else ""
    raise RunError(f"The disk of {run.path} is full. {kept}Free some space; the same command then resumes the run.")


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
