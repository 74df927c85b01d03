"""Reads plain text, a task a line, in the form that `datasets` gives it."""

from collections.abc import Iterator
from pathlib import Path

from agl_ray.config.task_files.packed import PackedTasks, lines_of, read_task_text


def read_lines(path: Path) -> PackedTasks:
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
