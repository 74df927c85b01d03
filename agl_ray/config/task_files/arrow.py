"""Reads parquet files and Hugging Face data sets, which stay on the disk."""

import datetime
import decimal
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl_ray.types import Dataset, InputError

_HUB_FIX = "If a file was meant, there is none of that name. A hub name is owner/name[:subset][@split]."
_MAX_ROWS_AHEAD = 1024
_MAX_BYTES_AHEAD = 2**22


class ArrowTasks:
    """A data set's rows as JSON values. Reading in order is batched: a thousand rows cost as much as a few dozen."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._length = dataset, len(dataset)
        self._rows_ahead = max(1, min(_MAX_ROWS_AHEAD, _MAX_BYTES_AHEAD * self._length // (dataset.data.nbytes + 1)))
        self._ahead: dict[int, Any] = {}
        self._next = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        index = range(self._length)[index]
        # A row is handed out once, so that no two callers share it.
        if (task := self._ahead.pop(index, None)) is None:
            task, *rest = self._read(index, self._rows_ahead if index == self._next else 1)
            self._ahead = dict(enumerate(rest, index + 1))
        self._next = index + 1
        return task

    def _read(self, start: int, count: int) -> list[dict[str, Any]]:
        columns = self._dataset[start : start + count]
        rows = zip(*map(_as_json, columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value  # a data frame's empty cell
    if isinstance(value, list):
        return [item if type(item) is str else _as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta):
        return str(value)
    return value


def import_datasets() -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or each load is reported to the hub
    import datasets

    return datasets


def read_parquet(path: Path) -> Dataset[Any]:
    import pyarrow.parquet

    try:
        if pyarrow.parquet.read_metadata(path).num_rows == 0:
            return []
        pattern = re.sub(r"([*?[])", r"[\1]", str(path))  # it takes a glob
        return ArrowTasks(import_datasets().Dataset.from_parquet(pattern))
    except Exception as error:
        raise InputError(f"{path} cannot be read as parquet ({error}). Write the file again.") from None


def read_hub(name: str, subset: str | None, split: str | None, usual_splits: Sequence[str]) -> ArrowTasks:
    try:
        loaded = import_datasets().load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(f"the data set {name} cannot be loaded: {error}\n{_HUB_FIX}") from None
    return ArrowTasks(loaded if split is not None else choose_split(name, loaded, usual_splits))


def read_saved(folder: Path, usual_splits: Sequence[str]) -> ArrowTasks:
    """Reads a folder that `save_to_disk` wrote."""
    try:
        loaded = import_datasets().load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"the data set {folder} cannot be loaded ({error}). Save it again.") from None
    return ArrowTasks(choose_split(str(folder), loaded, usual_splits) if isinstance(loaded, dict) else loaded)


def choose_split(name: str, splits: Mapping[str, Any], usual_splits: Sequence[str]) -> Any:
    for usual in usual_splits:
        if usual in splits:
            return splits[usual]
    raise InputError(
        f"{name} has no split {' or '.join(usual_splits)}, only {', '.join(map(str, splits))}. "
        "Name the split's own file or folder, or add @split to a hub name."
    )
