"""Reads a folder. `datasets` says which files make up each split, and our readers keep their text as it is."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.arrow import choose_split, import_datasets, read_hub, read_saved
from agl_ray.config.task_files.kinds import read_file, reader_of, refuse_lfs_pointer
from agl_ray.types import Dataset, InputError

logger = logging.getLogger(__name__)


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
