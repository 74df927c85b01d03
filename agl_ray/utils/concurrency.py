"""Threads and event loops: running coroutines from blocking code, and batching requests."""

import asyncio
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")
TRACE: ContextVar[Any] = ContextVar("agl_trace")  # the tracer sets it to the running attempt's trace
_BATCH_BYTES = 2**20
_BATCH_REQUESTS = 256


def run_coroutine(coroutine: Coroutine[Any, Any, T], stop: Callable[[], bool] | None = None) -> T:
    """Like `asyncio.run`, but on a thread of its own: it works in a notebook, and an interrupt arrives at once."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="agl-loop", daemon=True)
    thread.start()
    try:
        work = asyncio.run_coroutine_threadsafe(coroutine, loop)
        while stop and not wait([work], 0.1).done:
            if stop():
                raise asyncio.CancelledError
        return work.result()
    finally:
        asyncio.run_coroutine_threadsafe(_cancel_others(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_default_executor()  # or a write could go on after the run has ended


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:  # by pid, since a fork does not inherit the thread
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agl-background", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop(os.getpid()))


def on_own_thread(name: str, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """For code that may never return. Unlike with `asyncio.to_thread`, nothing waits for it once this is cancelled."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=run, name=name, daemon=True).start()
    return asyncio.wrap_future(result)


def settle(future: asyncio.Future[Any] | Future[Any], result: Any) -> None:
    """Gives a waiting caller its result, or raises it there if it is an exception. The caller may have gone."""
    with suppress(asyncio.InvalidStateError, InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)


@contextmanager
def untraced() -> Iterator[None]:
    """Keeps a server or an algorithm out of the traces of the agents that share its process."""
    token = TRACE.set(None)
    try:
        yield
    finally:
        TRACE.reset(token)


class RequestBatcher(Generic[T]):
    """Collects the requests that arrive while a batch is in flight, so that they travel together in the next.

    A message costs far more than most of the requests in it. Whoever gets True from `add` becomes the sender, and calls
    `next_batch` until it is empty.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[bytes, T]] = deque()
        self._changed = threading.Condition()
        self._has_sender = False

    def add(self, body: bytes, answer: T) -> bool:
        with self._changed:
            self._waiting.append((body, answer))
            self._changed.notify()
            needs_sender, self._has_sender = not self._has_sender, True
            return needs_sender

    def next_batch(self, wait_s: float = 0, on_empty: Callable[[], None] = lambda: None) -> list[tuple[bytes, T]]:
        """`on_empty` runs before anyone else can become the sender."""
        with self._changed:
            if wait_s and not self._waiting:
                self._changed.wait(wait_s)
            batch: list[tuple[bytes, T]] = []
            size = 0
            while self._waiting and len(batch) < _BATCH_REQUESTS:
                size += len(self._waiting[0][0])
                if batch and size > _BATCH_BYTES:
                    break
                batch.append(self._waiting.popleft())
            if not batch:
                self._has_sender = False
                on_empty()
            return batch

    def take_all(self) -> list[tuple[bytes, T]]:
        with self._changed:
            waiting, self._waiting = list(self._waiting), deque()
            return waiting

    def wake_sender(self) -> None:
        with self._changed:
            self._changed.notify()
