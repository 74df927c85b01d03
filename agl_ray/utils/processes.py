"""Ends trees of processes. It is also a program, so that it can clean up after its caller has been killed.

`subreaper COMMAND...` runs a command, and ends all that it started once it exits or our standard input closes.
`reaper PID MARK` waits for a worker to go, and ends all that the worker's agents started. For Linux.
"""

import ctypes
import os
import secrets
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import psutil

SUBREAPER = (sys.executable, "-P", __file__, "subreaper")
NOT_STARTED = 127  # a shell's exit code for a command that it cannot find
MAX_OUTPUT_BYTES = 2**20
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_LAST_OUTPUT_S = 10  # how long to wait for the end of the output: an unrelated process may hold the pipe open
_POLL_S = 0.1


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """The processes and all their descendants, with each process after its own descendants."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += process.children(recursive=True)
        found.append(process)
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def kill_tree(pid: int | None) -> None:
    with suppress(psutil.Error):
        kill_all(with_descendants([psutil.Process(pid)]))


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Meanwhile, on Linux, a descendant that loses its parent becomes a child of this process, and not of init."""
    prctl, before = getattr(ctypes.CDLL(None), "prctl", lambda *_: None), ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def reap_after_this_process() -> None:
    """Starts the reaper beside this process.

    A process can leave its parent, its session and its environment, but it keeps its resource limits. So this marks
    its descendants with a random value of a limit that Linux no longer enforces, and the reaper looks for that value.
    """
    if sys.platform != "linux":
        return
    me = psutil.Process()
    mark, hard_limit = 2**61 + secrets.randbits(60), me.rlimit(psutil.RLIMIT_LOCKS)[1]
    if hard_limit == psutil.RLIM_INFINITY:
        command = [sys.executable, "-P", __file__, "reaper", str(me.pid), str(mark)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True, check=True)
        me.rlimit(psutil.RLIMIT_LOCKS, (mark, hard_limit))


def _reaper(worker: psutil.Process, mark: int) -> int:
    if os.fork():  # it must be no child of the worker, or whoever ends the worker's tree would end it too
        return 0
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    with suppress(OSError, AttributeError):  # an older kernel or Python has no such descriptor, and is polled below
        select.select([os.pidfd_open(worker.pid)], [], [])
    with suppress(psutil.NoSuchProcess):
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    while marked := [process for process in psutil.process_iter() if _has_mark(process, mark)]:
        kill_all(marked)
        time.sleep(_POLL_S)  # and look again, since one may have forked meanwhile
    return 0


def _has_mark(process: psutil.Process, mark: int) -> bool:
    with suppress(psutil.Error):
        return process.rlimit(psutil.RLIMIT_LOCKS)[0] == mark and process.status() != psutil.STATUS_ZOMBIE
    return False


@adopting_orphans()  # such as a daemon
def _subreaper(command: list[str]) -> int:
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}.", file=sys.stderr)
        return NOT_STARTED

    def kill_when_stdin_closes() -> None:
        os.read(0, 1)
        process.kill()

    streams = (process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)
    readers = [threading.Thread(target=_copy_tail, args=pair, daemon=True) for pair in streams]
    for reader in readers:
        reader.start()
    signal.signal(signal.SIGTERM, lambda *_: process.kill())
    threading.Thread(target=kill_when_stdin_closes, daemon=True).start()
    code = process.wait()
    while children := psutil.Process().children(recursive=True):
        kill_all(children)
        psutil.wait_procs(children, timeout=1)
    for reader in readers:
        reader.join(_LAST_OUTPUT_S)
    return code if code >= 0 else 128 - code


def _copy_tail(source: BinaryIO, target: BinaryIO) -> None:
    """Only the end is kept, so a command that prints for ever fills neither disk nor memory."""
    kept, left_out = bytearray(), 0
    while chunk := os.read(source.fileno(), 2**16):
        kept += chunk
        surplus = max(0, len(kept) - MAX_OUTPUT_BYTES)
        left_out += surplus
        del kept[:surplus]
    if left_out:
        target.write(b"[%d bytes left out]\n" % left_out)
    target.write(kept)
    target.flush()


if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    if program == "reaper":
        os._exit(_reaper(psutil.Process(int(arguments[0])), int(arguments[1])))
    os._exit(_subreaper(arguments))
