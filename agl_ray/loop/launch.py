"""Opens a run folder for training, new or resumed, and leaves its summary true however the run ends."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from operator import attrgetter

import yaml

from agl_ray.config import Config
from agl_ray.config.load import config_keys
from agl_ray.loop.run_folder import RunFolder, write_whole
from agl_ray.store import attempts, steps
from agl_ray.store.database import Database
from agl_ray.types import InputError

# The stored steps would mean something else under other values of these.
_FIXED_KEYS = ("model.name", "algorithm.name", "algorithm.group_size", "train.batch_size", "run.seed")
# Under other values of these, a replay would not arrive at the weights that the later rollouts came from.
_REPLAYED_KEYS = (
    "model",
    "algorithm",
    "train.lr",
    "train.weight_decay",
    "train.max_grad_norm",
    "rollout.failure_reward",
)


@contextmanager
def launch(run: RunFolder, config: Config) -> Iterator[list[str]]:
    """Yields what the user should be told."""
    notes = []
    with run.claim():
        with closing(Database(run.store)) as db, db.transaction():
            done = steps.get_steps(db)
            if done:
                saved = run.checkpoints.newest_step()  # refuses a damaged one before Ray starts
                if (changed := _changes(run, config, _REPLAYED_KEYS)) and done[-1]["step"] > saved:
                    notes.append(f"The steps after {saved} have no checkpoint, and are done afresh: {changed}.")
                    steps.forget_steps_after(db, saved)
                    done = [step for step in done if step["step"] <= saved]
                _check_resume(run, config, int(done[-1]["step"]) if done else 0)
                attempts.requeue_interrupted(db)
            else:
                steps.discard_unfinished_steps(db)  # no config is fixed yet, so they may not fit this one
        write_whole(run.config, yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True))
        run.restore_steps(done)
        run.write_summary("running")
        try:
            yield notes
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
    if changed := _changes(run, config, _FIXED_KEYS):
        raise InputError(
            f"run.dir: {run.path} holds a run in which {changed}. Use those values to resume it, or name a new run.dir."
        )


def _changes(run: RunFolder, config: Config, keys: tuple[str, ...]) -> str:
    """What was different before, among `keys` and the keys under them."""
    try:
        old = Config(**yaml.safe_load(run.config.read_text(encoding="utf-8")))
    except (OSError, yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"run.dir: {run.config} is damaged ({error!r}). Restore it, or name a new run.dir.") from None
    readers = {key: attrgetter(key) for key, _ in config_keys() if {key, key.partition(".")[0]} & set(keys)}
    return ", ".join(f"{key} was {read(old)!r}" for key, read in readers.items() if read(old) != read(config))
