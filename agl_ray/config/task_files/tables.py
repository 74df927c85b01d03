"""Reads tables: finds the header and the tasks among the rows of a file or a sheet, and parses CSV and TSV."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from agl_ray.config.task_files.text_tasks import PackedTasks, lines_of, read_task_text
from agl_ray.types import InputError
from agl_ray.types.rollouts import MAX_TASK_BYTES

logger = logging.getLogger(__name__)

_MAX_TITLE_ROWS = 4
_TOP_ROWS = _MAX_TITLE_ROWS + 20  # this many rows are enough to find the header
_DELIMITERS = ",;\t|"
_HEAD_BYTES = 2**16
_EXCELS_HINT = re.compile(rb"sep=([\t -~])\r?\n")
# A quote that begins a cell, without one that ends it before the next tab or line.
_OPEN_QUOTE = re.compile(rb'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]|"")*+"(?![^\t\r\n]))')


class Row(NamedTuple):
    """A row that is not blank. `span` is its place in a text file."""

    number: int
    cells: list[str]
    span: tuple[int, int] = (0, 0)


class Table:
    """The header and the body of a table. Cells stay text, since a table does not say which are numbers.

    `place` and a row's number make up the start of a message. `fix` says how to fix a row with too many cells.
    A `sheet` does not store the empty cells at a row's end. A `padded` header has a space after each delimiter.
    """

    def __init__(self, rows: Iterator[Row], place: str, fix: str, sheet: bool = False, padded: bool = False) -> None:
        self._place, self._fix, self._sheet, self._padded = place, fix, sheet, padded
        top = list(islice(rows, _TOP_ROWS))
        titles = _count_titles(top)
        self._header = top[titles] if top else Row(1, [])
        self._rows = chain(top[titles + 1 :], rows)
        self.names = [cell.strip() for cell in self._header.cells]
        if titles:
            self._check_titles(top[:titles])
        elif _may_begin_with_title(top):
            logger.warning(f"{place} {top[0].number} is read as the header. If it is a title, remove it.")
        if repeated := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise self._error(self._header, f"two columns are called {repeated[0]!r}. Name each column once.")

    def body(self) -> Iterator[Row]:
        """The rows that are tasks."""
        names, named = self.names, {name for name in self.names if name}
        width = max((column + 1 for column, name in enumerate(names) if name), default=0)
        first_named = next((column for column, name in enumerate(names) if name), 0)
        all_named, headers, has_index = len(named) == len(names), [], False
        for row in self._rows:
            cells = row.cells
            if self._sheet:
                cells.extend([""] * (width - len(cells)))
            if len(cells) != width or not all_named:
                has_index |= self._check_unnamed(row, width)
            if cells[first_named].strip() in named and {cell.strip() for cell in cells} - {""} == named:
                self._check_second_header(row, width)
                headers.append(row.number)
            else:
                yield row
        if has_index:
            logger.warning(f"{self._place} {self._header.number}: the unnamed first column, an index, is left out.")
        if headers:
            logger.warning(
                f"{self._place} {headers[0]}: the header comes again, {len(headers)} time(s), and is left out."
            )

    def _check_titles(self, titles: Sequence[Row]) -> None:
        first = titles[0]
        set_apart = self._sheet or self._header.number > first.number + len(titles)
        is_like_a_name = len(first.cells) == 1 and len(first.cells[0].split()) == 1
        # A sentence has a space after its commas, and a task has numbers.
        above_a_task = self._padded or any(cell.isdecimal() for cell in self._header.cells)
        if not set_apart and (is_like_a_name or above_a_task):
            raise self._error(
                first,
                f"{first.cells[0]!r} may be a title, or the name of the only column. If it is a title, put a blank "
                f"line under it. If not: {self._fix}",
            )
        left_out = [_filled(row)[0] for row in titles]
        logger.warning(f"{self._place} {self._header.number} is the header. The title above is left out: {left_out}.")

    def _check_unnamed(self, row: Row, width: int) -> bool:
        """Whether the row has an index, as pandas and R write one. Any other cell without a name is refused."""
        names, cells = self.names, row.cells
        unnamed = [
            column for column, cell in enumerate(cells) if cell.strip() and (column >= width or not names[column])
        ]
        if len(cells) < width or any(column > 0 for column in unnamed):
            raise self._error(
                row,
                f"its cells do not match the columns {names}, of line {self._header.number}. Give each column a "
                f"name and each row all its cells, and keep a title to one cell. {self._fix}",
            )
        if unnamed and not cells[0].strip().isdecimal():
            raise self._error(row, f"the first column has no name, and {cells[0]!r} is no row number. Name the column.")
        return bool(unnamed)

    def _check_second_header(self, row: Row, width: int) -> None:
        if len(_filled(row)) == 1:
            raise self._error(row, "this may be a task, or the header again. Remove it, or rename the column.")
        if [cell.strip() for cell in row.cells[:width]] != self.names[:width]:
            raise self._error(row, "the header comes again, in another order. Give every part the same order.")

    def _error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self._place} {row.number}: {problem}")


def _count_titles(top: Sequence[Row]) -> int:
    """Counts the title rows: a few rows of one cell each, above a wider row that most of the rows below it match."""
    count = next((index for index, row in enumerate(top) if len(_filled(row)) > 1), 0)
    if not 0 < count <= _MAX_TITLE_ROWS:
        return 0
    first, header, below = top[0], top[count], top[count + 1 :]
    if not first.cells[0].strip() and header.cells[0].strip():  # one name, after an index column
        return 0
    matching = sum(len(row.cells) >= len(_filled(header)) for row in below)
    return count if below and 2 * matching >= len(below) else 0


def _may_begin_with_title(top: Sequence[Row]) -> bool:
    """Whether the first row has one cell, and a wider gap below it than the second has."""
    return len(top) > 2 and len(_filled(top[0])) == 1 and top[1].number - top[0].number > top[2].number - top[1].number


def task_of(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    task = dict(zip(names, cells, strict=False))
    task.pop("", None)
    return task


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell.strip()]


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
    data, delimiter = _read_delimited(path)
    return _delimited_tasks(path, data, _Dialect(delimiter or _delimiter(path, data)))


def read_tsv(path: Path) -> PackedTasks:
    data, delimiter = _read_delimited(path)
    top = _top_lines(data)
    if top and not any("\t" in line for line in top) and re.search(r"[,;|]\S", top[0]):  # CSV under another name
        return _delimited_tasks(path, data, _Dialect(delimiter or _delimiter(path, data)))
    return _delimited_tasks(path, data, _Dialect(delimiter or "\t", quoted=not _quotes_are_text(path, data)))


def _read_delimited(path: Path) -> tuple[bytes, str | None]:
    """Returns the file's text, and the delimiter if its first line names one."""
    csv.field_size_limit(MAX_TASK_BYTES)
    data = read_task_text(path)
    if hint := _EXCELS_HINT.match(data):
        return data[hint.end() - 1 :], hint[1].decode()  # a blank line stays, so that lines keep their numbers
    return data, None


