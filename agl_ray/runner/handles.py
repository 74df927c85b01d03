"""Workers in a process of their own, or on a thread."""

import asyncio
import logging
import multiprocessing
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from agl_ray.runner.pool import DIED, DONE, RunnerBundle
from agl_ray.store import LightningStore
from agl_ray.utils.processes import kill_tree, reap_after_this_process

SILENCE_S = 60.0  # as long as a lease: a process that holds the GIL for longer has lost its attempts anyway
_BEAT_S = 0.5
_MAX_REPORT_BYTES = 16000  # less than a pipe holds, so that writing it never blocks


class _Flag:
    """Shared between processes. It is no Event, whose lock a killed process could take with it."""

    def __init__(self) -> None:
        self.shared = multiprocessing.RawValue("b", 0)

    def is_set(self) -> bool:
        return bool(self.shared.value)


class ForkedWorker:
    """A forked process, so nothing of the agent is pickled or imported again. Without an id, it draws one."""

    _context: Any = multiprocessing.get_context("fork")

    def __init__(self, work: RunnerBundle, store: LightningStore, worker_id: int | None) -> None:
        self._stop, self._beat = _Flag(), _Flag()
        self._reports, writer = self._context.Pipe(duplex=False)
        self._ending: str | None = None
        self._silent_s, self._looked_at = 0.0, time.monotonic()
        self.worker_id = secrets.randbelow(10**9) if worker_id is None else worker_id
        arguments = work, store, self.worker_id, self._stop, self._beat, writer, os.getpid()
        self._process = self._context.Process(target=self._main, args=arguments, name="agl-runner")
        self._process.start()
        writer.close()

    @classmethod
    def _main(
        cls,
        work: RunnerBundle,
        store: LightningStore,
        worker_id: int,
        stop: _Flag,
        beat: _Flag,
        reports: Any,
        parent: int,
    ) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # the parent decides when it stops
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)  # it was the parent's event loop's
        threading.Thread(target=_beat_until_orphaned, args=(beat, parent), daemon=True).start()
        try:
            reap_after_this_process()
            asyncio.run(work(store, worker_id, stop))
            report = DONE
        except Exception:
            report = traceback.format_exc()
        reports.send_bytes(report.encode(errors="replace")[-_MAX_REPORT_BYTES:])

    def ending(self) -> str | None:
        alive = self._process.is_alive() and not self._has_hung()
        if self._ending is None and self._reports.poll():
            with suppress(EOFError):
                self._ending = self._reports.recv_bytes().decode(errors="replace")
        return self._ending or (None if alive else DIED)

    def _has_hung(self) -> bool:
        now = time.monotonic()
        watched_s = min(now - self._looked_at, 1.0)  # after Ctrl-Z, both have stood still
        self._silent_s = 0 if self._beat.is_set() else self._silent_s + watched_s
        self._beat.shared.value, self._looked_at = 0, now
        return self._silent_s > SILENCE_S

    def ask_to_stop(self) -> None:
        self._stop.shared.value = 1

    def end(self) -> None:
        if self._ending:
            self._process.join(1)  # it may be flushing its output
        if self._process.is_alive():
            kill_tree(self._process.pid)
        self._process.join()
        self._reports.close()


class SpawnedWorker(ForkedWorker):
    """A fresh process, for a parent that samples too: torch does not work in a fork of a process that has used it."""

    _context = multiprocessing.get_context("spawn")

    @classmethod
    def _main(cls, *arguments: Any) -> None:
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 (for a breakpoint in the agent)
        os.dup2(2, 1)  # standard output is for the report
        sys.stdout = sys.stderr
        logging.getLogger("agl_ray.runner").setLevel(logging.ERROR)  # the report has each failure, once
        super()._main(*arguments)


def _beat_until_orphaned(beat: _Flag, parent: int) -> None:
    while os.getppid() == parent:
        beat.shared.value = 1
        time.sleep(_BEAT_S)
    kill_tree(os.getpid())


class ThreadWorker:
    """A thread of this process, with an event loop of its own."""

    def __init__(self, work: RunnerBundle, store: LightningStore, worker_id: int) -> None:
        self.worker_id = worker_id
        self._stop = threading.Event()
        self._ending: str | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(work(store, worker_id, self._stop))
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
