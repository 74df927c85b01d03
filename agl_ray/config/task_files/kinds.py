"""Chooses a file's reader by its name."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.arrow import read_parquet
from agl_ray.config.task_files.delimited import read_csv, read_tsv
from agl_ray.config.task_files.json_values import read_json, read_json_lines
from agl_ray.config.task_files.lines import read_lines
from agl_ray.types import Dataset, InputError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def _read_workbook(path: Path) -> Dataset[Any]:
    from agl_ray.config.task_files.workbook import read_workbook  # openpyxl is slow to import

    return read_workbook(path)


_TEXT_READERS: dict[str, Callable[[Path], Dataset[Any]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".txt": read_lines,
}
_READERS = _TEXT_READERS | {".xlsx": _read_workbook, ".parquet": read_parquet}


def reader_of(path: Path) -> Callable[[Path], Dataset[Any]] | None:
    if path.suffix.lower() == ".gz":
        return _TEXT_READERS.get(Path(path.stem).suffix.lower())
    return _READERS.get(path.suffix.lower())


def read_file(path: Path) -> Dataset[Any]:
    if not (reader := reader_of(path)):
        raise InputError(
            f"{path} is of no known kind. Its name must end in {', '.join(_READERS)}. A text file's may add .gz."
        )
    refuse_lfs_pointer(path)
    return reader(path)


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:  # the reader says why a file cannot be opened
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, and not the data. Run: git lfs pull")
