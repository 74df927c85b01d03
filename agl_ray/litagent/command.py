"""An agent that is a command line, with a second command that computes its reward."""

import asyncio
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from subprocess import CompletedProcess
from typing import IO, Any

from agl_ray.config.secrets import secret_in
from agl_ray.litagent.agent import LitAgent
from agl_ray.litagent.arguments import INTERPRETER, SCRIPT, fill_in, refuse_task_as_code, select_fields, task_paths
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources
from agl_ray.types.errors import RewardError, ToolUnavailableError
from agl_ray.utils.processes import SUBREAPER
from agl_ray.utils.text import last_line

_SAFE_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|no_proxy|NO_PROXY|SSL_CERT_(FILE|DIR)|"
    r"PYTHONPATH|LD_LIBRARY_PATH|JAVA_HOME"
)
_NO_FIELDS = " If it reads the task from AGL_TASK_FILE, name the fields in command.fields."


class CommandAgent(LitAgent[Any]):
    """Runs `command` in a fresh folder, then `verifier` there, whose last line of output is the reward."""

    def __init__(
        self,
        command: Sequence[str],
        verifier: Sequence[str],
        *,
        files: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        fields: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.command, self.verifier = _checked_command("agent", command), _checked_command("command.verifier", verifier)
        self.files, self.env = Path(files).absolute() if files else None, dict(env or {})
        self._visible_fields = [*task_paths(self.command), *(f"task.{field}" for field in fields or ())]
        if self.files and not self.files.is_dir():
            raise InputError(f"command.files: {files} is not a folder. Name the one to copy for each rollout.")
        program, script, *_ = [*self.command, ""]
        runs_script = INTERPRETER.fullmatch(Path(program).name) and SCRIPT.fullmatch(script)
        is_locatable = self.files or Path(script).is_absolute()
        if runs_script and not (is_locatable and Path(self.files or "", script).is_file()):
            raise InputError(
                f"agent: there is no {script} beside the config or in command.files. Give its absolute path."
            )

    def task_checker(self) -> AbstractContextManager[Callable[[Any], None]]:
        return nullcontext(self._check_task)

    def _check_task(self, task: Any) -> None:
        """Raises ValueError if the task cannot be put into the commands' arguments."""
        select_fields(task, self._visible_fields)
        for command in (self.command, self.verifier):
            fill_in(command, {"task": task, "base_url": "", "model": ""})

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> float:
        llm = next(resource for resource in resources.values() if isinstance(resource, LLM))
        values = {"task": task, "base_url": llm.endpoint, "model": llm.model}
        with tempfile.TemporaryDirectory(prefix="agl-rollout-", ignore_cleanup_errors=True) as name:
            folder, task_file = Path(name, "work"), Path(name, "task.json")
            folder.mkdir()
            if self.files:
                shutil.copytree(self.files, folder, symlinks=True, dirs_exist_ok=True)
            visible = select_fields(task, self._visible_fields)
            task_file.write_text(json.dumps(visible))
            own = self.env | {"AGL_TASK_FILE": str(task_file), "PWD": str(folder)}
            safe = {name: value for name, value in _inherited_env().items() if _SAFE_VARIABLES.fullmatch(name)}
            ran = await run_command(fill_in(self.command, values), cwd=folder, env=safe | own | _llm_env(llm))
            _check_exit(ran, "The agent's command", "" if visible else _NO_FIELDS)
            with _unlisted_file(json.dumps(task)) as whole_task, _unlisted_file(ran.stdout) as output:
                env = _inherited_env() | own | {"AGL_TASK_FILE": whole_task, "AGL_OUTPUT_FILE": output}
                return _reward(await run_command(fill_in(self.verifier, values), cwd=folder, env=env))


@contextmanager
def _unlisted_file(text: str) -> Iterator[str]:
    """Yields the path of a temporary file. On Linux it is in no folder, so another rollout's agent cannot find it."""
    temporary: Any = tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile
    with temporary("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if sys.platform == "linux" else file.name


def _inherited_env() -> dict[str, str]:
    """This process's environment without the server's token, and with our `python` first on the PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {name: value for name, value in os.environ.items() if name != "AGL_TOKEN"} | {"PATH": path}


def _llm_env(llm: LLM) -> dict[str, str]:
    key = llm.api_key or "unused"
    ours = {"OPENAI_BASE_URL": llm.endpoint, "OPENAI_API_BASE": llm.endpoint, "OPENAI_API_KEY": key}
    ours |= {"ANTHROPIC_BASE_URL": llm.endpoint.removesuffix("/v1"), "ANTHROPIC_API_KEY": key}
    return ours | {"OPENAI_MODEL": llm.model, "ANTHROPIC_MODEL": llm.model}


def _checked_command(key: str, command: Sequence[str]) -> list[str]:
    if isinstance(command, str) or not command or not all(isinstance(argument, str) for argument in command):
        raise InputError(f"{key}: it must be a list of arguments, such as [python, solve.py].")
    if not shutil.which(command[0], path=_inherited_env()["PATH"]):
        fix = "Give each argument as an item of its own." if " " in command[0] else "Install it, or give its path."
        raise InputError(f"{key}: there is no program {command[0]!r} that can be run. {fix}")
    if secret := secret_in("\0".join(command)):
        raise InputError(
            f"{key}: it holds the value of {secret}, and every user of the machine can read a command line. "
            f"Pass it in command.env, as `{secret}: ${{oc.env:{secret}}}`."
        )
    refuse_task_as_code(key, command)
    return list(command)


def _check_exit(ran: CompletedProcess[str], name: str, hint: str = "") -> None:
    if ran.returncode:
        kind = ToolUnavailableError if ran.returncode == os.EX_TEMPFAIL else RuntimeError
        raise kind(f"{_tail(ran)}\n{name} exited with {ran.returncode}.{hint}")


def _reward(verdict: CompletedProcess[str]) -> float:
    _check_exit(verdict, "The verifier")
    try:
        reward = float(last_line(verdict.stdout))
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise RewardError(f"{_tail(verdict)}\nThe verifier's last line is no number. Print the reward last.")
    return reward


def _tail(ran: CompletedProcess[str]) -> str:
    return f"Its output ended:\n{ran.stdout[-1000:]}{ran.stderr[-3000:]}".rstrip()


async def run_command(
    command: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> CompletedProcess[str]:
    """Runs a command without a shell or input. Its child processes end when it exits, times out or is cancelled.

    Raises TimeoutError at the timeout. Of each output stream, the last MiB is returned.
    """
    arguments = [os.fspath(argument) for argument in command]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        subreaper = await asyncio.create_subprocess_exec(
            *(*SUBREAPER, *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            cwd=cwd,
            env=env,
            start_new_session=True,  # a signal to our group must not kill it before it has cleaned up
        )
        try:
            async with asyncio.timeout(timeout):
                code = await subreaper.wait()
        finally:
            assert subreaper.stdin
            subreaper.stdin.close()
            await subreaper.wait()
        return CompletedProcess(arguments, code, _text_of(stdout), _text_of(stderr))


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
