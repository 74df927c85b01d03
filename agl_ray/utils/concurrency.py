"""Threads and event loops: running coroutines from blocking code, and batching requests."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
TRACE: ContextVar[Any] = ContextVar("agl_trace")  # the tracer sets it to the running attempt's trace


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
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agl-background", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop_of(os.getpid()))


def settle(future: asyncio.Future[Any], outcome: Any) -> None:
    """Raises `outcome` in the caller if it is an exception. One that has gone, or has its answer, is left alone."""
    if not future.done():
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)


@contextmanager
def untraced() -> Iterator[None]:
    """For a server or an algorithm that shares a process with agents."""
    token = TRACE.set(None)
    try:
        yield
    finally:
        TRACE.reset(token)
