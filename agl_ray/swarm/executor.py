"""Runs a client's episodes on threads, a batch at a time."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from agl_ray.swarm.records import COUNTED, SwarmStopped

logger = logging.getLogger(__name__)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 15.0  # the pause before a retry doubles from one to the other


class PeriodicDrainThreadPoolExecutor:
    """A thread pool for episodes, which can wait for each batch of jobs before it starts the next.

    With `auto_retry`, a job that raises is run again until it works, the swarm stops, or the program ends. It is not
    run again if the server has counted its episode as the model's failure.
    """

    def __init__(
        self,
        workers: int = 100,
        max_parallel: int | None = None,
        auto_retry: bool = True,
        block_first_run: bool = False,
    ) -> None:
        self._workers, self._auto_retry, self._block_next = workers, auto_retry, block_first_run
        self._threads = ThreadPoolExecutor(max_parallel or workers, "episode")
        self._pending: list[Future[Any]] = []
        self._given_up = threading.Event()

    def __enter__(self) -> "PeriodicDrainThreadPoolExecutor":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self.shutdown(wait=kind is None)

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        future = self._threads.submit(self._run, fn, args, kwargs)
        if self._block_next:
            self._block_next = False
            wait([future])
        return future

    def submit_with_periodic_drain(
        self, fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Future[Any], list[Any]]:
        """After each `workers` jobs, first waits for them. Returns the new job, and what those returned."""
        results = []
        if len(self._pending) >= self._workers:
            drained, self._pending = self._pending, []
            for future in drained:
                if isinstance(error := future.exception(), SwarmStopped):
                    raise error
                if error is None:
                    results.append(future.result())
        self._pending.append(self.submit(fn, *args, **kwargs))
        return self._pending[-1], results

    def shutdown(self, wait: bool = True) -> None:
        """Without `wait`, jobs that have not begun are cancelled, and none is retried."""
        if not wait:
            self._given_up.set()
        self._threads.shutdown(wait, cancel_futures=not wait)

    def _run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pause = _FIRST_PAUSE_S
        while True:
            try:
                return fn(*args, **kwargs)
            except SwarmStopped:
                raise
            except Exception as error:
                again = self._auto_retry and COUNTED not in getattr(error, "__notes__", ())
                logger.exception("A job failed, and will be run again." if again else "A job failed.")
                if not again or self._given_up.wait(pause) or not threading.main_thread().is_alive():
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE_S)
