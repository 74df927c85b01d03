"""A crew in a forked process, or on a thread."""

import asyncio
import multiprocessing
import os
import secrets
import signal
import threading
import time
import traceback
from contextlib import suppress

import psutil

from agl_ray.runner.crew import DIED, DONE, Crew
from agl_ray.store import LightningStore

_FORK = multiprocessing.get_context("fork")
_MAX_REPORT_BYTES = 16000  # less than a pipe holds, so that writing it never blocks


class ForkedRunner:
    """Forked, so that nothing of the agent has to be pickled or imported again. Without an id, it draws one."""

    def __init__(self, crew: Crew, store: LightningStore, worker_id: int | None) -> None:
        self._stop = _FORK.RawValue("b", 0)  # not an Event, whose lock a killed process could take with it
        self._reports, writer = _FORK.Pipe(duplex=False)
        self._ending: str | None = None
        self.worker_id = secrets.randbelow(10**9) if worker_id is None else worker_id
        parent = os.getpid()

        def main() -> None:
            signal.signal(signal.SIGINT, lambda *_: None)  # the parent decides when it stops
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)  # it was the parent's event loop's
            threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
            try:
                asyncio.run(crew.work(store, self.worker_id, self))
                report = DONE
            except Exception:
                report = traceback.format_exc()
            writer.send_bytes(report.encode(errors="replace")[-_MAX_REPORT_BYTES:])

        self._process = _FORK.Process(target=main, name="agl-runner")
        self._process.start()
        writer.close()

    def is_set(self) -> bool:
        return bool(self._stop.value)

    def ending(self) -> str | None:
        alive = self._process.is_alive()
        if self._ending is None and self._reports.poll():
            with suppress(EOFError):
                self._ending = self._reports.recv_bytes().decode(errors="replace")
        return self._ending or (None if alive else DIED)

    def ask_to_stop(self) -> None:
        self._stop.value = 1

    def end(self) -> None:
        if self._ending:
            self._process.join(1)  # it may be flushing its output
        if self._process.is_alive():
            kill_family(self._process.pid)
        self._process.join()
        self._reports.close()


def kill_family(pid: int | None) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                member.kill()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    kill_family(os.getpid())


class ThreadRunner:
    def __init__(self, crew: Crew, store: LightningStore, worker_id: int) -> None:
        self.worker_id = worker_id
        self._stop = threading.Event()
        self._ending: str | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(crew.work(store, worker_id, self._stop))
        self._thread = threading.Thread(target=self._run, name="agl-runner", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
            self._ending = DONE
        except BaseException:
            self._ending = traceback.format_exc()
        finally:
            self._loop.close()

    def ending(self) -> str | None:
        return self._ending

    def ask_to_stop(self) -> None:
        self._stop.set()

    def end(self) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(5)
