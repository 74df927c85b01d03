"""The run folder: its layout, its lock, and the files that say how the run is doing."""

import fcntl
import json
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from agl_ray.config import Config
from agl_ray.config.load import with_private_values
from agl_ray.config.schema import TrainConfig
from agl_ray.config.secrets import concealed, revealed
from agl_ray.runs import scores
from agl_ray.runs.checkpoints import Checkpoints
from agl_ray.runs.history import History
from agl_ray.runs.stopping import why_stop
from agl_ray.store import LightningStore, LightningStoreClient, SqliteLightningStore
from agl_ray.store.database import Database
from agl_ray.store.sqlite import SqliteReader
from agl_ray.types import InputError
from agl_ray.types.training import Metrics
from agl_ray.utils import access

FORMAT_VERSION = 1
_LEAST_FREE_BYTES = 2**20
_ROLES = ("driver", "store", "proxy", "sampler", "worker", "learner", "memory")
HOSTED = "AGL_RAY_HOSTED"  # a variable that is set in the actor that drives the run of a ray:// client


class RunFolder:
    """The paths in a run folder, its lock, and the reading and writing of its small files."""

    def __init__(self, path: Path, may_share: bool = False) -> None:
        """`may_share` allows a new run in a folder that holds the user's own files."""
        self.path, self._may_share = path, may_share
        self.config = path / "config.yaml"
        self.store = path / "store.db"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.history = path / "history.json"
        self.evaluation = path / "evaluation.json"  # only in a folder that `agl eval` wrote
        self.logs = path / "logs"
        self.models = path / "models"  # of the steps that other runs start from
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.scratch = path / "live"  # of use only while the run is running
        self.token_file = self.scratch / "token"
        self._marker = path / "run.json"
        self.steps: list[Metrics] = []
        self.listeners: list[Callable[[int, Metrics], None]] = []  # each gets every metric of a step once
        self._clock_start = time.monotonic()

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        run = cls(path.absolute())
        if not run.exists():
            raise InputError(f"{path} is not a run folder. Give the `run.dir` that `agl train` printed.")
        run.check_format()
        return run

    def exists(self) -> bool:
        return os.path.isfile(self._marker)  # noqa: PTH113 (Path.is_file raises on an overlong name)

    @property
    def is_evaluation(self) -> bool:
        return self.evaluation.exists()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Creates the folder if need be, and keeps other processes from training in it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            present = {entry.name for entry in self.path.iterdir()}
            own = {*self.file_names(), self.scratch.name, "checkpoints"}
            in_the_way = present & own if self._may_share else present
            if in_the_way and not self._marker.exists():
                raise InputError(f"run.dir: {self.path} holds other files and is not a run folder. Name a new folder.")
            if not self._may_share or present <= own | {self.logs.name}:
                with suppress(PermissionError):  # it is another user's, or its file system has no modes
                    self.path.chmod(0o700)
            marker = self._marker.open("a")
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path} ({error.strerror}). Name another folder.") from None
        with marker:
            # Tried more than once, because `is_live` holds the lock for an instant.
            if not any(_lock(marker, fcntl.LOCK_EX, wait_s) for wait_s in (0, 0.1, 0.2)):
                raise self._in_use()
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.checkpoints.drop_staging()
            if self.lacks_space():
                raise InputError(f"run.dir: the disk of {self.path} is full. Free some space.")
            if marker.tell() == 0 and not self.config.exists():
                run_id = f"run-{secrets.token_hex(6)}"
                print(json.dumps({"format": FORMAT_VERSION, "id": run_id}), file=marker, flush=True)
            self.check_format()
            self.scratch.mkdir(mode=0o700, exist_ok=True)
            self.logs.mkdir(mode=0o700, exist_ok=True)
            if not access.token():
                write_whole(self.token_file, secrets.token_hex(24))
            self.register("driver", 0)
            self._clock_start -= read_json(self.summary).get("wall_s", 0)  # earlier launches count too
            try:
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def id(self) -> str:
        """The run's name in a store that others may share."""
        return read_json(self._marker).get("id", "")

    def own_token(self) -> str | None:
        """The access token of this launch. There is none if AGL_TOKEN serves in its place."""
        with suppress(FileNotFoundError):
            return self.token_file.read_text()
        return None

    def write_config(self, config: Config) -> None:
        tree = with_private_values(config, concealed)
        write_whole(self.config, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def read_config_with_secrets(self) -> Config:
        try:
            return Config(**with_private_values(self.read_config(), revealed))
        except KeyError as name:
            raise InputError(f"{self.config} needs the environment variable {name}. Set it as it was.") from None

    def read_config(self) -> Config:
        """The config without any algorithm's own keys, so that no user's code is needed to read a run."""
        try:
            return Config.model_validate(self._written_config(), extra="ignore")
        except (OSError, yaml.YAMLError, ValueError, TypeError) as error:
            raise InputError(
                f"run.dir: {self.config} is damaged ({error!r}). Restore it, or name a new run.dir."
            ) from None

    def _written_config(self) -> Any:
        return yaml.safe_load(self.config.read_text(encoding="utf-8"))

    def write_history(self, history: History) -> None:
        write_whole(self.history, json.dumps(asdict(history), indent=1) + "\n")

    def read_history(self) -> History:
        if self.history.exists():
            return History.read(self.history)
        shared = self.read_config().model_dump(mode="json")
        return History.of_first_release(self._written_config() | shared)

    def prune(self, keep: int) -> None:
        self.checkpoints.prune(keep, self.read_history().best_checkpoints(self.steps, self.checkpoints.by_step()))

    def store_url(self) -> str | None:
        """The URL of the outside store, if the run has one."""
        try:
            return self._written_config()["store"]["url"]
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            return None

    @contextmanager
    def open_store(self, url: str | None, *, to_read: bool = False) -> Iterator[LightningStore]:
        if url:
            yield LightningStoreClient(url)
        else:
            with closing((SqliteReader if to_read else SqliteLightningStore)(self.store)) as store:
                yield store

    def logged_steps(self) -> list[Metrics]:
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.endswith("\n") and line.strip()]
        except ValueError as error:
            raise InputError(f"{self.metrics} is damaged ({error}). Delete it: a resumed run writes it anew.") from None

    def file_names(self) -> set[str]:
        files = (self.config, self.store, self.metrics, self.summary, self.history, self.evaluation, self._marker)
        return {file.name for file in files} | {f"{self.store.name}-wal", f"{self.store.name}-shm"}

    def lacks_space(self) -> bool:
        return shutil.disk_usage(self.path).free < _LEAST_FREE_BYTES

    def is_live(self) -> bool:
        with self._marker.open() as marker:
            return not _lock(marker, fcntl.LOCK_SH, 0)

    def refuse_if_taken(self) -> None:
        """An early check. `claim` takes the lock, but only after the model has been read."""
        if self.exists() and self.is_evaluation:
            raise InputError(f"run.dir: {self.path} holds an evaluation. Name a new folder.")
        with suppress(OSError):
            if self.is_live():
                raise self._in_use()

    def _in_use(self) -> InputError:
        return InputError(f"run.dir: another process is training in {self.path}. Stop it, or name a new folder.")

    def register(self, role: str, index: int, url: str | None = None) -> None:
        """Lists the calling process for `agl status`, in place of any that had its role before."""
        entry = {"role": role, "index": index, "pid": os.getpid(), "node": socket.gethostname(), "url": url}
        write_whole(self.entry_of(role, index), json.dumps(entry))

    def entry_of(self, role: str, index: int) -> Path:
        return self.scratch / f"{role}-{index}.json"

    def processes(self) -> list[dict[str, Any]]:
        entries = [read_json(file) for role in _ROLES for file in sorted(self.scratch.glob(f"{role}-*.json"))]
        return list(filter(None, entries))

    def url_of(self, role: str) -> str | None:
        return read_json(self.entry_of(role, 0)).get("url")

    def restore_steps(self, steps: list[Metrics]) -> None:
        """Writes `metrics.jsonl` afresh from what the store holds."""
        self.steps = steps
        write_whole(self.metrics, "".join(json.dumps(step) + "\n" for step in steps))

    def log_step(self, metrics: Metrics) -> None:
        number, known = int(metrics["step"]), Metrics(step=metrics["step"])
        if self.steps and number <= self.steps[-1]["step"]:
            known = next((step for step in self.steps if step["step"] == number), known)
            others = [step for step in self.steps if step is not known]
            self.restore_steps(sorted([*others, metrics], key=lambda step: step["step"]))
        else:
            self.steps.append(metrics)
            with self.metrics.open("a") as file:
                print(json.dumps(metrics), file=file)
        self.write_summary("running")
        if news := {key: value for key, value in metrics.items() if known.get(key) != value}:
            for listener in self.listeners:
                listener(number, news)

    def why_stopped_early(self, train: TrainConfig) -> str | None:
        may_stop = train.patience or train.target_reward is not None
        return why_stop(train, self.read_history(), self.steps) if may_stop else None

    def last_step(self, train: TrainConfig) -> int:
        return int(self.steps[-1]["step"]) if self.why_stopped_early(train) else train.steps

    def is_finished(self, train: TrainConfig, validating: bool) -> bool:
        last = self.last_step(train)
        return self.checkpoints.newest_step() >= last and (self.is_validated(last) or not validating)

    def is_validated(self, number: int) -> bool:
        return any(step["step"] == number and "val/failed" in step for step in self.steps)

    def files_to_resume(self) -> list[Path]:
        """The files that resuming needs besides a checkpoint."""
        return [self.config, self.metrics, self.history, self._marker]

    def adopt(self, folder: Path) -> None:
        """Becomes the run whose `files_to_resume` are in `folder`, which is removed."""
        for file in self.files_to_resume():
            if file != self.history or (folder / file.name).exists():
                shutil.copyfile(folder / file.name, file)  # in place, since the marker holds the lock
        shutil.rmtree(folder)
        self.check_format()

    def write_summary(self, state: str, error: str | None = None) -> None:
        validated = [score for step in self.steps if (score := scores.score_of(step, "val"))]
        change = next((scores.change_of(step) for step in reversed(self.steps) if "val/reward" in step), None)
        summary = {
            "state": state,
            "steps": self.steps[-1]["step"] if self.steps else 0,
            "updates": sum(step.get("train/updated", 0) for step in self.steps),
            "val_reward_first": validated[0].mean if validated else None,
            "val_reward_last": validated[-1].mean if validated else None,
            "val_first": vars(validated[0]) if validated else None,
            "val_last": vars(validated[-1]) if validated else None,
            "val_change": vars(change) | {"verdict": change.verdict} if change else None,
            "best_step": self.read_history().best_step(self.steps, self.checkpoints.by_step()),
            "wall_s": round(time.monotonic() - self._clock_start, 2),
            "error": concealed(error),
        }
        write_whole(self.summary, json.dumps(summary, indent=2) + "\n")

    def check_format(self) -> None:
        if (version := read_json(self._marker).get("format")) is None:
            run_id = None
            if self.store.is_file():
                with closing(Database(self.store)) as db:
                    run_id = db.value("SELECT run_id FROM groups LIMIT 1")
            fixed = json.dumps({"format": FORMAT_VERSION, "id": run_id or "ID"})
            hint = "" if run_id else " ID is the run's name in its store; for a run without steps, any word."
            raise InputError(
                f"{self._marker} is damaged. Put this line in it, and the run is whole again: {fixed}{hint}"
            )
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} has run format {version}; this release reads {FORMAT_VERSION}. Upgrade.")

    def check_store(self) -> None:
        self.store.touch(mode=0o600)
        with closing(Database(self.store)) as db:
            db.check()


def write_whole(path: Path, text: str) -> None:
    """Writes a file atomically."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    aside.touch(mode=0o600)
    aside.write_text(text, encoding="utf-8")
    aside.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return {}


def _lock(file: Any, kind: int, wait_s: float) -> bool:
    time.sleep(wait_s)
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lasting_folder(run_dir: str) -> Path:
    """`run.dir` as an absolute path. In a job it goes under HOME, since the uploaded folder is deleted."""
    uploaded = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
    base = Path.home() / "agl-ray" if uploaded or HOSTED in os.environ else Path.cwd()
    return (base / os.path.expanduser(run_dir)).resolve()  # noqa: PTH111 (never raises)
