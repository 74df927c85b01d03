"""Reads a task file, or a folder of them, with the reader that its name calls for."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.arrow import choose_split, import_datasets, read_hub, read_parquet, read_saved
from agl_ray.config.task_files.delimited import read_csv, read_tsv
from agl_ray.config.task_files.json_values import read_json, read_json_lines
from agl_ray.config.task_files.packed import read_lines
from agl_ray.types import Dataset, InputError

logger = logging.getLogger(__name__)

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


class _Joined:
    def __init__(self, parts: Sequence[Dataset[Any]]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def read_folder(folder: Path, usual_splits: Sequence[str]) -> Dataset[Any]:
    """`datasets` says which files make up each split, and our own readers keep their text as it is."""
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return read_saved(folder, usual_splits)
    try:
        builder = import_datasets().load_dataset_builder(str(folder))
    except Exception as error:
        raise InputError(f"the folder {folder} cannot be loaded ({error}). Name a task file in it.") from None
    splits = {str(split): [Path(file) for file in files] for split, files in builder.config.data_files.items()}
    files = choose_split(str(folder), splits, usual_splits)
    _warn_of_unused(folder, {file.resolve() for each in splits.values() for file in each})
    if builder.name in ("json", "csv", "text") and all(map(reader_of, files)) and not _has_own_options(builder):
        return _Joined([read_file(file) for file in files])
    for file in files:
        refuse_lfs_pointer(file)
    return read_hub(str(folder), None, None, usual_splits)


def _has_own_options(builder: Any) -> bool:
    """Whether the folder's README.md says how `datasets` is to parse the files."""
    usual = type(builder.config)()
    options = ("field", "sep", "delimiter", "names", "column_names", "header", "skiprows", "sample_by")
    return any(getattr(builder.config, name, None) != getattr(usual, name, None) for name in options)


def _warn_of_unused(folder: Path, used: set[Path]) -> None:
    """`datasets` passes over files of a second kind, and those whose names show no split where others do."""
    folders = {folder.resolve(), *(file.parent for file in used if file.is_relative_to(folder.resolve()))}
    files = (file for each in folders for file in each.iterdir() if reader_of(file) and not file.name.startswith("."))
    if unused := sorted(file.name for file in files if file.resolve() not in used):
        logger.warning(
            f"{folder}: {len(unused)} file(s) are in no split, and are left out: {', '.join(unused[:5])}. "
            "To use them, make all files of one kind, with the split in each name."
        )
