"""The checkpoints of a run. Each is written to a staging folder and then renamed, so none is ever partial."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors

from agl_ray.types import InputError
from agl_ray.types.training import DataPosition

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_STAGING = "incomplete"
RUN_FILES = "run"  # within a checkpoint that is outside its run folder


def name_of(step: int) -> str:
    return f"step-{step:06d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name[5:])


def remote_weights(checkpoint: Path) -> str | None:
    """Where its weights are, if a Tinker service holds them."""
    file = checkpoint / "tinker.json"
    return json.loads(file.read_text())["sampler_path"] if file.exists() else None


def damage_of(checkpoint: Path, within: tuple[str, ...] = ("",)) -> str | None:
    """What is wrong with a checkpoint, or None. `within` limits the check to files with these path prefixes."""
    try:
        sizes = json.loads((checkpoint / MANIFEST).read_text()).get("sizes")
        if sizes is None:  # release 0.1.0 did not record them, but a file of weights states its own length
            if not (weights := list(checkpoint.rglob("*.safetensors"))) and not remote_weights(checkpoint):
                return "its weights are missing"
            for file in weights:
                with safetensors.safe_open(file, "numpy"):
                    pass
        for name, size in (sizes or {}).items():
            if name.startswith(within) and (found := (checkpoint / name).stat().st_size) != size:
                return f"{name} has {found:,} bytes, and was written with {size:,}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, safetensors.SafetensorError) as error:
        return f"a file cannot be read: {error}"
    return None


class Checkpoints:
    """The folder `checkpoints/` of a run."""

    def __init__(self, folder: Path) -> None:
        self._link = folder

    @property
    def folder(self) -> Path:
        """Where they really are. With `run.checkpoint_dir`, the run folder has only a link to that."""
        return self._link.readlink() if self.is_elsewhere else self._link

    @property
    def is_elsewhere(self) -> bool:
        return self._link.is_symlink()

    @property
    def _staging(self) -> Path:
        (begun,) = self.folder.glob(f"{_STAGING}*")
        return begun

    def link_to(self, folder: Path, owns_present: bool) -> None:
        """Takes them to `folder`, and removes those here if the run owns them. A kill at any moment loses none."""
        present, there = self.by_step(), Checkpoints(folder)
        stay = not owns_present or (self.folder.exists() and self.folder.samefile(folder))
        for step in present.keys() - there.by_step().keys():
            shutil.copytree(present[step], there.staging(), dirs_exist_ok=True)
            there.adopt(step)
        left = self.folder
        if self.is_elsewhere:
            self._link.unlink()
        elif self._link.exists():
            left = self._link.rename(self._link.with_name(f"moved-checkpoints-{secrets.token_hex(2)}"))
        self._link.symlink_to(folder)
        for old in () if stay else present.values():
            shutil.rmtree(left / old.name)
        with suppress(OSError):  # it stays if it holds anything else, such as a damaged checkpoint
            left.rmdir()

    def newest(self) -> Path | None:
        return next(reversed(self.by_step().values()), None)

    def by_step(self) -> dict[int, Path]:
        found = [path for path in self.folder.glob("step-*") if path.name[5:].isdecimal()]
        return {step_of(path): path for path in sorted(found, key=step_of)}

    def newest_step(self) -> int:
        """0 if there is no checkpoint."""
        return self._manifest().get("step", 0)

    def data_position(self) -> DataPosition:
        manifest = self._manifest()
        return DataPosition(*([tuple(place) for place in manifest.get(key, [])] for key in ("behind", "ahead")))

    def staging(self) -> Path:
        """An empty folder for the next checkpoint."""
        self.drop_staging()
        (folder := self._new_staging()).mkdir(parents=True)
        return folder

    def drop_staging(self) -> None:
        for folder in self.folder.glob(f"{_STAGING}*"):
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(FileNotFoundError):  # on NFS, a file that is still open cannot be removed
                folder.rename(folder.with_name(f"abandoned-{folder.name}"))

    def _new_staging(self) -> Path:
        """Never the same name twice, since another node's cache of a shared disk may still know the last by it."""
        return self.folder / f"{_STAGING}-{secrets.token_hex(4)}"

    def promote(self, step: int, position: DataPosition, run_files: Sequence[Path] = ()) -> None:
        """Makes the staged checkpoint the newest. With the `run_files`, it can stand in for a lost run folder."""
        staging = self._staging
        sizes = {str(file.relative_to(staging)): file.stat().st_size for file in staging.rglob("*") if file.is_file()}
        manifest = {"format": FORMAT_VERSION, "step": step, **vars(position), "sizes": sizes}
        (staging / MANIFEST).write_text(json.dumps(manifest))
        for file in filter(Path.exists, run_files):
            (staging / RUN_FILES).mkdir(exist_ok=True)
            shutil.copyfile(file, staging / RUN_FILES / file.name)
        self.adopt(step)

    def adopt(self, step: int) -> None:
        """Makes the staged checkpoint, which already has its manifest, that of `step`."""
        for path in [*self._staging.rglob("*"), self._staging]:
            _flush(path)
        self._staging.rename(self.folder / name_of(step))
        _flush(self.folder)

    def set_damaged_aside(self) -> None:
        for step, checkpoint in self.by_step().items():
            if damage := damage_of(checkpoint):
                aside = checkpoint.rename(self.folder / f"damaged-{checkpoint.name}-{secrets.token_hex(2)}")
                message = "The checkpoint of step %d is damaged (%s), and is set aside as %s."
                logger.warning(message, step, damage, aside)

    def prune(self, keep: int, spared: Collection[int]) -> None:
        """Leaves the newest `keep`, and those of the `spared` steps."""
        self.drop_staging()
        for old in (path for step, path in list(self.by_step().items())[:-keep] if step not in spared):
            shutil.rmtree(old.rename(self._new_staging()))  # renamed first, so that a half-deleted one is never loaded

    def _manifest(self) -> dict[str, Any]:
        if (newest := self.newest()) is None:
            return {}
        try:
            manifest = json.loads((newest / MANIFEST).read_text())
        except (OSError, ValueError) as error:
            raise InputError(
                f"The checkpoint {newest} is damaged ({error}). `agl train` sets it aside, and uses the one before."
            ) from None
        if manifest["format"] != FORMAT_VERSION:
            raise InputError(f"{newest} has format {manifest['format']}; this release reads {FORMAT_VERSION}. Upgrade.")
        return manifest


def _flush(path: Path) -> None:
    """Syncs to disk. Otherwise a power cut could leave a checkpoint with its name and without its contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
