"""Opens a run folder for training, new or resumed, and leaves its summary true however the run ends."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import yaml

from agl_ray.config import Config
from agl_ray.loop.run_folder import RunFolder, write_whole
from agl_ray.store import attempts, steps
from agl_ray.store.database import Database
from agl_ray.types import InputError

# The stored steps would mean something else under other values of these.
_FIXED_KEYS = ("model.name", "algorithm.name", "algorithm.group_size", "train.batch_size", "run.seed")


@contextmanager
def launch(run: RunFolder, config: Config) -> Iterator[None]:
    with run.claim():
        with closing(Database(run.store)) as db, db.transaction():
            done = steps.get_steps(db)
            if done:
                _check_resume(run, config, int(done[-1]["step"]))
                attempts.requeue_interrupted(db)
            else:
                steps.discard_unfinished_steps(db)  # no config is fixed yet, so they may not fit this one
        write_whole(run.config, yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True))
        run.restore_steps(done)
        run.write_summary("running")
        try:
            yield
        except BaseException as error:
            stopped = not isinstance(error, Exception)
            run.write_summary("interrupted" if stopped else "failed", None if stopped else str(error))
            raise
        run.write_summary("done")


def _check_resume(run: RunFolder, config: Config, steps_done: int) -> None:
    if config.train.steps < steps_done:
        raise InputError(
            f"train.steps: the run in {run.path} has already done {steps_done} steps. Raise it, or name a new run.dir."
        )
    try:
        old, new = yaml.safe_load(run.config.read_text(encoding="utf-8")), config.model_dump()
        changes = [f"{key} was {_at(old, key)!r}" for key in _FIXED_KEYS if _at(old, key) != _at(new, key)]
    except (OSError, yaml.YAMLError, LookupError, TypeError) as error:
        raise InputError(f"run.dir: {run.config} is damaged ({error!r}). Restore it, or name a new run.dir.") from None
    if changes:
        raise InputError(
            f"run.dir: {run.path} holds a run in which {', '.join(changes)}. "
            "Use those values to resume it, or name a new run.dir."
        )
    run.checkpoints.newest_step()  # refuses a damaged one before Ray starts


def _at(tree: dict[str, Any], key: str) -> Any:
    section, name = key.split(".")
    return tree[section][name]
