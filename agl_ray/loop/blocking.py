"""Runs the loop's coroutines from code that blocks."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

T = TypeVar("T")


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
