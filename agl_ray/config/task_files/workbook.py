"""Reads an Excel workbook, whose cells become the text that a CSV file would hold."""

import datetime
import logging
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from agl_ray.config.task_files.tables import Row, Table, task_of
from agl_ray.config.task_files.text_tasks import MAX_FILE_BYTES, TOO_LARGE_FIX, PackedTasks
from agl_ray.types import InputError

logger = logging.getLogger(__name__)

_EXCELS_ROWS = 2**20


def read_workbook(path: Path) -> PackedTasks:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB once decompressed. {TOO_LARGE_FIX}")
        # A workbook shows either its formulas or their values.
        with (
            closing(openpyxl.load_workbook(path, read_only=True)) as written,
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as computed,
        ):
            name = _sheet_name(path, written)
            rows = _rows(path, written[name], computed[name])
            table = Table(rows, f"{path}, row", "Keep notes out of the sheet.", sheet=True)
            return PackedTasks.of(_within_limit(path, table))
    except InputError:
        raise
    except Exception as error:  # a damaged part raises whatever its parser does
        fix = "Save it as .xlsx, with no password."
        raise InputError(f"{path} cannot be read as a workbook ({error}). {fix}") from None


def _within_limit(path: Path, table: Table) -> Iterator[dict[str, str]]:
    """Yields the tasks, up to the size limit. A workbook stores a repeated text once, so they can be far larger."""
    size = 0
    for row in table.body():
        size += sum(map(len, row.cells)) + sum(map(len, table.names))
        if size > MAX_FILE_BYTES:
            raise InputError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB of text. {TOO_LARGE_FIX}")
        yield task_of(table.names, row.cells)


def _sheet_name(path: Path, book: Any) -> str:
    filled = [
        sheet for sheet in book.worksheets if any(cell.value is not None for row in _cells(sheet) for cell in row)
    ]
    shown = [sheet.title for sheet in filled if sheet.sheet_state == "visible"]
    if len(shown) > 1:
        raise InputError(f"{path} has the sheets {shown}. Hide or remove all but the one with the tasks.")
    name = shown[0] if shown else book.active.title
    if hidden := [sheet.title for sheet in filled if sheet.title != name]:
        logger.warning(f"{path}: the hidden sheets {hidden} are left out.")
    return name


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size, and the rows beyond it would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _EXCELS_ROWS:
            raise ValueError("it has more rows than Excel allows")
        yield row


def _rows(path: Path, written: Any, computed: Any) -> Iterator[Row]:
    values = enumerate(_cells(computed), 1)
    for number, row in enumerate(_cells(written), 1):
        if formulas := [column for column, cell in enumerate(row) if cell.data_type == "f"]:
            row = next(cells for reached, cells in values if reached == number)
        for column in formulas:
            if row[column].value is None and row[column].data_type == "n":
                raise InputError(
                    f"{path}, cell {row[column].coordinate}: its formula has no saved value. "
                    "Open the file in a spreadsheet program, and save it."
                )
        cells = [_text(path, cell) for cell in row]
        if any(map(str.strip, cells)):
            yield Row(number, cells)


def _text(path: Path, cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise InputError(f"{path}, cell {cell.coordinate}: it shows the error {value}. Fix or empty the cell.")
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value)  # Excel writes a carriage return as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):  # a code, such as 007
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's own precision
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)
