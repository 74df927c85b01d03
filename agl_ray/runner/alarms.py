"""Gives each thread an alarm of its own, so that agents can use `signal.alarm` as if they had the main thread.

Python lets only the main thread handle a signal, and a process has one alarm. Agents run on other threads, many at
once, and the main thread of a Ray actor is not ours to use. So four functions of `signal` are replaced. They differ
from the originals only off the main thread, and only for SIGALRM.
"""

import asyncio
import ctypes
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from agl_ray.runner.math_process import move_math_verify_to_process

logger = logging.getLogger(__name__)
_real_signal, _real_getsignal = signal.signal, signal.getsignal
_real_alarm, _real_setitimer = signal.alarm, signal.setitimer
_SHORTEST_WAIT_S = 0.005


@dataclass
class _AlarmState:
    """What a process has once, and here each thread or asyncio task has."""

    handler: Any = None
    alarm: "_Alarm | None" = None


_states: WeakKeyDictionary[object, _AlarmState] = WeakKeyDictionary()


def allow_alarms_in_threads() -> None:
    """For the rest of the process's life. Calling it again changes nothing."""
    for name, function in (
        ("signal", _signal),
        ("getsignal", _getsignal),
        ("alarm", _alarm),
        ("setitimer", _setitimer),
    ):
        setattr(signal, name, function)
    move_math_verify_to_process()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _own_state() -> _AlarmState:
    return _states.setdefault(_current_task() or threading.current_thread(), _AlarmState())


def _signal(signalnum: int, handler: Any) -> Any:
    if signalnum != signal.SIGALRM or _on_main_thread():
        return _real_signal(signalnum, handler)
    move_math_verify_to_process()  # the agent may have imported it only now
    own = _own_state()
    previous, own.handler = _getsignal(signalnum), handler
    if own.alarm:
        own.alarm.handler = handler
    return previous


def _getsignal(signalnum: int) -> Any:
    if signalnum != signal.SIGALRM or _on_main_thread() or (handler := _own_state().handler) is None:
        return _real_getsignal(signalnum)
    return handler


def _alarm(seconds: int) -> int:
    if _on_main_thread():
        return _real_alarm(seconds)
    return math.ceil(_setitimer(signal.ITIMER_REAL, seconds)[0])


def _setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
    if which != signal.ITIMER_REAL or _on_main_thread():
        return _real_setitimer(which, seconds, interval)
    if interval:
        raise ValueError("signal.setitimer: an alarm cannot repeat in an agent's thread. Leave out the interval.")
    own = _own_state()
    left = own.alarm.cancel() if own.alarm else 0.0
    own.alarm = _Alarm(seconds, _getsignal(signal.SIGALRM)) if seconds else None
    return left, 0.0


class _Alarm:
    """Calls a handler when the time is up, and raises its exception in the thread that set the alarm."""

    def __init__(self, seconds: float, handler: Any) -> None:
        self.handler = handler
        self._seconds, self._elapsed = seconds, _stopwatch()
        self._thread, self._task = threading.current_thread(), _current_task()
        self._job = self._task or _current_pool_job()
        self._cancelled = threading.Event()
        self._lock = threading.Lock()  # so that nothing is raised once `cancel` has returned
        threading.Thread(target=self._wait_and_ring, name="agl-alarm", daemon=True).start()

    def cancel(self) -> float:
        """The seconds that were left."""
        with self._lock:
            self._cancelled.set()
        return max(0.0, self._seconds - self._elapsed())

    def _wait_and_ring(self) -> None:
        while (left := self._seconds - self._elapsed()) > 0:
            if self._cancelled.wait(max(left, _SHORTEST_WAIT_S)) or not self._thread.is_alive():
                return
        if not self._is_wanted() or self.handler == signal.SIG_IGN:
            return
        try:
            if not callable(self.handler):  # a real alarm would end the process, with all its rollouts
                raise TimeoutError("An alarm rang, and SIGALRM has no handler.")
            self.handler(signal.SIGALRM, sys._current_frames().get(self._thread.ident or 0))
        except BaseException as error:
            with self._lock:
                if self._is_wanted():
                    self._interrupt(error)

    def _is_wanted(self) -> bool:
        """An alarm ends with the job that set it, since the thread may have gone on to another rollout's work."""
        return not self._cancelled.is_set() and self._thread.is_alive() and not (self._job and self._job.done())

    def _interrupt(self, error: BaseException) -> None:
        if self._task and asyncio.current_task(self._task.get_loop()) is not self._task:
            # The thread is running the event loop or another rollout, and neither must get the error.
            logger.warning("An alarm rang during an await, so its task is cancelled. Use asyncio.timeout there.")
            self._task.get_loop().call_soon_threadsafe(self._task.cancel, f"An alarm rang: {error!r}")
            return
        # Python takes only a class, and makes the exception by calling it. This one gives the handler's own.
        carrier = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(carrier))


def _current_task() -> asyncio.Task[Any] | None:
    with suppress(RuntimeError):  # this thread runs no event loop
        return asyncio.current_task()
    return None


def _current_pool_job() -> Future[Any] | None:
    """The job that this thread runs for a `ThreadPoolExecutor`, as under `asyncio.to_thread`. Only the stack tells."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "_WorkItem.run":
            return getattr(frame.f_locals.get("self"), "future", None)
    return None


def _stopwatch() -> Callable[[], float]:
    """Seconds from now, less those in which other threads compute. So a busy worker's alarms do not ring early."""
    began = time.monotonic()
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS
        return lambda: time.monotonic() - began
    clock = time.pthread_getcpuclockid(threading.get_ident())
    own_before, all_before = time.clock_gettime(clock), time.process_time()

    def elapsed() -> float:
        try:
            own = time.clock_gettime(clock) - own_before
        except OSError:  # the thread has ended
            return 0.0
        others = time.process_time() - all_before - own
        return max(own, time.monotonic() - began - others)

    return elapsed
