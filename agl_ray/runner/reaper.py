"""Ends all that a worker's agents have started once the worker has gone, however it went. For Linux.

A process can leave its parent, its session and its environment, but it keeps its resource limits. So a worker marks
its descendants with a random value of a limit that Linux no longer enforces, and this program, run beside the worker,
looks for that value.
"""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_S = 0.1


def reap_after_this_process() -> None:
    if sys.platform != "linux":
        return
    me = psutil.Process()
    mark, hard_limit = 2**61 + secrets.randbits(60), me.rlimit(psutil.RLIMIT_LOCKS)[1]
    if hard_limit == psutil.RLIM_INFINITY:
        command = [sys.executable, "-P", __file__, str(me.pid), str(mark)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True, check=True)
        me.rlimit(psutil.RLIMIT_LOCKS, (mark, hard_limit))


def main(worker: psutil.Process, mark: int) -> None:
    with suppress(psutil.NoSuchProcess):
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    while _kill_marked(mark):  # again, since one may have forked meanwhile
        time.sleep(_POLL_S)


def _kill_marked(mark: int) -> int:
    killed = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.rlimit(psutil.RLIMIT_LOCKS)[0] == mark and process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                killed += 1
    return killed


if __name__ == "__main__":
    watched = psutil.Process(int(sys.argv[1]))
    if os.fork() == 0:  # no child of the worker, or whoever ends the worker's family would end it too
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        main(watched, int(sys.argv[2]))
