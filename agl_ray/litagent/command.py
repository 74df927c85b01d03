"""An agent that is a command line, with a second command that computes its reward.

The task is filled into their arguments, and a command that would run the task as code is refused.
"""

import asyncio
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise, takewhile
from pathlib import Path
from subprocess import CompletedProcess
from typing import IO, Any

from agl_ray.config.secrets import secret_in
from agl_ray.litagent.agent import LitAgent
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources
from agl_ray.types.errors import RewardError, ToolUnavailableError
from agl_ray.utils.logs import last_line
from agl_ray.utils.processes import SUBREAPER

_SAFE_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|no_proxy|NO_PROXY|SSL_CERT_(FILE|DIR)|"
    r"PYTHONPATH|LD_LIBRARY_PATH|JAVA_HOME"
)
_NO_FIELDS = " If it reads the task from AGL_TASK_FILE, name the fields in command.fields."
_READ_THE_FILE = "read it from the file that AGL_TASK_FILE names"
_PLACEHOLDER = re.compile(r"\{(task(?:\.[\w-]+)*|base_url|model)\}")
_MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's limit

# For telling whether an argument is data or code.
_INTERPRETER = re.compile(r"(ba|da|z|k|a|c|tc|fi)?sh|(python|perl|ruby|node|bun|php)[\d.]*|pwsh")
_SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|m?js|ts|rb|pl)")
_TAKES_CODE = re.compile(rf"{_INTERPRETER.pattern}|deno|[gm]?awk|sed|jq")
_ALL_IS_CODE = ("ssh", "watch", "parallel", "sqlite3")
_CODE_OPTION = re.compile(r"(-[a-zA-Z]{0,3}(c[a-zA-Z]{0,2}|[eES])|--?(?i:eval|exec|execute|command|split-string))\b")
_TAKES_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|-[WXIr]|--(require|import|rcfile|init-file)")
_INSIDE_A_CALL = re.compile(r"[\w$]\([^)]*\{task")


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
        runs_script = _INTERPRETER.fullmatch(Path(program).name) and _SCRIPT.fullmatch(script)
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


def refuse_task_as_code(key: str, command: Sequence[str]) -> None:
    for index, argument in enumerate(command):
        if task_paths([argument]) and not _is_text(argument, command[:index]):
            raise InputError(
                f"{key}: the task would be run as code in {argument!r}, after {command[index - 1]!r:.40}. Pass it to a "
                f"script of your own, as an argument after the script's name, or have the script {_READ_THE_FILE}."
            )


def _is_text(argument: str, before: Sequence[str]) -> bool:
    """Whether the program that gets `argument` treats it as data. Wrappers such as `env` make no difference."""
    script = next((index for index in range(len(before)) if _is_script(before, index)), len(before))
    if any(Path(each).name in _ALL_IS_CODE for each in before[:script]):
        return False
    interpreters = [index for index in range(len(before)) if _starts_interpreter([*before, argument], index)]
    first = interpreters[-1] if interpreters else 0
    if any(_is_script(before, index) for index in range(first, len(before))):
        return True
    if interpreters:
        return _follows_all_code(Path(before[first]).name, [*before[first + 1 :], argument])
    # A program that we do not know is judged by what surrounds the task.
    options = [*takewhile(lambda each: each.startswith("-"), reversed(before))]
    sets_variable = options == ["-e"] and re.match(r"[A-Z_]+=", argument)  # as for `docker run`
    if sets_variable or ("--" in options and "-c" not in options):
        options = []
    return not (any(map(_CODE_OPTION.match, [argument, *options])) or _INSIDE_A_CALL.search(argument))


def _is_script(command: Sequence[str], index: int) -> bool:
    """Whether this argument is a script that is run, and not the value of an option."""
    argument, previous = command[index], command[index - 1] if index else ""
    if _INTERPRETER.fullmatch(Path(previous).name) and "/" in argument and not argument.startswith("-"):
        return True
    if any(_TAKES_CODE.fullmatch(Path(each).name) for each in command[:index]):
        is_value = bool(_TAKES_VALUE.fullmatch(previous) or _CODE_OPTION.match(previous))
    else:
        is_value = previous.startswith("-")
    return bool(_SCRIPT.fullmatch(Path(argument).name)) and not is_value


def _starts_interpreter(command: Sequence[str], index: int) -> bool:
    """Whether it runs an interpreter. `solve.py --lang python` and the $0 of `sh -c CODE sh` only name one."""
    name, before = Path(command[index]).name, command[:index]
    if not _INTERPRETER.fullmatch(name) or not before:
        return bool(_TAKES_CODE.fullmatch(name))
    is_value = re.match(r"--\w", before[-1]) and any(_is_script(before, each) for each in range(index))
    is_dollar_zero = index >= 2 and re.fullmatch(r"-[a-z]*c", before[-2])
    has_options = any(re.match(r"[-+]\w", each) or _CODE_OPTION.match(each) for each in command[index + 1 :])
    return bool(has_options or not (is_value or is_dollar_zero))


def _follows_all_code(interpreter: str, arguments: Sequence[str]) -> bool:
    """Whether it is certain that the last argument comes after all the code."""
    stops_at_code = re.fullmatch(r"python[\d.]*|[a-z]*sh", interpreter) and interpreter not in ("fish", "pwsh")
    option = r"-[a-np-z]*c[a-np-z]*|-m" if stops_at_code else r"-\w*[eE]|--eval"
    for index, (previous, code) in enumerate(pairwise(arguments[:-1]), 2):
        if re.fullmatch(option, previous) and not code.startswith(("-", "+")):
            return bool(stops_at_code) or not any(each.startswith("-") for each in arguments[index:])
    return False


def task_paths(command: Iterable[str]) -> list[str]:
    """The task placeholders in a command, such as `task.question`."""
    return [name for argument in command for name in _PLACEHOLDER.findall(argument) if name.startswith("task")]


def select_fields(task: Any, paths: Sequence[str]) -> Any:
    """The task with only the fields in `paths`. A task that is a string has no fields, and is returned whole."""
    if "task" in paths or isinstance(task, str):
        return task
    selected: dict[str, Any] = {}
    for path in (path for path in paths if not any(path.startswith(f"{other}.") for other in paths)):
        *parents, field = path.split(".")[1:]
        node = selected
        for parent in parents:
            node = node.setdefault(parent, {})
        node[field] = _value_at(path, {"task": task})
    return selected


def fill_in(command: Sequence[str], values: dict[str, Any]) -> list[str]:
    """The command with `values` filled in. Raises ValueError for a task that cannot be an argument."""

    def text_of(placeholder: re.Match[str]) -> str:
        value = _value_at(placeholder[1], values)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    texts = [_PLACEHOLDER.sub(text_of, argument) for argument in command]
    for index, (argument, text) in enumerate(zip(command, texts, strict=True)):
        if "\0" in text or len(text.encode()) > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"{argument} would be over 128 KiB or hold a NUL, as no argument can; {_READ_THE_FILE}")
        if re.match(r"-[^\d.]", text) and not argument.startswith("-") and "--" not in command[:index]:
            fix = f"put `--` before it, or {_READ_THE_FILE}"
            raise ValueError(f"{argument} would begin with a dash and be taken for an option; {fix}")
    return texts


def _value_at(path: str, value: Any) -> Any:
    for name in path.split("."):
        if not (isinstance(value, dict) and name in value):
            fields = f"; there is {', '.join(value):.200}" if isinstance(value, dict) else ""
            raise ValueError(f"it has nothing to put in place of {{{path}}}{fields}")
        value = value[name]
    return value
