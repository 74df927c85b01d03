"""`agl export`. It works on a live run too."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from agl_ray.loop.run_folder import RunFolder
from agl_ray.store.database import Database
from agl_ray.store.steps import export_rollouts
from agl_ray.types import InputError


def export_run(path: Path, model: Path | None, rollouts: Path | None) -> None:
    run = RunFolder.existing(path)
    if model is None and rollouts is None:
        raise InputError("Say what to export: --model DIR, --rollouts FILE, or both.")
    if rollouts and rollouts.resolve().parent == run.path.resolve() and rollouts.name in run.file_names():
        raise InputError(f"--rollouts: {rollouts} is one of the run's own files. Name another.")
    if model:
        _export_model(run, model)
    if rollouts:
        _export_rollouts(run, rollouts)


def _export_model(run: RunFolder, target: Path) -> None:
    step, checkpoint = run.checkpoints.newest_step(), run.checkpoints.newest()
    if checkpoint is None:
        raise InputError(f"--model: {run.path} has no checkpoint yet. One is written every train.save_every steps.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--model: {target} is already there and is not an empty folder. Name a new one.")
    with _written_aside("--model", target) as aside:
        shutil.copytree(checkpoint / "model", aside, copy_function=shutil.copyfile)
    print(f"Wrote the model of step {step} to {target}")


def _export_rollouts(run: RunFolder, target: Path) -> None:
    count = 0
    with (
        closing(Database(run.store)) as db,
        db.transaction(),
        _written_aside("--rollouts", target) as aside,
        aside.open("w", encoding="utf-8") as file,
    ):
        for line in export_rollouts(db):
            print(json.dumps(line), file=file)
            count += 1
    print(f"Wrote {count} rollouts to {target}")


@contextmanager
def _written_aside(option: str, target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` only when it is whole."""
    if target.exists() and not (target.is_file() or target.is_dir()):  # a pipe or a device cannot be replaced
        yield target
        return
    target = target.resolve()
    aside = target.parent / f".{target.name}.{os.getpid()}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        aside.replace(target)
    except OSError as error:
        raise InputError(f"{option}: {target} cannot be written: {error.strerror or error}.") from None
    finally:
        if aside.is_dir():
            shutil.rmtree(aside)
        elif aside.exists():
            aside.unlink()
