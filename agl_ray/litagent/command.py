"""An agent that is a command line, scored by another."""

import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from agl_ray.litagent.agent import LitAgent
from agl_ray.litagent.processes import run_command
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources
from agl_ray.types.errors import RewardError, ToolUnavailableError

_PLACEHOLDER = re.compile(r"\{(task(?:\.[\w-]+)*|base_url|model)\}")
_INTERPRETER = re.compile(r"(ba|da|z|k|a|c|tc|fi)?sh|(python|perl|ruby|node|bun|php)[\d.]*|pwsh")
_TAKES_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|-[WXI]|--(require|import|rcfile|init-file)")
_SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|m?js|ts|rb|pl)")
_MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's
_READ_THE_FILE = "read the task from the file that AGL_TASK_FILE names"


class CommandAgent(LitAgent[Any]):
    """Runs `command` in a fresh folder, then `verifier` there, whose last line of output is the reward."""

    def __init__(
        self,
        command: Sequence[str],
        verifier: Sequence[str],
        *,
        files: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.command, self.verifier = _checked("agent", command), _checked("command.verifier", verifier)
        self.files, self.env = files and Path(files).absolute(), dict(env or {})
        if self.files and not Path(self.files).is_dir():
            raise InputError(f"command.files: {files} is not a folder. Name the one to copy for each rollout.")
        program, script, *_ = [*self.command, ""]
        runs_script = _INTERPRETER.fullmatch(Path(program).name) and _SCRIPT.fullmatch(script)
        if runs_script and not (
            (self.files or Path(script).is_absolute()) and Path(self.files or "", script).is_file()
        ):
            raise InputError(f"agent: there is no {script} beside the config or in command.files. Give its path.")

    def task_checker(self) -> AbstractContextManager[Callable[[Any], None]]:
        return nullcontext(self._check_task)

    def _check_task(self, task: Any) -> None:
        """Raises ValueError if it cannot be put into the arguments."""
        for command in (self.command, self.verifier):
            _filled(command, {"task": task, "base_url": "", "model": ""})

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> float:
        llm = next(resource for resource in resources.values() if isinstance(resource, LLM))
        values = {"task": task, "base_url": llm.endpoint, "model": llm.model}
        with tempfile.TemporaryDirectory(prefix="agl-rollout-", ignore_cleanup_errors=True) as name:
            folder, task_file, output_file = (Path(name, part) for part in ("work", "task.json", "output.txt"))
            folder.mkdir()
            if self.files:
                shutil.copytree(self.files, folder, symlinks=True, dirs_exist_ok=True)
            env = _inherited() | self.env | {"AGL_TASK_FILE": str(task_file), "PWD": str(folder)}
            task_file.write_text(json.dumps(task))
            ran = await run_command(_filled(self.command, values), cwd=folder, env=_pointed_at(llm, env))
            _check_exit(ran, "The agent's command")
            for file, text in ((task_file, json.dumps(task)), (output_file, ran.stdout)):
                file.unlink(missing_ok=True)  # the agent could have changed it
                file.write_text(text, encoding="utf-8")
            env["AGL_OUTPUT_FILE"] = str(output_file)
            return _reward(await run_command(_filled(self.verifier, values), cwd=folder, env=env))


def _inherited() -> dict[str, str]:
    """`python` is ours, as in an activated environment. The server's token stays here."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {name: value for name, value in os.environ.items() if name != "AGL_TOKEN"} | {"PATH": path}


def _pointed_at(llm: LLM, env: dict[str, str]) -> dict[str, str]:
    key = llm.api_key or "unused"
    ours = {"OPENAI_BASE_URL": llm.endpoint, "OPENAI_API_BASE": llm.endpoint, "OPENAI_API_KEY": key}
    ours |= {"ANTHROPIC_BASE_URL": llm.endpoint.removesuffix("/v1"), "ANTHROPIC_API_KEY": key}
    ours |= {"OPENAI_MODEL": llm.model, "ANTHROPIC_MODEL": llm.model}
    return {name: value for name, value in env.items() if name != "ANTHROPIC_AUTH_TOKEN"} | ours


def _checked(key: str, command: Sequence[str]) -> list[str]:
    if isinstance(command, str) or not command or not all(isinstance(part, str) for part in command):
        raise InputError(f"{key}: it must be a list of arguments, such as [python, solve.py].")
    if not shutil.which(command[0], path=_inherited()["PATH"]):
        cure = "Give each argument as an item of its own." if " " in command[0] else "Install it, or give its path."
        raise InputError(f"{key}: there is no program {command[0]!r} that can be run. {cure}")
    interpreted = False  # up to an interpreter's first operand, which is its code or its script
    joins_code = any(re.fullmatch(r"(perl|ruby)[\d.]*", Path(part).name) for part in command)  # of every -e
    for previous, part in pairwise(["", *command]):
        is_code = interpreted or (joins_code and re.fullmatch(r"-\w*[eE]", previous))
        if is_code and "{task" in "".join(match[0] for match in _PLACEHOLDER.finditer(part)):
            raise InputError(
                f"{key}: the task would be run as code in {part!r}. Pass it after the script, or {_READ_THE_FILE}."
            )
        is_option = part.startswith(("-", "+")) or bool(_TAKES_VALUE.fullmatch(previous))
        names_one = _INTERPRETER.fullmatch(Path(part).name) and not re.match(r"--\w", previous)  # not `--lang python`
        interpreted = (interpreted and is_option) or bool(names_one)
    return list(command)


def _filled(command: list[str], values: dict[str, Any]) -> list[str]:
    def text_of(placeholder: re.Match[str]) -> str:
        value: Any = values
        for name in placeholder[1].split("."):
            if not (isinstance(value, dict) and name in value):
                fields = f"; there is {', '.join(value):.200}" if isinstance(value, dict) else ""
                raise ValueError(f"it has nothing to put in place of {placeholder[0]}{fields}")
            value = value[name]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    filled = [_PLACEHOLDER.sub(text_of, part) for part in command]
    for place, (part, text) in enumerate(zip(command, filled, strict=True)):
        if "\0" in text or len(text.encode()) > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"{part} would be over 128 KiB or hold a NUL, as no argument can; {_READ_THE_FILE}")
        if re.match(r"-[^\d.]", text) and not part.startswith("-") and "--" not in command[:place]:
            raise ValueError(
                f"{part} would begin with a dash and be taken for an option; put `--` before it, or {_READ_THE_FILE}"
            )
    return filled


def _check_exit(ran: CompletedProcess[str], name: str) -> None:
    if ran.returncode:
        kind = ToolUnavailableError if ran.returncode == os.EX_TEMPFAIL else RuntimeError
        raise kind(f"{_tail(ran)}\n{name} exited with {ran.returncode}.")


def _reward(verdict: CompletedProcess[str]) -> float:
    _check_exit(verdict, "The verifier")
    try:
        reward = float(verdict.stdout.strip().rpartition("\n")[2])
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise RewardError(f"{_tail(verdict)}\nThe verifier's last line is no number. Print the reward last.")
    return reward


def _tail(ran: CompletedProcess[str]) -> str:
    return f"Its output ended:\n{ran.stdout[-1000:]}{ran.stderr[-3000:]}".rstrip()
