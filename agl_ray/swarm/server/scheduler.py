"""Starts and stops training runs as clients ask. A run has the main thread; requests come from the server's."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from agl_ray.config import Config
from agl_ray.swarm.job import JobValues
from agl_ray.swarm.server.settings import Settings, differences
from agl_ray.training.sources.swarm import ServedRun, SwarmState
from agl_ray.types import InputError, RunError


@dataclass
class RunRequest:
    """A run that has been asked for."""

    job: JobValues | None
    config: Config
    fresh: bool  # not to resume an earlier run of the same job
    request_id: str | None
    state: SwarmState = field(default_factory=SwarmState)


class RunScheduler:
    """Runs the requested runs one after another."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ending: str | None = None  # why the last run is over
        self.run_request: RunRequest | None = None  # the newest; None while offline
        self.synced: JobValues | None = None
        self._waiting: queue.Queue[RunRequest] = queue.Queue()
        self._lock = threading.Lock()

    @property
    def served_run(self) -> ServedRun | None:
        run_request = self.run_request
        return run_request.state.run if run_request else None

    @property
    def job(self) -> dict[str, Any] | None:
        """The one in force. Clients keep it, so that any of them can start the same run on a restarted server."""
        run_request = self.run_request
        return run_request.job.model_dump(exclude_none=True) if run_request and run_request.job else None

    def sync(self, job: JobValues) -> list[str]:
        """Keeps a job for the next start. Returns what the client should be told."""
        self.settings.config(job)
        self.synced = job
        return ["A run has started already, so the job applies only to the next one."] if self.run_request else []

    def start(self, job: JobValues | None, force_restart: bool = False, request_id: str | None = None) -> list[str]:
        """Returns what the client should be told."""
        job = job or self.synced
        with self._lock:
            running = self.run_request
            resent = running and request_id and running.request_id == request_id
            if running and (resent or not (force_restart or running.state.closing.is_set())):
                otherwise = differences(job, running.config) if job else []
                return (
                    [f"A run has started already, so the job is ignored: {', '.join(otherwise)}."] if otherwise else []
                )
            run_request = RunRequest(job, self.settings.config(job), force_restart, request_id)
            self.stop()
            self.run_request, self.ending = run_request, None
            self._waiting.put(run_request)
        return []

    def stop(self) -> None:
        if run_request := self.run_request:
            run_request.state.closing.set()

    def run(self, train: Callable[[RunRequest], bool]) -> None:
        """Until a run does its last step, for which `train` returns True. Only the operator's own run may raise."""
        while True:
            run_request, finished, ending = self._waiting.get(), False, "The run was stopped."
            try:
                if finished := not run_request.state.closing.is_set() and train(run_request):
                    ending = "The run has done all its steps."
            except Exception as error:
                ending = f"The run failed: {error if isinstance(error, InputError | RunError) else repr(error)}"
                if run_request.job is None:
                    raise
            finally:
                with self._lock:
                    if self.run_request is run_request:
                        self.run_request, self.ending = None, ending
            if finished:
                return
            print(f"{ending} Waiting for a job.", flush=True)
