"""A run that goes on while its owner does other things: the handle that the owner holds, and the driver behind it."""

import atexit
import io
import math
import threading
import time
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import httpx

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.store import LightningStoreClient
from agl_ray.traces.views import RolloutView, as_summary
from agl_ray.training.backends.ray.client import is_client, on_head
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.types import InputError, RunError
from agl_ray.types.calls import Message
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.concurrency import run_coroutine

if TYPE_CHECKING:
    from pandas import DataFrame

_POLL_S = 0.25
_COLUMNS = ("rollout_id", "group_id", "mode", "status", "step", "task", "reward", "attempts", "error")


class BackgroundRun:
    """What `Trainer.start` returns. An interrupt stops only a method's waiting, unless its docstring says more."""

    def __init__(self, algorithm: WeightTraining, spec: RunSpec) -> None:
        self._call, self._end_driver = _open_driver(algorithm, spec)
        self._read = 0  # characters of the run's output
        # On a new thread, since the garbage collector may run while this thread is inside Ray's client.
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
        return self._call("poll", self._read, 0)[1]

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
        return self._follow(lambda is_up: time.monotonic() >= deadline)

    def stop(self, save: bool = True) -> None:
        """Returns when every component has ended. With `save`, the step being learned is finished and saved first."""
        self._call("stop", save)
        self.wait()

    def resume(self, steps: int | None = None) -> None:
        """Returns when every component is up; an interrupt before that stops it. `steps` is a new `train.steps`."""
        self._call("start", steps)
        with self._stopped_by_interrupt():
            self._follow(lambda is_up: is_up)

    def _wait_and_close(self) -> None:
        """What `Trainer.fit` does over ray://."""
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

    def _follow(self, is_enough: Callable[[bool], bool]) -> str:
        while True:
            text, state, is_up, error = self._call("poll", self._read, _POLL_S)
            self._read += len(text)
            print(text, end="", flush=True)
            if state == "failed":
                raise error
            if state != "running" or is_enough(is_up):
                return state


def _open_driver(algorithm: WeightTraining, spec: RunSpec) -> tuple[Callable[..., Any], Callable[[], None]]:
    """Returns a function that calls the driver's methods by name, and one that ends the driver."""
    if not is_client():
        driver = Driver(algorithm, spec)
        return lambda method, *arguments: getattr(driver, method)(*arguments), lambda: None
    if spec.llm_proxy or not isinstance(spec.store, LightningStoreClient | None):
        raise InputError("Over ray://, the run cannot reach a store or an llm_proxy in this process. Leave them out.")
    return on_head(Driver, algorithm, spec)


class Driver:
    """Runs training on a thread, in the user's process or on the head node of a `ray://` cluster."""

    def __init__(self, algorithm: WeightTraining, spec: RunSpec) -> None:
        self._algorithm, self._spec = algorithm, spec
        self._run = RunFolder(lasting_folder(algorithm.config.run.dir))
        self._output = io.StringIO()
        self._thread: threading.Thread | None = None
        self._state: str = "interrupted"
        self._error: BaseException | None = None

    def start(self, steps: int | None) -> None:
        if self._thread and self._thread.is_alive():
            raise InputError("The run is still going. Stop it, or wait for it, before you resume it.")
        if steps is not None:
            self._algorithm = self._algorithm.with_steps(steps)
        self._controls = RunControls(output=self._output)
        self._state, self._error = "running", None
        self._thread = threading.Thread(target=self._train, name="agl-driver", daemon=True)
        self._thread.start()

    def stop(self, save: bool) -> None:
        (self._controls.finish if save else self._controls.stop).set()

    def poll(self, read: int, wait_s: float) -> tuple[str, str, bool, BaseException | None]:
        """The output after the first `read` characters, the state, whether every component is up, and the error."""
        assert self._thread
        self._thread.join(wait_s)
        state = "running" if self._thread.is_alive() else self._state
        if state == "running" and self._controls.began.is_set():  # after Ray's exit handler, so as to run before it
            atexit.unregister(self._end)
            atexit.register(self._end)
        return self._output.getvalue()[read:], state, self._controls.began.is_set(), self._error

    def folder(self) -> str:
        return str(self._run.path)

    def metrics(self) -> list[Metrics]:
        return self._run.logged_steps()

    def rollouts(self, last: int) -> list[dict[str, Any]]:
        with self._run.open_store(self._run.store_url(), to_read=True) as store:

            async def read() -> list[dict[str, Any]]:
                rows: list[dict[str, Any]] = []
                after = await store.rollout_before_last(self._run.id, last)
                while len(rows) < last and (page := await store.get_rollout_views(self._run.id, after)):
                    rows += [_row(each) for each in page if each.ending]
                    after = page[-1].row.rollout_id
                return rows[:last]

            return run_coroutine(read())

    def chat(self, messages: list[Message]) -> str:
        if not (self._thread and self._thread.is_alive() and (url := self._run.url_of("proxy"))):
            raise InputError("Only a run that is going has a sampler. Resume it, or get the model with `agl export`.")
        body = {"model": self._algorithm.config.model.name, "messages": messages}
        url, headers = f"{url}/v1/chat/completions", access.bearer(access.token())
        try:  # no time limit: the sampler may be waiting for the learner
            response = httpx.post(url, json=body, headers=headers, timeout=None, trust_env=False)
        except httpx.TransportError as error:
            raise RunError(f"The proxy did not answer ({error}). The run may have just ended.") from None
        if response.is_error:
            kind = InputError if response.is_client_error else RunError
            raise kind(response.json()["error"]["message"])
        return response.json()["choices"][0]["message"]["content"] or ""

    def _train(self) -> None:
        try:
            self._algorithm.launch(self._spec, self._controls)
            self._state = "done"
        except (KeyboardInterrupt, CancelledError):
            self._state = "interrupted"
        except Exception as error:
            self._state, self._error = "failed", error
        finally:
            atexit.unregister(self._end)

    def _end(self) -> None:
        assert self._thread
        self.stop(save=False)
        self._thread.join()


def _row(view: RolloutView) -> dict[str, Any]:
    summary = as_summary(view)
    return {name: summary[name] for name in _COLUMNS} | {
        "version": min((record.call.version for record in view.calls), default=None),
        "calls": len(view.calls),
        "reply": view.calls[-1].text if view.calls else None,
    }
