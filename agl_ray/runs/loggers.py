"""Copies each step's metrics to TensorBoard, Weights & Biases or MLflow. None of them can stop or slow a run."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from agl_ray.config import Config
from agl_ray.config.load import PRIVATE_KEYS, config_keys
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.types import InputError
from agl_ray.types.training import Metrics

Log = Callable[[int, Metrics], None]
_PROJECT = "agl-ray"
_SHUTDOWN_S = 30


def check_loggers(config: Config) -> None:
    for name in config.run.loggers:
        if not find_spec(name):
            raise InputError(f"run.loggers: {name} is not installed. Install agl-ray[{name}], or leave it out.")


@contextmanager
def logging_to_services(run: RunFolder, config: Config, console: RunConsole) -> Iterator[None]:
    threads = [_LoggerThread(name, run, config, console) for name in dict.fromkeys(config.run.loggers)]
    run.listeners += [thread.put for thread in threads]
    try:
        yield
    finally:
        deadline = time.monotonic() + _SHUTDOWN_S
        for thread in threads:
            thread.close(deadline)


class _LoggerThread:
    """One logger, on a thread of its own."""

    def __init__(self, name: str, run: RunFolder, config: Config, console: RunConsole) -> None:
        self._name, self._console = name, console
        self._waiting: queue.SimpleQueue[tuple[int, Metrics] | None] = queue.SimpleQueue()
        self._given = self._sent = 0
        opening = _LOGGERS[name](run, config)
        self._thread = threading.Thread(target=self._work, args=(opening,), name=f"agl-{name}", daemon=True)
        self._thread.start()

    def put(self, step: int, metrics: Metrics) -> None:
        self._given += 1
        self._waiting.put((step, metrics))

    def close(self, deadline: float) -> None:
        self._waiting.put(None)
        self._thread.join(max(0.1, deadline - time.monotonic()))
        if missed := self._given - self._sent:
            self._warn("missed", f"missed {missed} of {self._given} steps. metrics.jsonl has them all.")

    def _work(self, opening: AbstractContextManager[Log]) -> None:
        try:
            with opening as log:
                for step, metrics in iter(self._waiting.get, None):
                    try:
                        log(step, metrics)
                        self._sent += 1
                    except Exception as error:
                        self._warn("step", f"failed at step {step}, and the run goes on: {error}")
        except Exception as error:
            self._warn("open", f"failed, and the run goes on without it: {error}")

    def _warn(self, kind: str, text: str) -> None:
        self._console.warn_once(f"logger {self._name} {kind}", f"The {self._name} logger {text}")


def _settings(config: Config) -> dict[str, Any]:
    public = (key for key, _ in config_keys(type(config)) if key not in PRIVATE_KEYS)
    settings = {key: attrgetter(key)(config) for key in public if config.data or not key.startswith("data.")}
    for key in ("train", "val"):
        if sources := config.sources(key):  # without their agents
            settings[f"data.{key}"] = {
                name: each.model_dump(include={"path", "seeds", "weight"}) for name, each in sources.items()
            }
    return settings


def _is_done(run: RunFolder, config: Config) -> bool:
    return bool(run.steps) and run.steps[-1]["step"] >= run.last_step(config.train)


@contextmanager
def _tensorboard(run: RunFolder, config: Config) -> Iterator[Log]:
    from tensorboard.summary import Writer

    writer = Writer(str(run.path / "tensorboard"))

    def log(step: int, metrics: Metrics) -> None:
        for key, value in metrics.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    yield log
    writer.close()


@contextmanager
def _wandb(run: RunFolder, config: Config) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    remote = wandb.init(
        project=os.environ.get("WANDB_PROJECT", _PROJECT),
        name=os.environ.get("WANDB_NAME", run.path.name),
        id=run.id,
        resume="allow",
        dir=run.path,
        config=_settings(config),
        reinit="create_new",
        settings=wandb.Settings(console="off", quiet=True, login_timeout=_SHUTDOWN_S),
    )
    remote.define_metric("*", step_metric="step")  # its own counter cannot go back to a step that is validated late
    yield lambda step, metrics: remote.log(metrics | {"step": step})
    remote.finish(exit_code=0 if _is_done(run, config) else 1)


@contextmanager
def _mlflow(run: RunFolder, config: Config) -> Iterator[Log]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{run.path / 'mlflow.db'}")
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    if earlier := client.search_runs([experiment], f"tags.agl_run = '{run.id}'"):
        remote = earlier[0].info.run_id
        client.update_run(remote, "RUNNING")
    else:
        remote = client.create_run(experiment, tags={"agl_run": run.id}, run_name=run.path.name).info.run_id
        for key, value in _settings(config).items():
            client.log_param(remote, key, value)

    def log(step: int, metrics: Metrics) -> None:
        names = ("".join(char if char.isalnum() or char in "_-/" else "_" for char in key) for key in metrics)
        now = int(time.time() * 1000)
        client.log_batch(remote, [Metric(*pair, now, step) for pair in zip(names, metrics.values(), strict=True)])

    yield log
    client.set_terminated(remote, "FINISHED" if _is_done(run, config) else "KILLED")


_LOGGERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
