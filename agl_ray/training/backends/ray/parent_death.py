"""A wrapper that becomes one of Ray's processes, which then ignores Ctrl-C and dies with its parent. For Linux.

Ray arranges both in a `preexec_fn`, which makes Python fork and so run gRPC's fork handlers. In a process that has used
gRPC, as in an earlier run, those now and then abort the child (grpc/grpc#43055). Starting this program needs no fork.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(parent: int, command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() == parent:  # or it has died already
        os.execvp(command[0], command)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
