"""Reads plain text and JSON. Tasks stay as text, since as Python objects they would take up to ten times the memory."""

import codecs
import io
import json
import logging
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from agl_ray.config.text import read_as_utf8
from agl_ray.types import InputError
from agl_ray.types.rollouts import MAX_TASK_BYTES

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
TOO_LARGE_FIX = "Convert it to parquet, which is not read into memory."
_FIX = "Write one JSON value a line, or one list of them, with text in double quotes."
_SIZE_LIMIT = f"A task may not be larger than {MAX_TASK_BYTES >> 20} MiB."
_ONE_LINE = re.compile(rb"\s*+[^\r\n]*+\s*+")
_FIRST_OF_LINES = re.compile(rb"\s*+([^\r\n]++)\s++\S")
_LIST_START = re.compile(rb"\s*\[[ \t\r\n]*")
_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")
_LIST_END = re.compile(rb"[ \t\r\n]*\][ \t\r\n]*")


class PackedTasks:
    """A data set in which each task is a byte range of `data`. `parse` makes a new value from it at every access."""

    def __init__(self, data: bytes, spans: Iterable[tuple[int, int]], parse: Callable[[str], Any]) -> None:
        self._data, self._parse = data, parse
        self._starts, self._ends = array("Q"), array("Q")
        for start, end in spans:
            self._starts.append(start)
            self._ends.append(end)

    @classmethod
    def of(cls, tasks: Iterable[Any]) -> "PackedTasks":
        data, ends = io.BytesIO(), array("Q")
        for task in tasks:
            data.write(json.dumps(task, ensure_ascii=False).encode())
            ends.append(data.tell())
        return cls(data.getvalue(), zip(array("Q", [0]) + ends, ends, strict=False), json.loads)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        return self._parse(self._data[self._starts[index] : self._ends[index]].decode())


def read_task_text(path: Path) -> bytes:
    """Reads a task file as UTF-8. Files that were joined with `cat` have a byte-order mark each, which is dropped."""
    return read_as_utf8(path, MAX_FILE_BYTES, TOO_LARGE_FIX).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def lines_of(path: Path, data: bytes) -> Iterator[bytes]:
    """Yields each line with its end, which is LF, CRLF or CR."""
    lines: Iterable[bytes] = io.BytesIO(data)
    if re.search(rb"\r(?!\n)", data):
        lines = (part for line in lines for part in line.splitlines(keepends=True))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_TASK_BYTES:
            raise InputError(
                f"{path}, line {number}: a task may not be larger than {MAX_TASK_BYTES >> 20} MiB. "
                "Pass a path, and let the agent read the file."
            )
        yield line


def read_lines(path: Path) -> PackedTasks:
    """Reads plain text, a task a line, in the form that `datasets` gives it."""
    data = read_task_text(path)
    return PackedTasks(data, _line_spans(path, data), _text_task)


def _line_spans(path: Path, data: bytes) -> Iterator[tuple[int, int]]:
    end = 0
    for line in lines_of(path, data):
        start, end = end, end + len(line)
        if not line.isspace():
            yield start, end


def _text_task(line: str) -> dict[str, str]:
    return {"text": line.rstrip("\r\n")}


def _constant(name: str) -> float | None:
    """NaN is a data frame's empty cell. Infinity is left for `check_tasks` to refuse."""
    return None if name == "NaN" else float(name)


_DECODER = json.JSONDecoder(parse_constant=_constant)


def read_json_lines(path: Path) -> PackedTasks:
    data = read_task_text(path)
    if not _is_one_list(data):
        return PackedTasks(data, _JsonScanner(path).lines(data), _json_task)
    tasks = PackedTasks(data, _JsonScanner(path).items(data), _json_task)
    if _ONE_LINE.fullmatch(data):
        raise InputError(
            f"{path} has only one line, which is a list. If its items are the tasks, name the file .json. "
            "If the list is one task, put it in another pair of [ ] as well."
        )
    return tasks


def read_json(path: Path) -> PackedTasks:
    data = read_task_text(path)
    if _is_one_list(data):
        return PackedTasks(data, _JsonScanner(path).items(data), _json_task)
    if re.search(rb"\S", data) and not _is_a_value_a_line(data):
        raise InputError(f"{path} holds no list. Write one list of tasks, with nothing round it, or one task a line.")
    return PackedTasks(data, _JsonScanner(path).lines(data), _json_task)


def _json_task(text: str) -> Any:
    return _DECODER.raw_decode(text.lstrip())[0]


def _is_one_list(data: bytes) -> bool:
    return bool(re.match(rb"\s*\[", data)) and not _is_a_value_a_line(data)


def _is_a_value_a_line(data: bytes) -> bool:
    """Whether the first line is a whole value, and more follows it."""
    first = _FIRST_OF_LINES.match(data)
    if not first or first.end(1) - first.start(1) > MAX_TASK_BYTES:
        return False
    try:
        json.loads(first[1])
    except (RecursionError, ValueError):
        return False
    return True


class _JsonScanner:
    """Finds each task's byte range, and parses it once, so that an error is reported now and with its line."""

    def __init__(self, path: Path) -> None:
        self._path, self._warned = path, False
        self._decoder = json.JSONDecoder(object_pairs_hook=self._check_keys)

    def lines(self, data: bytes) -> Iterator[tuple[int, int]]:
        end = 0
        for number, line in enumerate(lines_of(self._path, data), 1):
            start, end = end, end + len(line)
            if text := line.decode().strip():
                if self._end_of_value(text, 0, number) < len(text):
                    raise InputError(f"{self._path}, line {number}: not JSON (more follows the value). {_FIX}")
                yield start, end

    def items(self, data: bytes) -> Iterator[tuple[int, int]]:
        end, separator = 0, _LIST_START.match(data)
        if separator and _LIST_END.fullmatch(data, separator.end()):
            return
        # The parser sees a window with room for one task, so it cannot build a far larger one.
        window, offset, first_line = "", 0, 1
        while separator:
            start = separator.end()
            if not window or start > offset + MAX_TASK_BYTES // 4:
                offset, first_line = start, first_line + data.count(b"\n", offset, start)
                # With one character a byte, places in the window are places in the data. JSON's signs are all ASCII.
                window = data[start : start + MAX_TASK_BYTES * 5 // 4].decode("latin-1")
                fix = _FIX if offset + len(window) == len(data) else f"{_FIX} {_SIZE_LIMIT}"
            end = offset + self._end_of_value(window, start - offset, first_line, fix)
            yield start, end
            separator = _COMMA.match(data, end)
        if not _LIST_END.fullmatch(data, end):
            line = data.count(b"\n", 0, end) + 1
            raise InputError(f"{self._path}, line {line}: not JSON (a comma or the file's last ] must follow). {_FIX}")

    def _end_of_value(self, text: str, start: int, first_line: int, fix: str = _FIX) -> int:
        try:
            return self._decoder.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise InputError(f"{self._path}, line {line}: not JSON ({error.msg}). {fix}") from None
        except (RecursionError, ValueError):
            line = first_line + text.count("\n", 0, start)
            raise InputError(f"{self._path}, line {line}: nested too deeply, or a number is too long.") from None

    def _check_keys(self, pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs) and not self._warned:
            self._warned = True
            keys = sorted(key for key, _ in pairs)
            key = next(key for key, following in pairwise(keys) if key == following)
            logger.warning(f"{self._path}: a task has the key {key!r} twice. Only its last value is read.")
