"""`agl export`. It works on a live run too."""

import asyncio
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from agl_ray.loop.blocking import run_coroutine
from agl_ray.loop.run_folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.types import InputError

_STORE_WAIT_S = 5
_EXPORT_START = b'{"rollout_id"'


def export_run(path: Path, model: Path | None, rollouts: Path | None, adapter: Path | None = None) -> None:
    run = RunFolder.existing(path)
    if not (model or rollouts or adapter):
        raise InputError("Say what to export: --model DIR, --adapter DIR or --rollouts FILE.")
    if rollouts and rollouts.resolve().parent == run.path.resolve() and rollouts.name in run.file_names():
        raise InputError(f"--rollouts: {rollouts} is one of the run's own files. Name another.")
    if rollouts and rollouts.is_file():
        with rollouts.open("rb") as file:
            if not _EXPORT_START.startswith(file.read(len(_EXPORT_START))):
                raise InputError(f"--rollouts: {rollouts} is already there, and is no earlier export. Name another.")
    if model:
        _export_weights(run, "model", model)
    if adapter:
        _export_weights(run, "adapter", adapter)
    if rollouts:
        _export_rollouts(run, rollouts)


def _export_weights(run: RunFolder, kind: str, target: Path) -> None:
    step, checkpoint = run.checkpoints.newest_step(), run.checkpoints.newest()
    if checkpoint is None:
        raise InputError(f"--{kind}: {run.path} has no checkpoint yet. One is written every train.save_every steps.")
    if remote := run.checkpoints.remote_weights():
        raise InputError(f"--{kind}: a Tinker service holds the weights. Run `tinker checkpoint download {remote}`.")
    if kind == "adapter" and not (checkpoint / kind).is_dir():
        raise InputError("--adapter: the run trained all weights, not LoRA adapters. Use --model.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--{kind}: {target} is already there and is not an empty folder. Name a new one.")
    with _written_aside(f"--{kind}", target) as aside:
        if (checkpoint / kind).is_dir():
            shutil.copytree(checkpoint / kind, aside, copy_function=shutil.copyfile)
        else:
            from agl_ray.learner.lora import write_merged

            write_merged(checkpoint / "adapter", aside)
    print(f"Wrote the {kind} of step {step} to {target}")


def _export_rollouts(run: RunFolder, target: Path) -> None:
    with run.open_store(url := run.store_url(), to_read=True) as store:
        try:
            held = run_coroutine(asyncio.wait_for(store.get_steps(run.id), _STORE_WAIT_S))
        except TimeoutError:
            raise InputError(f"--rollouts: they are in the store at {url}, which does not answer. Start it.") from None
        if not held and run.logged_steps():
            raise InputError(f"--rollouts: the store does not hold this run. Start `agl store` at {url} on its file.")
        with _written_aside("--rollouts", target) as aside, aside.open("w", encoding="utf-8") as file:
            count = run_coroutine(_write_rollouts(store, run.id, file))
    print(f"Wrote {count} rollouts to {target}")


async def _write_rollouts(store: LightningStore, run_id: str, file: TextIO) -> int:
    count, last = 0, None
    while page := await store.export_rollouts(run_id, last):
        file.writelines(json.dumps(line) + "\n" for line in page)
        count, last = count + len(page), page[-1]["rollout_id"]
    return count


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
