"""Loads and checks the tasks that `data.train` and `data.val` name: a file, a folder or a hub data set."""

import datetime
import decimal
import logging
import math
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from agl_ray.config.task_files.images import as_data_url, columns_with_images, with_data_urls
from agl_ray.config.task_files.tables import read_csv, read_tsv
from agl_ray.config.task_files.text_tasks import read_json, read_json_lines, read_lines
from agl_ray.types import Dataset, InputError
from agl_ray.types.rollouts import encode_task

logger = logging.getLogger(__name__)

_CHECKED_AT_ONCE = 32
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
_SPLITS = {"data.train": ["train"], "data.val": ["validation", "val", "test"], "--tasks": ["test", "validation"]}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HUB_FIX = "If a file was meant, there is none of that name. A hub name is owner/name[:subset][@split]."
_MAX_ROWS_AHEAD = 1024
_MAX_BYTES_AHEAD = 2**22


def load_tasks(key: str, source: str) -> Dataset[Any]:
    """The tasks of `source`. Errors name the config key `key`."""
    path, splits = Path(source), next((each for name, each in _SPLITS.items() if key.startswith(name)), ["train"])
    try:
        if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return _read_file(path)
        if os.path.isdir(source):  # noqa: PTH112
            return _read_folder(path, splits)
        if not _reader_of(path) and (hub := _HUB_NAME.fullmatch(source)):
            return _read_hub(hub["name"], hub["subset"], hub["split"], splits)
        raise InputError(
            f"there is no file {source}, beside the config or in the working folder. "
            "Give the path of a task file, or a hub name such as openai/gsm8k:main."
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def check_tasks(key: str, tasks: Any, check_more: Callable[[Any], object] | None = None) -> None:
    """Refuses a data set that is empty or holds a task that cannot be stored, or for which `check_more` raises."""
    unfit = isinstance(tasks, str | bytes | dict) or hasattr(tasks, "iloc")
    if unfit or not (hasattr(tasks, "__len__") and hasattr(tasks, "__getitem__")):
        raise InputError(f"{key}: expected a list of tasks or a Hugging Face data set, not {type(tasks).__name__}.")
    if len(tasks) == 0:
        raise InputError(f"{key}: there are no tasks in it. Add at least one.")
    for start in range(0, len(tasks), _CHECKED_AT_ONCE):
        some = [tasks[index] for index in range(start, min(start + _CHECKED_AT_ONCE, len(tasks)))]
        all_fit = _fit_together(some)
        for number, task in enumerate(some, start + 1):
            try:
                if not all_fit:
                    encode_task(task)
                if check_more:
                    check_more(task)
            except ValueError as error:
                raise InputError(f"{key}: task {number} cannot be used: {error}.") from None


def _fit_together(tasks: list[Any]) -> bool:
    """If a list of tasks is within the limits, so is each, and one check of the list is far quicker."""
    try:
        encode_task(tasks)
    except ValueError:
        return False
    return True


def is_conversation(task: Any) -> bool:
    messages = task.get("messages") if isinstance(task, dict) else None
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _reader_of(path: Path) -> Callable[[Path], Dataset[Any]] | None:
    if path.suffix.lower() == ".gz":
        return _TEXT_READERS.get(Path(path.stem).suffix.lower())
    return _READERS.get(path.suffix.lower())


def _read_file(path: Path) -> Dataset[Any]:
    if not (reader := _reader_of(path)):
        raise InputError(
            f"{path} is of no known kind. Its name must end in {', '.join(_READERS)}. A text file's may add .gz."
        )
    refuse_lfs_pointer(path)
    return reader(path)


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:  # the reader says why a file cannot be opened
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, and not the data. Run: git lfs pull")


class Joined:
    """Several data sets, one after another."""

    def __init__(self, parts: Sequence[Dataset[Any]]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def _read_folder(folder: Path, usual_splits: Sequence[str]) -> Dataset[Any]:
    """`datasets` says which files make up each split, and our own readers keep their text as it is."""
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return _read_saved(folder, usual_splits)
    try:
        builder = _import_datasets().load_dataset_builder(str(folder))
    except Exception as error:
        raise InputError(f"the folder {folder} cannot be loaded ({error}). Name a task file in it.") from None
    splits = {str(split): [Path(file) for file in files] for split, files in builder.config.data_files.items()}
    files = _choose_split(str(folder), splits, usual_splits)
    _warn_of_unused(folder, {file.resolve() for each in splits.values() for file in each})
    if builder.name in ("json", "csv", "text") and all(map(_reader_of, files)) and not _has_own_options(builder):
        return Joined([_read_file(file) for file in files])
    for file in files:
        refuse_lfs_pointer(file)
    return _read_hub(str(folder), None, None, usual_splits)


def _has_own_options(builder: Any) -> bool:
    """Whether the folder's README.md says how `datasets` is to parse the files."""
    usual = type(builder.config)()
    options = ("field", "sep", "delimiter", "names", "column_names", "header", "skiprows", "sample_by")
    return any(getattr(builder.config, name, None) != getattr(usual, name, None) for name in options)


def _warn_of_unused(folder: Path, used: set[Path]) -> None:
    """`datasets` passes over files of a second kind, and those whose names show no split where others do."""
    folders = {folder.resolve(), *(file.parent for file in used if file.is_relative_to(folder.resolve()))}
    files = (file for each in folders for file in each.iterdir() if _reader_of(file) and not file.name.startswith("."))
    if unused := sorted(file.name for file in files if file.resolve() not in used):
        logger.warning(
            f"{folder}: {len(unused)} file(s) are in no split, and are left out: {', '.join(unused[:5])}. "
            "To use them, make all files of one kind, with the split in each name."
        )


class ArrowTasks:
    """A data set's rows as JSON values. Reading in order is batched: a thousand rows cost as much as a few dozen."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._length = dataset, len(dataset)
        if pictured := columns_with_images(dataset):  # their files are passed on as they are, and not decoded
            self._dataset = dataset.remove_columns(pictured)
        self._files = dataset.select_columns(pictured).with_format("arrow") if pictured else None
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
        columns = self._dataset[start : start + count] if self._dataset.column_names else {}
        if self._files is not None:
            columns |= with_data_urls(self._files[start : start + count].to_pydict())
        rows = zip(*map(_as_json, columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


def with_images_as_urls(tasks: Any) -> Any:
    """For a data set of `datasets` that a program passes. Its own rows hold Pillow's images, which are no JSON."""
    is_untransformed = hasattr(tasks, "with_format") and getattr(tasks, "format", {}).get("type") != "custom"
    return ArrowTasks(tasks) if is_untransformed and columns_with_images(tasks) else tasks


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value  # a data frame's empty cell
    if isinstance(value, list):
        return [item if type(item) is str else _as_json(item) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):
        return as_data_url(value["bytes"])  # an image, in a file that does not name its columns' types
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta):
        return str(value)
    return as_data_url(value) if isinstance(value, bytes) else value


def _import_datasets() -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or each load is reported to the hub
    import datasets

    return datasets


def _read_parquet(path: Path) -> Dataset[Any]:
    import pyarrow.parquet

    try:
        if pyarrow.parquet.read_metadata(path).num_rows == 0:
            return []
        pattern = re.sub(r"([*?[])", r"[\1]", str(path))  # it takes a glob
        return ArrowTasks(_import_datasets().Dataset.from_parquet(pattern))
    except Exception as error:
        raise InputError(f"{path} cannot be read as parquet ({error}). Write the file again.") from None


def _read_hub(name: str, subset: str | None, split: str | None, usual_splits: Sequence[str]) -> ArrowTasks:
    try:
        loaded = _import_datasets().load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(f"the data set {name} cannot be loaded: {error}\n{_HUB_FIX}") from None
    return ArrowTasks(loaded if split is not None else _choose_split(name, loaded, usual_splits))


def _read_saved(folder: Path, usual_splits: Sequence[str]) -> ArrowTasks:
    """Reads a folder that `save_to_disk` wrote."""
    try:
        loaded = _import_datasets().load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"the data set {folder} cannot be loaded ({error}). Save it again.") from None
    return ArrowTasks(_choose_split(str(folder), loaded, usual_splits) if isinstance(loaded, dict) else loaded)


def _choose_split(name: str, splits: Mapping[str, Any], usual_splits: Sequence[str]) -> Any:
    for usual in usual_splits:
        if usual in splits:
            return splits[usual]
    raise InputError(
        f"{name} has no split {' or '.join(usual_splits)}, only {', '.join(map(str, splits))}. "
        "Name the split's own file or folder, or add @split to a hub name."
    )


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
_READERS = _TEXT_READERS | {".xlsx": _read_workbook, ".parquet": _read_parquet}
