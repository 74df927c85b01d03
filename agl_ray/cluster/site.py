"""The run as an actor sees it. On a node without the run's disk, files come and go through the object store."""

import fcntl
import functools
import hashlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from agl_ray.loop.run_folder import RunFolder, write_whole
from agl_ray.model import files as model_files

_CHUNK_BYTES = 64 * 2**20
MAX_LOG_BYTES, _LOG_BYTES_KEPT = 16 * 2**20, 2**20
_COPIES_KEPT = 2  # of weights, and of checkpoints


@dataclass(frozen=True)
class Site:
    path: Path
    run_id: str
    launch: str  # new each time that the run is started
    home: str  # the driver's node
    namespace: str
    model: tuple[str, Path]  # its name, and its folder at home

    @classmethod
    def of(cls, run: RunFolder, model: str) -> "Site":
        context, folder = ray.get_runtime_context(), model_files.model_folder(model)
        site = cls(run.path, run.id, secrets.token_hex(4), context.get_node_id(), context.namespace, (model, folder))
        site._marker.touch()
        return site

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def tag(self) -> str:
        """Starts the name of what may outlive a launch. A copied run folder has the same id, but another path."""
        return f"agl-{self.run_id}-{hashlib.sha256(bytes(self.path)).hexdigest()[:6]}"

    @property
    def shares_disk(self) -> bool:
        return _existed(self._marker)

    @property
    def scratch(self) -> Path:
        """A folder on this node, for as long as the run lasts."""
        if self.shares_disk:
            return self.run.scratch
        self._node_folder.mkdir(mode=0o700, exist_ok=True)
        (folder := self._node_folder / self.launch).mkdir(exist_ok=True)
        return folder

    def name_of(self, actor: str) -> str:
        return f"agl-{actor}-{self.launch}"

    def at_home(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Depot`."""
        if self.shares_disk:
            return getattr(Depot(self), method)(*arguments)
        return self._ask_depot(method, *arguments)

    def adopt_model(self, weights: bool = True) -> None:
        """Has this process find the model, even without the hub or the user's folder."""
        name, folder = self.model
        there = (folder / "config.json").is_file() and model_files.has_weights(folder)
        model_files.COPIES[name] = folder if there else self._copy(folder, model_files.patterns(weights))

    def fetch(self, folder: Path) -> Path:
        """A folder of the run, or its copy on this node."""
        return folder if self.shares_disk else self._copy(folder, ["*"])

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """What is written to the yielded folder ends up in `folder`."""
        if self.shares_disk:
            yield folder
            return
        with tempfile.TemporaryDirectory(dir=self.scratch) as aside:
            yield Path(aside)
            for name, size in _listing(Path(aside), ["*"]):
                for offset in range(0, size or 1, _CHUNK_BYTES):
                    self._ask_depot("write", folder / name, offset, _read(Path(aside, name), offset))

    def clear_node(self) -> None:
        """Also of what earlier launches left."""
        shutil.rmtree(self._node_folder, ignore_errors=True)

    @property
    def _marker(self) -> Path:
        return self.run.scratch / f"launch-{self.launch}"

    @property
    def _node_folder(self) -> Path:
        return Path(tempfile.gettempdir(), self.tag)

    def _ask_depot(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(actor_named(self.name_of("depot"), self.namespace), method).remote(*arguments))

    def _copy(self, folder: Path, patterns: Sequence[str]) -> Path:
        shelf = self.scratch / hashlib.sha256(bytes(folder.parent)).hexdigest()[:12]
        shelf.mkdir(exist_ok=True)
        with (shelf / "lock").open("w") as lock:  # the processes of a node share one copy
            fcntl.flock(lock, fcntl.LOCK_EX)
            for name, size in self._ask_depot("listing", folder, patterns):
                if not (target := shelf / folder.name / name).exists():
                    with (shelf / "part").open("wb") as file:
                        for offset in range(0, size, _CHUNK_BYTES):
                            file.write(self._ask_depot("read", folder / name, offset))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    (shelf / "part").rename(target)
            copies = sorted(filter(Path.is_dir, shelf.iterdir()), key=lambda copy: copy.stat().st_mtime)
            for old in set(copies[:-_COPIES_KEPT]) - {shelf / folder.name}:
                shutil.rmtree(old)
        return shelf / folder.name


class Depot:
    """The run folder, for other nodes. Every method is safe to repeat."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def listing(self, folder: Path, patterns: Sequence[str]) -> list[tuple[str, int]]:
        return _listing(folder, patterns)

    def read(self, file: Path, offset: int) -> bytes:
        return _read(file, offset)

    def exists(self, file: Path) -> bool:
        return file.exists()

    def write(self, file: Path, offset: int, data: bytes) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(data)

    def report(self, role: str, index: int, entry: str, output: bytes) -> None:
        run = self._site.run
        if self._site._marker.exists():  # or this launch is over, and the folder may be another's
            write_whole(run.entry_of(role, index), entry)
            if output:
                with (run.logs / f"{role}-{index}.log").open("ab") as log:
                    log.write(output)
            keep_bounded(run.logs / f"{role}-{index}.log")


def keep_bounded(log: Path) -> bool:
    """True if it had to drop the log's older part. In place, since the writer holds the file open."""
    if not log.exists() or (size := log.stat().st_size) <= MAX_LOG_BYTES:
        return False
    with log.open("a+b") as file:
        file.seek(size - _LOG_BYTES_KEPT)
        end = file.read(_LOG_BYTES_KEPT)
        file.truncate(0)
        file.write(b"[The log grew past %d MiB, so all before this is left out.]\n" % (MAX_LOG_BYTES >> 20) + end)
    return True


@functools.lru_cache(maxsize=16)
def actor_named(name: str, namespace: str | None = None) -> Any:
    """By name, since an actor whose constructor was given a handle could not be restarted safely."""
    return ray.get_actor(name, namespace)


@functools.lru_cache(maxsize=16)
def _existed(path: Path) -> bool:
    return path.exists()


def _listing(folder: Path, patterns: Sequence[str]) -> list[tuple[str, int]]:
    if not folder.is_dir():
        raise FileNotFoundError(folder)
    files = {file for pattern in patterns for file in folder.rglob(pattern) if file.is_file()}
    return [(str(file.relative_to(folder)), file.stat().st_size) for file in sorted(files)]


def _read(file: Path, offset: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(_CHUNK_BYTES)
