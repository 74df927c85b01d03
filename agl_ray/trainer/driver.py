"""A run on a thread of its own. It is in the user's process, or on the head node of a `ray://` cluster."""

import atexit
import io
import threading
from asyncio import CancelledError
from typing import Any

import httpx

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.traces.views import RolloutView, as_summary
from agl_ray.training.launch import launch
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.types import InputError, RunError
from agl_ray.types.calls import Message
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.concurrency import run_coroutine

_COLUMNS = ("rollout_id", "group_id", "mode", "status", "step", "task", "reward", "attempts", "error")


class Driver:
    """What a `BackgroundRun` calls, by method name, so that it works the same through Ray."""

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

    def news(self, read: int, wait_s: float) -> tuple[str, str, bool, BaseException | None]:
        """The output after the first `read` characters, the state, whether every component is up, and the error."""
        assert self._thread
        self._thread.join(wait_s)
        state = "running" if self._thread.is_alive() else self._state
        if state == "running" and self._controls.began.is_set():  # only now, so that it comes before Ray's own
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
        body, headers = (
            {"model": self._algorithm.config.model.name, "messages": messages},
            access.bearer(access.token()),
        )
        try:  # no time limit: the sampler may be waiting for the learner
            response = httpx.post(
                f"{url}/v1/chat/completions", json=body, headers=headers, timeout=None, trust_env=False
            )
        except httpx.TransportError as error:
            raise RunError(f"The proxy did not answer ({error}). The run may have just ended.") from None
        if response.is_error:
            raise (InputError if response.is_client_error else RunError)(response.json()["error"]["message"])
        return response.json()["choices"][0]["message"]["content"] or ""

    def _train(self) -> None:
        try:
            launch(self._algorithm, self._spec, self._controls)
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
