"""A command's arguments: where a task may stand in them, and putting it there as text."""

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
_MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's
_READ_THE_FILE = "read it from the file that AGL_TASK_FILE names"


def refuse_task_as_code(key: str, command: Sequence[str]) -> None:
    for place, part in enumerate(command):
        if task_paths([part]) and not _is_text(part, command[:place]):
            raise InputError(
                f"{key}: the task would be run as code in {part!r}, after {command[place - 1]!r:.40}. Pass it to a "
                f"script of your own, as an argument after the script's name, or have the script {_READ_THE_FILE}."
            )


def _is_text(part: str, before: Sequence[str]) -> bool:
    """Whether an argument is only text to the program that gets it. Whatever wraps that program makes no difference."""
    script = next((place for place in range(len(before)) if _is_script(before, place)), len(before))
    if any(Path(each).name in _ALL_IS_CODE for each in before[:script]):
        return False
    interpreters = [place for place in range(len(before)) if _starts_interpreter([*before, part], place)]
    first = interpreters[-1] if interpreters else 0
    if any(_is_script(before, place) for place in range(first, len(before))):
        return True
    if interpreters:
        return _has_its_code(Path(before[first]).name, [*before[first + 1 :], part])
    # A program that we do not know is judged by what surrounds the task.
    options = [*takewhile(lambda each: each.startswith("-"), reversed(before))]
    sets_variable = options == ["-e"] and re.match(r"[A-Z_]+=", part)  # as for `docker run`
    if sets_variable or ("--" in options and "-c" not in options):
        options = []
    return not (any(map(_CODE_OPTION.match, [part, *options])) or _INSIDE_A_CALL.search(part))


def _is_script(command: Sequence[str], place: int) -> bool:
    """One that is run, and no option's value."""
    part, previous = command[place], command[place - 1] if place else ""
    if INTERPRETER.fullmatch(Path(previous).name) and "/" in part and not part.startswith("-"):
        return True
    is_interpreted = any(_TAKES_CODE.fullmatch(Path(each).name) for each in command[:place])
    is_value = (
        _TAKES_VALUE.fullmatch(previous) or _CODE_OPTION.match(previous) if is_interpreted else previous[:1] == "-"
    )
    return bool(SCRIPT.fullmatch(Path(part).name)) and not is_value


def _starts_interpreter(command: Sequence[str], place: int) -> bool:
    """Not if it is only named, as in `solve.py --lang python`, or as the $0 of `sh -c CODE sh`."""
    name, before = Path(command[place]).name, command[:place]
    if not INTERPRETER.fullmatch(name) or not before:
        return bool(_TAKES_CODE.fullmatch(name))
    is_value = re.match(r"--\w", before[-1]) and any(_is_script(before, each) for each in range(place))
    is_dollar_zero = place >= 2 and re.fullmatch(r"-[a-z]*c", before[-2])
    has_options = any(re.match(r"[-+]\w", each) or _CODE_OPTION.match(each) for each in command[place + 1 :])
    return bool(has_options or not (is_value or is_dollar_zero))


def _has_its_code(interpreter: str, arguments: Sequence[str]) -> bool:
    """Whether it is certain that the last argument comes after all the code."""
    stops_at_code = re.fullmatch(r"python[\d.]*|[a-z]*sh", interpreter) and interpreter not in ("fish", "pwsh")
    option = r"-[a-np-z]*c[a-np-z]*|-m" if stops_at_code else r"-\w*[eE]|--eval"
    for place, (previous, code) in enumerate(pairwise(arguments[:-1]), 2):
        if re.fullmatch(option, previous) and not code.startswith(("-", "+")):
            return bool(stops_at_code) or not any(each.startswith("-") for each in arguments[place:])
    return False


def task_paths(command: Iterable[str]) -> list[str]:
    """Such as `task.question`, for each placeholder of the task."""
    return [name for part in command for name in _PLACEHOLDER.findall(part) if name.startswith("task")]


def parts_of(task: Any, paths: Sequence[str]) -> Any:
    """The task with only the named fields. One that is a text has none to hide."""
    if "task" in paths or isinstance(task, str):
        return task
    shown: dict[str, Any] = {}
    for path in (path for path in paths if not any(path.startswith(f"{other}.") for other in paths)):
        *parents, field = path.split(".")[1:]
        place = shown
        for parent in parents:
            place = place.setdefault(parent, {})
        place[field] = _value_at(path, {"task": task})
    return shown


def filled(command: Sequence[str], values: dict[str, Any]) -> list[str]:
    """Raises ValueError for a task that cannot be an argument."""

    def text_of(placeholder: re.Match[str]) -> str:
        value = _value_at(placeholder[1], values)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    texts = [_PLACEHOLDER.sub(text_of, part) for part in command]
    for place, (part, text) in enumerate(zip(command, texts, strict=True)):
        if "\0" in text or len(text.encode()) > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"{part} would be over 128 KiB or hold a NUL, as no argument can; {_READ_THE_FILE}")
        if re.match(r"-[^\d.]", text) and not part.startswith("-") and "--" not in command[:place]:
            raise ValueError(
                f"{part} would begin with a dash and be taken for an option; put `--` before it, or {_READ_THE_FILE}"
            )
    return texts


def _value_at(path: str, value: Any) -> Any:
    for name in path.split("."):
        if not (isinstance(value, dict) and name in value):
            fields = f"; there is {', '.join(value):.200}" if isinstance(value, dict) else ""
            raise ValueError(f"it has nothing to put in place of {{{path}}}{fields}")
        value = value[name]
    return value
