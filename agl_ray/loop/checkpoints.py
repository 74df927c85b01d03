"""The checkpoints of a run. One exists only when it is whole: it is written aside and then renamed."""

import json
import shutil
from pathlib import Path

from agl_ray.types import InputError

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._staging = folder / "incomplete"

    def newest(self) -> Path | None:
        return next(reversed(self._all()), None)

    def newest_step(self) -> int:
        """0 if there is no checkpoint."""
        newest = self.newest()
        if newest is None:
            return 0
        try:
            manifest = json.loads((newest / "checkpoint.json").read_text())
        except (OSError, ValueError) as error:
            raise InputError(
                f"The checkpoint {newest} is damaged ({error}). Delete it to use the one before."
            ) from None
        if manifest["format"] != FORMAT_VERSION:
            raise InputError(f"{newest} has format {manifest['format']}; this release reads {FORMAT_VERSION}. Upgrade.")
        return manifest["step"]

    def remote_weights(self) -> str | None:
        """Where the newest weights are, if a Tinker service holds them."""
        newest = self.newest()
        file = newest and newest / "tinker.json"
        return json.loads(file.read_text())["sampler_path"] if file and file.exists() else None

    def staging(self) -> Path:
        """An empty folder for the next checkpoint."""
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(parents=True)
        return self._staging

    def promote(self, step: int, keep: int) -> None:
        """Makes the staged checkpoint the newest, and only then removes old ones."""
        (self._staging / "checkpoint.json").write_text(json.dumps({"format": FORMAT_VERSION, "step": step}))
        self._staging.rename(self._folder / f"step-{step:06d}")
        for old in self._all()[:-keep]:
            shutil.rmtree(old.rename(self._staging))  # renamed first, so that a half-deleted one is never loaded

    def _all(self) -> list[Path]:
        whole = [path for path in self._folder.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(whole, key=lambda path: int(path.name[5:]))
