"""A run that goes on while its owner does other things."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.store import LightningStoreClient
from agl_ray.trainer.driver import Driver
from agl_ray.training.backends.ray.client import is_client, on_head
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError
from agl_ray.types.calls import Message

if TYPE_CHECKING:
    from pandas import DataFrame

_POLL_S = 0.25


class BackgroundRun:
    """What `Trainer.start` returns. Interrupting a method that waits stops only the waiting, unless it says more."""

    def __init__(self, algorithm: WeightTraining, spec: RunSpec) -> None:
        self._call, self._end_driver = _driver(algorithm, spec)
        self._read = 0
        # On a thread, since the collector may run while this one is inside Ray's client.
        weakref.finalize(self, threading.Thread(target=self._end_driver, daemon=True).start).atexit = False
        try:
            self.folder: str = self._call("folder")
            self.resume()
        except BaseException:
            self._end_driver()  # a notebook keeps the traceback, and with it this object
            raise

    @property
    def state(self) -> str:
        """`running`, `done`, `failed` or `interrupted`."""
        return self._call("news", self._read, 0)[1]

    def metrics(self) -> "DataFrame":
        """The steps so far, indexed by `step`."""
        from pandas import DataFrame

        steps = self._call("metrics")
        return DataFrame(steps, columns=None if steps else ["step"]).set_index("step")

    def rollouts(self, last: int = 1000) -> "DataFrame":
        """The newest rollouts that have succeeded or failed, oldest first."""
        from pandas import DataFrame

        if not isinstance(last, int) or last < 1:
            raise InputError(f"last: {last!r} is not a count of rollouts.")
        return DataFrame(self._call("rollouts", last))

    def chat(self, messages: str | list[Message]) -> str:
        """A reply from the current weights. It is not trained on."""
        return self._call("chat", [{"role": "user", "content": messages}] if isinstance(messages, str) else messages)

    def wait(self, timeout: float | None = None) -> str:
        """Shows the run's output until it ends or the time is up. Returns its state, or raises what it raised."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        return self._follow(lambda up: time.monotonic() >= deadline)

    def stop(self, save: bool = True) -> None:
        """Returns when every component has ended. With `save`, the step being learned is finished and saved first."""
        self._call("stop", save)
        self.wait()

    def resume(self, steps: int | None = None) -> None:
        """Returns when every component is up; an interrupt before that stops it. `steps` is a new `train.steps`."""
        self._call("start", steps)
        with self._stopped_by_interrupt():
            self._follow(lambda up: up)

    def _run_out(self) -> None:
        try:
            with self._stopped_by_interrupt():
                self.wait()
        finally:
            self._end_driver()

    @contextmanager
    def _stopped_by_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.stop(save=False)
            raise

    def __repr__(self) -> str:
        return f"<BackgroundRun {self.folder}: {self.state}>"

    def _follow(self, enough: Callable[[bool], bool]) -> str:
        while True:
            text, state, up, error = self._call("news", self._read, _POLL_S)
            self._read += len(text)
            print(text, end="", flush=True)
            if state == "failed":
                raise error
            if state != "running" or enough(up):
                return state


def fit_on_head(algorithm: WeightTraining, spec: RunSpec) -> None:
    BackgroundRun(algorithm, spec)._run_out()


def _driver(algorithm: WeightTraining, spec: RunSpec) -> tuple[Callable[..., Any], Callable[[], None]]:
    if not is_client():
        driver = Driver(algorithm, spec)
        return lambda method, *arguments: getattr(driver, method)(*arguments), lambda: None
    if spec.llm_proxy or not isinstance(spec.store, LightningStoreClient | None):
        raise InputError("Over ray://, the run cannot reach a store or an llm_proxy in this process. Leave them out.")
    return on_head(Driver, algorithm, spec)
