"""A copy of the checkpoints on shared or fsspec storage. A run goes on from it even if its folder is lost."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agl_ray.config.secrets import concealed
from agl_ray.runs.checkpoints import MANIFEST, RUN_FILES, damage_of, name_of
from agl_ray.runs.folder import RunFolder
from agl_ray.types import InputError, RunError

_KEY = "run.checkpoint_url"
_DAMAGED = "The copy of step {} is damaged, and is not used."


class RemoteCheckpoints:
    """The copies at `run.checkpoint_url`.

    Object stores cannot rename, so a copy counts once it has its manifest, which is written last.
    """

    def __init__(self, url: str, run: RunFolder) -> None:
        import fsspec

        self._url, self._run = url, run
        with self._failing(InputError, "cannot be used"):
            self._files, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False)
            if "file" in self._files.protocol:
                Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)
            self._files.makedirs(self._root, exist_ok=True)
        if Path(self._root) in (run.path / "checkpoints", run.checkpoints.folder):
            raise InputError(f"{_KEY}: {url} is where the checkpoints are anyway. Name another place, or leave it out.")

    def restore(self) -> list[str]:
        """Fetches a checkpoint that is newer than the folder's. Returns what the user should be told."""
        run = self._run
        notes: list[str] = []
        with self._failing(InputError, "cannot be used"):
            self._files.pipe_file(probe := f"{self._root}/.probe-{secrets.token_hex(4)}", b"")
            self._files.rm(probe)
            if not (steps := self._steps()):
                return notes
            if run.checkpoints.newest() or run.logged_steps():
                self._check_owner()
            while steps and steps[-1] > run.checkpoints.newest_step():
                if not damage_of(staging := self._fetch(steps[-1])):
                    break
                self._files.rm(f"{self._folder(steps[-1])}/{MANIFEST}")  # so that a whole copy takes its place
                notes.append(_DAMAGED.format(steps.pop()))
            else:
                return notes
        run.adopt(staging / RUN_FILES)
        run.checkpoints.adopt(steps[-1])
        best_steps = run.read_history().best_checkpoints(run.logged_steps(), steps)
        for best in best_steps - run.checkpoints.by_step().keys():
            with self._failing(InputError, "cannot be used"):
                shutil.rmtree((staging := self._fetch(best)) / RUN_FILES)
            if damage_of(staging):
                notes.append(_DAMAGED.format(best))
            else:
                run.checkpoints.adopt(best)
        return [f"Fetched the checkpoint of step {steps[-1]} from {concealed(self._url)}.", *notes]

    def _fetch(self, step: int) -> Path:
        source, staging = self._folder(step), self._run.checkpoints.staging()
        for file in self._files.find(source):
            target = staging / file.removeprefix(f"{source}/")
            if staging not in target.resolve().parents:
                raise ValueError(f"{file} points outside its checkpoint")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(file, str(target))
        return staging

    def upload(self, keep: int) -> None:
        """Copies the newest checkpoint unless it is there, and only then removes old copies, but not the best."""
        run = self._run
        if not (newest := run.checkpoints.newest()):
            return
        with self._failing(RunError, "did not take the checkpoint"):
            self._check_owner()  # another run may have begun while the place was still empty
            if (step := run.checkpoints.newest_step()) not in self._steps():
                self._put(newest, self._folder(step))
            kept = {*self._steps()[-keep:], *run.read_history().best_checkpoints(run.steps, self._steps())}
            for old in set(self._steps(whole=False)) - kept:
                if self._files.exists(manifest := f"{self._folder(old)}/{MANIFEST}"):
                    self._files.rm(manifest)
                self._files.rm(self._folder(old), recursive=True)

    def _put(self, checkpoint: Path, target: str) -> None:
        files = {str(file.relative_to(checkpoint)): file for file in checkpoint.rglob("*") if file.is_file()}
        files |= {f"{RUN_FILES}/{file.name}": file for file in self._run.files_to_resume() if file.exists()}
        files[f"{MANIFEST}.part"] = files.pop(MANIFEST)
        if self._files.exists(target):
            self._files.rm(target, recursive=True)
        for name, file in files.items():
            self._files.makedirs(f"{target}/{name}".rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(file), f"{target}/{name}")
        self._files.mv(f"{target}/{MANIFEST}.part", f"{target}/{MANIFEST}")

    def _check_owner(self) -> None:
        for step in self._steps()[-1:]:
            if json.loads(self._files.cat_file(f"{self._folder(step)}/{RUN_FILES}/run.json"))["id"] != self._run.id:
                raise InputError(f"{_KEY}: {self._url} holds another run's checkpoints. Name a new place.")

    def _folder(self, step: int) -> str:
        return f"{self._root}/{name_of(step)}"

    def _steps(self, whole: bool = True) -> list[int]:
        listed = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else []
        names = [path.rstrip("/").rpartition("/")[2] for path in listed]
        steps = sorted(int(name[5:]) for name in names if name[5:].isdecimal() and name == name_of(int(name[5:])))
        return [step for step in steps if not whole or self._files.exists(f"{self._folder(step)}/{MANIFEST}")]

    @contextmanager
    def _failing(self, kind: type[Exception], what: str) -> Iterator[None]:
        """Turns the errors of any kind of storage into `kind`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise kind(f"{_KEY}: {self._url} {what}: {error}. Check the place and the access to it.") from None
