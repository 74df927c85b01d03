"""Fills a task into a command's arguments, and refuses commands that would run the task as code."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from agl_ray.types import InputError

INTERPRETER = re.compile(r"(ba|da|z|k|a|c|tc|fi)?sh|(python|perl|ruby|node|bun|php)[\d.]*|pwsh")
SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|m?js|ts|rb|pl)")
_PLACEHOLDER = re.compile(r"\{(task(?:\.[\w-]+)*|base_url|model)\}")
_TAKES_CODE = re.compile(rf"{INTERPRETER.pattern}|deno|[gm]?awk|sed|jq")
_ALL_IS_CODE = ("ssh", "watch", "parallel", "sqlite3")
_CODE_OPTION = re.compile(r"(-[a-zA-Z]{0,3}(c[a-zA-Z]{0,2}|[eES])|--?(?i:eval|exec|execute|command|split-string))\b")
_TAKES_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|-[WXIr]|--(require|import|rcfile|init-file)")
_INSIDE_A_CALL = re.compile(r"[\w$]\([^)]*\{task")
_MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's limit
_READ_THE_FILE = "read it from the file that AGL_TASK_FILE names"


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
    if INTERPRETER.fullmatch(Path(previous).name) and "/" in argument and not argument.startswith("-"):
        return True
    if any(_TAKES_CODE.fullmatch(Path(each).name) for each in command[:index]):
        is_value = bool(_TAKES_VALUE.fullmatch(previous) or _CODE_OPTION.match(previous))
    else:
        is_value = previous.startswith("-")
    return bool(SCRIPT.fullmatch(Path(argument).name)) and not is_value


def _starts_interpreter(command: Sequence[str], index: int) -> bool:
    """Whether it runs an interpreter. `solve.py --lang python` and the $0 of `sh -c CODE sh` only name one."""
    name, before = Path(command[index]).name, command[:index]
    if not INTERPRETER.fullmatch(name) or not before:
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
