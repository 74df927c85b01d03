"""Keeps tasks as the text that they came in. As Python objects they would take up to ten times the memory."""

import codecs
import io
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from agl_ray.config.text import read_as_utf8
from agl_ray.types import InputError
from agl_ray.types.rollouts import MAX_TASK_BYTES

MAX_FILE_BYTES = 2**30
TOO_LARGE_FIX = "Convert it to parquet, which is not read into memory."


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
    return PackedTasks(data, _spans(path, data), _task)


def _spans(path: Path, data: bytes) -> Iterator[tuple[int, int]]:
    end = 0
    for line in lines_of(path, data):
        start, end = end, end + len(line)
        if not line.isspace():
            yield start, end


def _task(line: str) -> dict[str, str]:
    return {"text": line.rstrip("\r\n")}
