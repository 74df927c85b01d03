"""Reads CSV and TSV files."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.packed import PackedTasks, lines_of, read_task_text
from agl_ray.config.task_files.table import MAX_TITLE_ROWS, TOP_ROWS, Row, Table, count_titles, task_of
from agl_ray.types import InputError
from agl_ray.types.rollouts import MAX_TASK_BYTES

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEAD_BYTES = 2**16
_EXCELS_HINT = re.compile(rb"sep=([\t -~])\r?\n")
# A quote that begins a cell, without one that ends it before the next tab or line.
_OPEN_QUOTE = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]|"")*+"(?![^\t\r\n]))')


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    padded: bool = False  # typed as `a, b, c`
    quoted: bool = True
    strict: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        quotechar = '"' if self.quoted else None
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=quotechar, skipinitialspace=self.padded, strict=self.strict
        )


def read_csv(path: Path) -> PackedTasks:
    data, delimiter = _read(path)
    return _tasks(path, data, _Dialect(delimiter or _delimiter(path, data)))


def read_tsv(path: Path) -> PackedTasks:
    data, delimiter = _read(path)
    top = _top_lines(data)
    if top and not any("\t" in line for line in top) and re.search(r"[,;|]\S", top[0]):  # CSV under another name
        return _tasks(path, data, _Dialect(delimiter or _delimiter(path, data)))
    return _tasks(path, data, _Dialect(delimiter or "\t", quoted=not _quotes_are_text(path, data)))


def _read(path: Path) -> tuple[bytes, str | None]:
    """Returns the file's text, and the delimiter if its first line names one."""
    csv.field_size_limit(MAX_TASK_BYTES)
    data = read_task_text(path)
    if hint := _EXCELS_HINT.match(data):
        return data[hint.end() - 1 :], hint[1].decode()  # a blank line stays, so that lines keep their numbers
    return data, None


def _top_lines(data: bytes) -> list[str]:
    """The lines that may be the header, without what is in quotes."""
    text = re.sub(r'"[^"]*"', "q", data[:_HEAD_BYTES].decode(errors="ignore"))
    return [line for line in text.splitlines() if line.strip(_DELIMITERS + " ")][: MAX_TITLE_ROWS + 1]


def _delimiter(path: Path, data: bytes) -> str:
    import clevercsv

    # Only the header is shown: the punctuation of prose and code in the cells misleads every detector.
    header = next((line for line in _top_lines(data) if set(line) & set(_DELIMITERS)), "")
    found = clevercsv.Detector().detect(header, delimiters=_DELIMITERS)
    if found is None:
        raise InputError(
            f"{path}: {header[:80]!r} can be split in more than one way. Name the delimiter in a new first line, "
            "such as sep=; or sep=, or else put each name in quotes."
        )
    delimiter = found.delimiter or ","
    # A header of one name has no delimiter, so what was found is part of a cell, as in `SELECT 1;`.
    top = list(islice(_rows(path, data, _Dialect(delimiter, strict=False)), TOP_ROWS))
    return delimiter if top and len(top[count_titles(top)].cells) > 1 else ","


def _quotes_are_text(path: Path, data: bytes) -> bool:
    """Whether a TSV file's quotes are plain text: one is unbalanced, and every line has all its tabs."""
    if not (quote := _OPEN_QUOTE.search(data)):
        return False
    tabs = (line.count(b"\t") for line in lines_of(path, data) if not line.isspace())
    if len(set(dropwhile(lambda count: count == 0, tabs))) != 1:
        return False
    line = data.count(b"\n", 0, quote.start()) + 1
    logger.warning(
        f"{path}, line {line}: a quote does not enclose its cell, so each line is a task, and quotes are text. "
        "If cells do span lines, name the file .csv."
    )
    return True


def _tasks(path: Path, data: bytes, dialect: _Dialect) -> PackedTasks:
    delimiter = dialect.delimiter
    header = next((line for line in _top_lines(data) if delimiter in line), "")
    dialect = replace(dialect, padded=0 < header.count(delimiter) == header.count(f"{delimiter} "))
    fix = f"A cell that holds {delimiter!r} needs quotes."
    table = Table(_rows(path, data, dialect), f"{path}, line", fix, padded=dialect.padded)
    settings = dialect.reader([]).dialect  # building these for each task would cost as much as parsing it
    return PackedTasks(data, (row.span for row in table.body()), partial(_parse, settings, table.names))


def _rows(path: Path, data: bytes, dialect: _Dialect) -> Iterator[Row]:
    start, end, number = 0, 0, 1

    def lines() -> Iterator[str]:
        nonlocal end
        for line in lines_of(path, data):
            end += len(line)
            yield line.decode()

    reader = dialect.reader(lines())
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(number, cells, (start, end))
            start, number = end, reader.line_num + 1
    except csv.Error as error:
        fix = 'Put a cell that holds a " in quotes, and double the ".'
        raise InputError(f"{path}, line {number}: {error}. {fix}") from None


def _parse(settings: Any, names: list[str], text: str) -> dict[str, str]:
    return task_of(names, next(csv.reader([text], settings)))
