"""Opens a run folder for training, new or resumed, and leaves its summary true however the run ends."""

import asyncio
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

import yaml

from agl_ray.config import Config
from agl_ray.config.load import config_keys
from agl_ray.loop.blocking import run_coroutine
from agl_ray.loop.mirror import Mirror
from agl_ray.loop.run_folder import RunFolder, read_json, write_whole
from agl_ray.store import LightningStore
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Metrics

# The stored steps would mean something else under other values of these.
_FIXED_KEYS = (
    "model.name", "model.lora_rank", "model.lora_alpha", "algorithm.name", "algorithm.group_size", "train.batch_size",
    "train.shuffle", "run.seed", "critic.kind",
)  # fmt: skip
# Under other values of these, a replay would not arrive at the weights that the later rollouts came from.
_REPLAYED_KEYS = (
    "model", "algorithm", "critic", "tips", "train.lr", "train.adam_beta2", "train.weight_decay", "train.max_grad_norm",
    "train.mini_batches", "train.epochs", "rollout.failure_reward", "sampler.max_tokens",
)  # fmt: skip
_LONGEST_START_S = 24 * 3600
_FULL_DISK = re.compile("No space left on device|disk is full|Disk quota exceeded")


@contextmanager
def launch(run: RunFolder, config: Config) -> Iterator[list[str]]:
    """Yields what the user should be told."""
    notes: list[str] = []
    with run.claim():
        mirror = Mirror(config.run.checkpoint_url, run) if config.run.checkpoint_url else None
        if mirror and (fetched := mirror.restore()):
            notes.append(f"Fetched the checkpoint of step {fetched} from {config.run.checkpoint_url}.")
        with _naming_a_full_disk(run), run.open_store(config.store.url) as store:
            done = run_coroutine(_prepare(run, config, store, notes))
            write_whole(run.config, _written(config))
            run.restore_steps(done)
        run.checkpoints.prune(config.train.keep_checkpoints)  # a kill may have come before that, or before the copy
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


def _written(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


async def _prepare(run: RunFolder, config: Config, store: LightningStore, notes: list[str]) -> list[Metrics]:
    """Returns the steps that are done."""
    done = None
    while done is None:
        with suppress(ConnectionError):  # an outside store may start later; its client says that it is waiting
            done = await store.get_steps(run.id)
    await store.restart_idle_clocks(run.id, _LONGEST_START_S)
    resumed_at = run.checkpoints.newest_step()  # refuses a damaged one before Ray starts
    if done or resumed_at:
        steps_done = max(int(done[-1]["step"]) if done else 0, resumed_at)
        changed = _changes(run, config, _REPLAYED_KEYS)
        _check_resume(run, config, resumed_at if changed else steps_done)
        if changed and steps_done > resumed_at:
            notes.append(f"The steps after {resumed_at} have no checkpoint, and are done afresh: {changed}.")
            await store.forget_steps_after(run.id, resumed_at)
            done = await store.get_steps(run.id)
    if resumed_at and (not done or done[-1]["step"] < resumed_at):  # another store, or one that was in memory
        await store.set_data_position(run.id, run.checkpoints.data_position())
        for metrics in run.logged_steps():
            if (number := int(metrics.pop("step"))) <= resumed_at:
                await store.commit_step(run.id, number, metrics, {})
        done = await store.get_steps(run.id)
    was_killed = read_json(run.summary).get("state") == "running"
    # Until a step is done no config is fixed, and whoever stopped the run may have mended its agent or its tasks.
    still_fit = bool(done) or (was_killed and run.config.exists() and run.config.read_text("utf-8") == _written(config))
    if still_fit and not config.has_outside_runners:
        await store.requeue_interrupted()
    else:  # an outside runner would take what is queued at the wrong time
        await store.discard_unfinished_steps(run.id, keep_finished=still_fit)
    return done


def _check_resume(run: RunFolder, config: Config, steps_done: int) -> None:
    anew = "name a new run.dir" + " and run.checkpoint_url" * bool(config.run.checkpoint_url)
    if config.train.steps < steps_done:
        raise InputError(
            f"train.steps: the run in {run.path} has already done {steps_done} steps. Raise it, or {anew}."
        )
    if changed := _changes(run, config, _FIXED_KEYS):
        raise InputError(
            f"run.dir: {run.path} holds a run in which {changed}. Use those values to resume it, or {anew}."
        )


def _changes(run: RunFolder, config: Config, keys: tuple[str, ...]) -> str:
    """What was different before, among `keys` and the keys under them."""
    old = run.read_config()
    readers = {key: attrgetter(key) for key, _ in config_keys() if {key, key.partition(".")[0]} & set(keys)}
    return ", ".join(f"{key} was {read(old)!r}" for key, read in readers.items() if read(old) != read(config))
