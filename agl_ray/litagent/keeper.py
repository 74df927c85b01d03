"""Runs a command, and ends all that it started once it exits or our standard input closes.

It is a program of its own, so that this holds even if the process that wanted the command is killed.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import BinaryIO

import psutil

_PR_SET_CHILD_SUBREAPER = 36
NOT_STARTED = 127  # as a shell has it
MAX_OUTPUT_BYTES = 2**20
_LAST_OUTPUT_S = 10  # a process that is none of ours may have been handed the pipe


def main(command: list[str]) -> int:
    with suppress(AttributeError):  # Linux: a daemon that leaves its parent becomes our child, not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}.", file=sys.stderr)
        return NOT_STARTED

    def end_when_unwanted() -> None:
        os.read(0, 1)
        process.kill()

    streams = (process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)
    readers = [threading.Thread(target=_pass_on_the_end, args=pair, daemon=True) for pair in streams]
    for reader in readers:
        reader.start()
    signal.signal(signal.SIGTERM, lambda *_: process.kill())
    threading.Thread(target=end_when_unwanted, daemon=True).start()
    code = process.wait()
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=1)
    for reader in readers:
        reader.join(_LAST_OUTPUT_S)
    return code if code >= 0 else 128 - code


def _pass_on_the_end(source: BinaryIO, target: BinaryIO) -> None:
    """Only the end is kept, so a command that prints for ever fills neither disk nor memory."""
    kept, left_out = bytearray(), 0
    while chunk := os.read(source.fileno(), 2**16):
        kept += chunk
        left_out += (surplus := max(0, len(kept) - MAX_OUTPUT_BYTES))
        del kept[:surplus]
    target.write(b"[%d bytes left out]\n" % left_out * bool(left_out) + kept)
    target.flush()


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