def _top_lines(data: bytes) -> list[str]:
    """The lines that may be the header, without what is in quotes."""
    text = re.sub(r'"[^"]*"', "q", data[:_HEAD_BYTES].decode(errors="ignore"))
    return [line for line in text.splitlines() if line.strip(_DELIMITERS + " ")][: _MAX_TITLE_ROWS + 1]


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
    top = list(islice(_parse_rows(path, data, _Dialect(delimiter, strict=False)), _TOP_ROWS))
    return delimiter if top and len(top[_count_titles(top)].cells) > 1 else ","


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


def _delimited_tasks(path: Path, data: bytes, dialect: _Dialect) -> PackedTasks:
    delimiter = dialect.delimiter
    header = next((line for line in _top_lines(data) if delimiter in line), "")
    dialect = replace(dialect, padded=0 < header.count(delimiter) == header.count(f"{delimiter} "))
    fix = f"A cell that holds {delimiter!r} needs quotes."
    table = Table(_parse_rows(path, data, dialect), f"{path}, line", fix, padded=dialect.padded)
    settings = dialect.reader([]).dialect  # building these for each task would cost as much as parsing it
    return PackedTasks(data, (row.span for row in table.body()), partial(_parse_task, settings, table.names))


def _parse_rows(path: Path, data: bytes, dialect: _Dialect) -> Iterator[Row]:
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


def _parse_task(settings: Any, names: list[str], text: str) -> dict[str, str]:
    return task_of(names, next(csv.reader([text], settings)))
