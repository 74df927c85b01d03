"""`run_command`: a program that cannot outlive its caller."""

import asyncio
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import IO

_KEEPER = Path(__file__).with_name("keeper.py")


async def run_command(
    command: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> CompletedProcess[str]:
    """Runs it without a shell or input. All that it started ends when it exits, times out or is cancelled.

    Raises TimeoutError at the timeout. Of each output stream, the last MiB is returned.
    """
    arguments = [os.fspath(part) for part in command]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        keeper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", str(_KEEPER), *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
            env=env,
            start_new_session=True,  # a signal to our group must not take it before it has cleaned up
        )
        try:
            async with asyncio.timeout(timeout):
                code = await keeper.wait()
        finally:
            assert keeper.stdin
            keeper.stdin.close()
            await keeper.wait()
        return CompletedProcess(arguments, code, _text_of(stdout), _text_of(stderr))


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
