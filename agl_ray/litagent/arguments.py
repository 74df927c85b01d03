"""A command's arguments: where a task may stand in them, and putting it there as text."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from agl_ray.types import InputError

INTERPRETER = re.compile(r"(ba|da|z|k|a|c|tc|fi)?sh|(python|perl|ruby|node|bun|php)[\d.]*|pwsh")
SCRIPT = re.compile(r"[\w./][\w./-]*\.(py|sh|m?js|ts|rb|pl)")
_PLACEHOLDER = re.compile(r"\{(task(?:\.[\w-]+)*|base_url|model)\}")
_CODE_COMES_FIRST = re.compile(rf"{INTERPRETER.pattern}|[gm]?awk|sed|jq")
_ALL_IS_CODE = ("ssh", "watch", "parallel", "sqlite3")
_CODE_OPTION = re.compile(r"(-[a-zA-Z]{0,3}(c[a-zA-Z]{0,2}|[eES])|--?(?i:eval|exec|execute|command|split-string))\b")
_TAKES_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|-[WXI]|--(require|import|rcfile|init-file)")
_SIGN_OF_CODE = re.compile(r"[`$;|{}]|&&|\w\(")
_MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's
_READ_THE_FILE = "read it from the file that AGL_TASK_FILE names"


def refuse_task_as_code(key: str, command: Sequence[str]) -> None:
    """Goes by what surrounds the task, so that it holds for wrappers and interpreters that we have never heard of.

    A script's own arguments are its own business, unless they start another interpreter.
    """
    code_is_next = all_is_code = in_script = after_code = only_named = False
    for previous, part in pairwise(["", *command]):
        name = Path(part).name
        is_code_option = (not in_script and _CODE_OPTION.match(part)) or (only_named and re.match(r"-\w", part))
        among_code = not in_script and _SIGN_OF_CODE.search(_PLACEHOLDER.sub("", part))
        if task_paths([part]) and (code_is_next or all_is_code or is_code_option or among_code):
            raise InputError(
                f"{key}: the task would be run as code in {part!r}. Pass it to a script of your own, as an argument "
                f"after the script's name, or have the script {_READ_THE_FILE}."
            )
        # As in `solve.py --lang python`, or as the $0 of `sh -c CODE sh`.
        is_value = after_code or (in_script and re.match(r"--\w", previous))
        only_named, after_code = bool(is_value and INTERPRETER.fullmatch(name)), False
        if _CODE_COMES_FIRST.fullmatch(name):
            code_is_next, in_script = not only_named, False
        elif is_code_option:
            code_is_next = True
        elif not (part.startswith(("-", "+")) or _TAKES_VALUE.fullmatch(previous)):
            in_script = in_script or bool(SCRIPT.fullmatch(name) and (code_is_next or not previous))
            code_is_next, after_code = False, code_is_next and not in_script
        all_is_code = all_is_code or name in _ALL_IS_CODE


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
