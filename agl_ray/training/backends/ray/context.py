"""How an actor on any node reaches the run folder: for its files, its log and its heartbeat."""

import fcntl
import functools
import hashlib
import io
import itertools
import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import ray

from agl_ray.model import files as model_files
from agl_ray.runs.folder import RunFolder, write_whole

_CHUNK_BYTES = 64 * 2**20
MAX_LOG_BYTES, _LOG_BYTES_KEPT = 16 * 2**20, 2**20
BEAT_S = 1.0


@dataclass(frozen=True)
class ActorContext:
    """The run as an actor sees it. On a node without the run's disk, files travel through the object store."""

    path: Path
    run_id: str
    launch: str  # new each time that the run is started
    driver_node: str
    namespace: str
    model: tuple[str, Path]  # its name, and its folder on the driver's node
    checkpoints: Path
    teacher: tuple[str, Path] | None = None  # like `model`, if the learner holds one

    @classmethod
    def of(cls, run: RunFolder, model: str, teacher: str | None = None) -> "ActorContext":
        here, folder = ray.get_runtime_context(), model_files.model_folder(model)
        place = here.get_node_id(), here.namespace
        teachers = (teacher, model_files.model_folder(teacher)) if teacher else None
        context = cls(run.path, run.id, secrets.token_hex(4), *place, (model, folder), run.checkpoints.folder, teachers)
        context._marker.touch()
        return context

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

    def on_driver_node(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `FileServer`."""
        if self.shares_disk:
            return getattr(FileServer(self), method)(*arguments)
        return self._ask_file_server(method, *arguments)

    def adopt_model(self, weights: bool = True) -> None:
        """Has this process find the model, even without the hub or the user's folder."""
        self._adopt(*self.model, weights)

    def adopt_teacher(self) -> None:
        if self.teacher:
            self._adopt(*self.teacher, weights=True)

    def _adopt(self, name: str, folder: Path, weights: bool) -> None:
        there = (folder / "config.json").is_file() and model_files.has_weights(folder)
        model_files.COPIES[name] = folder if there else self._copy(folder, model_files.patterns(weights))

    def fetch(self, folder: Path, kept: int) -> Path:
        """A folder of the run, or its copy on this node. Of the copies of its siblings, the newest are `kept`."""
        return folder if self.shares_disk else self._copy(folder, ["*"], kept)

    def open_file(self, file: Path) -> BinaryIO:
        """A file of the run or its checkpoints. From another node, only what is read of it travels."""
        if self._sees(file):
            return file.open("rb")
        if (size := self._ask_file_server("size", file)) is None:
            raise FileNotFoundError(file)
        return io.BufferedReader(_DistantFile(size, functools.partial(self._ask_file_server, "read", file)), 2**16)

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """What is written to the yielded folder ends up in `folder`."""
        if self._sees(folder):
            yield folder
            return
        with tempfile.TemporaryDirectory(dir=self.scratch) as aside:
            yield Path(aside)
            for name, size in _listing(Path(aside), ["*"]):
                for offset in range(0, size or 1, _CHUNK_BYTES):
                    self._ask_file_server("write", folder / name, offset, _read(Path(aside, name), offset))

    def clear_node(self) -> None:
        """Also of what earlier launches left."""
        shutil.rmtree(self._node_folder, ignore_errors=True)

    def _sees(self, path: Path) -> bool:
        """Whether this node has the driver's disk for that path. The checkpoints may have a disk of their own."""
        if self.checkpoints in path.parents and self.path not in self.checkpoints.parents:
            return (self.checkpoints / self._marker.name).exists()
        return self.shares_disk

    @contextmanager
    def marking_checkpoints(self) -> Iterator[None]:
        """Leaves a file by which other nodes know `run.checkpoint_dir` from a folder of theirs with the same path."""
        if not self.run.checkpoints.is_elsewhere:
            yield
            return
        for earlier in self.checkpoints.glob("launch-*"):
            earlier.unlink()
        (marker := self.checkpoints / self._marker.name).touch()
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    @property
    def _marker(self) -> Path:
        return self.run.scratch / f"launch-{self.launch}"

    @property
    def _node_folder(self) -> Path:
        return Path(tempfile.gettempdir(), self.tag)

    def _ask_file_server(self, method: str, *arguments: Any) -> Any:
        return ray.get(getattr(actor_named(self.name_of("file_server"), self.namespace), method).remote(*arguments))

    def _copy(self, folder: Path, patterns: Sequence[str], kept: int = 2) -> Path:
        cache = self.scratch / hashlib.sha256(bytes(folder.parent)).hexdigest()[:12]
        cache.mkdir(exist_ok=True)
        with (cache / "lock").open("w") as lock:  # the processes of a node share one copy
            fcntl.flock(lock, fcntl.LOCK_EX)
            for name, size in self._ask_file_server("listing", folder, patterns):
                if not (target := cache / folder.name / name).exists():
                    with (cache / "part").open("wb") as file:
                        for offset in range(0, size, _CHUNK_BYTES):
                            file.write(self._ask_file_server("read", folder / name, offset))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    (cache / "part").rename(target)
            copies = sorted(filter(Path.is_dir, cache.iterdir()), key=lambda copy: copy.stat().st_mtime)
            for old in set(copies[:-kept]) - {cache / folder.name}:
                shutil.rmtree(old)
        return cache / folder.name


class _DistantFile(io.RawIOBase):
    """A file on the driver's node. `read_at` takes an offset and a length."""

    def __init__(self, size: int, read_at: Callable[[int, int], bytes]) -> None:
        self._size, self._read_at, self._offset = size, read_at, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._read_at(self._offset, min(len(buffer), _CHUNK_BYTES))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class FileServer:
    """The run folder, for other nodes. Every method is safe to repeat."""

    def __init__(self, context: ActorContext) -> None:
        self._context = context

    def listing(self, folder: Path, patterns: Sequence[str]) -> list[tuple[str, int]]:
        return _listing(folder, patterns)

    def read(self, file: Path, offset: int, length: int = _CHUNK_BYTES) -> bytes:
        return _read(file, offset, length)

    def size(self, file: Path) -> int | None:
        return file.stat().st_size if file.is_file() else None

    def exists(self, file: Path) -> bool:
        return file.exists()

    def write(self, file: Path, offset: int, data: bytes) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(data)

    def report(self, role: str, index: int, entry: str, output: bytes) -> None:
        run = self._context.run
        if self._context._marker.exists():  # or this launch is over, and the folder may be another's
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


def _read(file: Path, offset: int, length: int = _CHUNK_BYTES) -> bytes:
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(length)


class Heartbeat:
    """A component's entry in the run folder, which a thread rewrites every second for the watchdog to read.

    `progress` returns None while the component is idle, and else a value that changes as it works. If `progress` blocks
    or raises, there is no heartbeat.
    """

    def __init__(self, context: ActorContext, role: str, index: int = 0) -> None:
        """Also sends this process's output to the run's logs."""
        self.progress: Callable[[], int | str | None] = lambda: "starting"
        self._context, self._role, self._index = context, role, index
        self._url_file = context.scratch / f"{role}-{index}.url"
        self._identity = {
            "role": role,
            "index": index,
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "node": socket.gethostname(),
            "node_id": ray.get_runtime_context().get_node_id(),
        }
        self._beats, self._lock = itertools.count(), threading.Lock()
        self._log = ((context.run.logs if context.shares_disk else context.scratch) / f"{role}-{index}.log").open("a+b")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(self._log.fileno(), stream.fileno())
        self._sent = self._log.tell()
        self._beat()
        threading.Thread(target=self._keep_beating, name="agl-heartbeat", daemon=True).start()

    @property
    def url(self) -> str | None:
        """That of the process which this one replaces, until it announces its own."""
        return self._url_file.read_text() if self._url_file.exists() else None

    def announce(self, url: str) -> None:
        if url != self.url:
            self._url_file.write_text(url)
        self._beat()

    def _keep_beating(self) -> None:
        while True:
            time.sleep(BEAT_S)
            with suppress(Exception):  # the watchdog notes the silence
                self._beat()

    def _beat(self) -> None:
        if not self._context.shares_disk and keep_bounded(Path(self._log.name)):
            self._sent = 0
        progress = self.progress()
        with self._lock:
            entry = self._identity | {"url": self.url, "beat": next(self._beats), "progress": progress}
            output = b"" if self._context.shares_disk else os.pread(self._log.fileno(), 2**20, self._sent)
            self._context.on_driver_node("report", self._role, self._index, json.dumps(entry), output)
            self._sent += len(output)


class FileServerActor(FileServer):
    """Runs on the driver's node. `ActorContext` is its handle."""

    def __init__(self, context: ActorContext) -> None:
        super().__init__(context)
        Heartbeat(context, "file_server").progress = lambda: None
