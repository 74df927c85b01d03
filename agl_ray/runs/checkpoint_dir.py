"""`run.checkpoint_dir`: a folder of its own for a run's checkpoints, to which the run folder links."""

import json
import shutil
from pathlib import Path

from agl_ray.runs.checkpoints import RUN_FILES, Checkpoints, step_of
from agl_ray.runs.folder import RunFolder, read_json, write_whole
from agl_ray.types import InputError

_KEY = "run.checkpoint_dir"
_OWNER_FILE = "owner.json"


def use_checkpoint_dir(run: RunFolder, name: str | None) -> list[str]:
    """Links the run to the folder. A new run folder takes up the run that is there. Returns what to tell the user."""
    linked = run.checkpoints.folder
    if run.checkpoints.is_elsewhere and not linked.is_dir() and name in (None, str(linked)):
        raise InputError(
            f"{_KEY}: this run's checkpoints are in {linked}, which is not there. Mount it, or restore it."
        )
    if name is None and not run.checkpoints.is_elsewhere:
        return []
    folder = Path(name or linked)
    if folder == run.path or run.path in folder.parents:
        raise InputError(f"{_KEY}: {folder} is inside run.dir. Name another place, or leave the key out.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        owns_present = not (run.checkpoints.is_elsewhere and _other_owner(run, linked))  # a copied run folder does not
        notes = _claim(run, folder)
        if folder != linked:
            run.checkpoints.link_to(folder, owns_present)
    except OSError as error:
        raise InputError(f"{_KEY}: cannot write to {folder} ({error.strerror}). Name another folder.") from None
    return notes


def _other_owner(run: RunFolder, folder: Path) -> Path | None:
    """The run folder whose checkpoints these are, if that is another and still exists."""
    owner = read_json(folder / _OWNER_FILE)
    other = Path(owner.get("run_dir", run.path))
    return other if RunFolder(other).id == owner.get("id") and not other.samefile(run.path) else None


def _claim(run: RunFolder, folder: Path) -> list[str]:
    owner, notes = read_json(folder / _OWNER_FILE), []
    if not owner and any(folder.iterdir()):
        raise InputError(f"{_KEY}: {folder} holds other files. Name a new or empty folder.")
    if other := _other_owner(run, folder):  # two run folders would each remove what the other needs
        raise InputError(f"{_KEY}: {folder} holds the checkpoints of the run in {other}. Name a new folder.")
    if owner.get("id", run.id) != run.id and (newest := Checkpoints(folder).newest()):
        if run.logged_steps() or run.checkpoints.newest() or not (newest / RUN_FILES).is_dir():
            raise InputError(f"{_KEY}: {folder} holds another run's checkpoints. Name a new folder.")
        run.adopt(Path(shutil.copytree(newest / RUN_FILES, run.scratch / RUN_FILES)))
        notes.append(f"Found the checkpoint of step {step_of(newest)} in {folder}.")
    write_whole(folder / _OWNER_FILE, json.dumps({"id": run.id, "run_dir": str(run.path)}))
    return notes
