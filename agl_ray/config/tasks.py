"""Loads and checks the tasks that `data.train` and `data.val` name.

Parquet files and hub names go through `datasets`. Text files do not: its readers refuse rows that are bare values,
turn "007" and dates into other types, and shift the cells of a ragged CSV row.
"""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agl_ray.config.text import read_text
from agl_ray.types import Dataset, InputError
from agl_ray.types.tasks import MAX_TASK_BYTES, encode_task

MAX_TEXT_FILE_BYTES = 2**30
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
_DELIMITERS = ",;\t|"
_SPLITS = {"data.train": ["train"], "data.val": ["validation", "val", "test"], "--tasks": ["test", "validation"]}


def load_tasks(key: str, source: str) -> Dataset[Any]:
    """The tasks of `source`. Errors name the config key `key`."""
    path = Path(source)
    try:
        if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            if path.suffix.lower() not in _READERS:
                raise InputError(f"{path} is of no known kind. Its name must end in {', '.join(_READERS)}.")
            return _READERS[path.suffix.lower()](path)
        if os.path.isdir(source):  # noqa: PTH112
            return _read_hub(source, None, None, _SPLITS[key])
        if path.suffix.lower() not in _READERS and (hub := _HUB_NAME.fullmatch(source)):
            return _read_hub(hub["name"], hub["subset"], hub["split"], _SPLITS[key])
        raise InputError(
            f"there is no file {source}, beside the config or in the working folder. "
            "Give the path of a task file, or a hub name such as openai/gsm8k:main."
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def check_tasks(key: str, tasks: Any, check_more: Callable[[Any], None] | None = None) -> None:
    """Refuses a data set that is empty or holds a task that cannot be stored, or for which `check_more` raises."""
    unfit = isinstance(tasks, str | bytes | dict) or hasattr(tasks, "iloc")
    if unfit or not (hasattr(tasks, "__len__") and hasattr(tasks, "__getitem__")):
        raise InputError(f"{key}: expected a list of tasks or a Hugging Face data set, not {type(tasks).__name__}.")
    if len(tasks) == 0:
        raise InputError(f"{key}: there are no tasks in it. Add at least one.")
    for index in range(len(tasks)):
        try:
            encode_task(task := tasks[index])
            if check_more:
                check_more(task)
        except ValueError as error:
            raise InputError(f"{key}: task {index + 1} cannot be used: {error}.") from None


def check_for_agent(agent: Any, given: Mapping[str, Any]) -> None:
    """An agent may know what its tasks must be like. `given` has the data sets by their keys."""
    if checker := getattr(agent, "task_checker", None):
        with checker() as check:
            for key, tasks in given.items():
                check_tasks(key, tasks, check)


def is_conversation(task: Any) -> bool:
    messages = task.get("messages") if isinstance(task, dict) else None
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _text(path: Path) -> str:
    return read_text(path, MAX_TEXT_FILE_BYTES, "Convert it to parquet, which is not read into memory.")


def _parse_json(text: str, path: Path, first_line: int, cure: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg}). {cure}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: nested too deeply, or a number is too long.") from None


def read_json_lines(path: Path) -> list[Any]:
    lines = io.StringIO(_text(path), newline=None)
    cure = "Write one JSON value a line, with text in double quotes. A file of one list must end in .json."
    return [_parse_json(line.strip(), path, number, cure) for number, line in enumerate(lines, 1) if line.strip()]


def _read_json(path: Path) -> list[Any]:
    cure = "A .json file holds one list of tasks; name it .jsonl if it has one task a line."
    tasks = _parse_json(_text(path).rstrip() or "[]", path, 1, cure)
    if not isinstance(tasks, list):
        raise InputError(f"{path} holds no list. {cure}")
    return tasks


def _read_table(path: Path) -> list[dict[str, str]]:
    """Rows as dicts of text: a table does not say which cells are numbers, so none is guessed to be."""
    text = _text(path)
    if hint := re.match(r"sep=(.)\r?\n", text):  # Excel's way to name the delimiter
        return _parse_table(path, "\n" + text[hint.end() :], hint[1])
    if path.suffix.lower() == ".tsv":
        return _parse_table(path, text, "\t")
    # The first rows that are not blank, without what is in quotes.
    header, *body = [*filter(str.strip, re.sub(r'"[^"]*"', "q", text.lstrip()[:65536]).splitlines())][:20] or [""]
    # A title has no delimiter, and would pass for the name of a lone column. If every row has one, the rows decide.
    shared = [each for each in _DELIMITERS if len(body) > 1 and all(each in row for row in body[len(body) > 2 :])]
    return _parse_table(path, text, max([*shared, *_DELIMITERS], key=header.count))


def _parse_table(path: Path, text: str, delimiter: str) -> list[dict[str, str]]:
    csv.field_size_limit(MAX_TASK_BYTES)
    first_row = text.lstrip().partition("\n")[0]
    padded = 0 < first_row.count(delimiter) == first_row.count(f"{delimiter} ")  # typed as `a, b, c`
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=padded)
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise InputError(
            f'{path}, line {reader.line_num}: {error}. Put a cell that holds a " in quotes, and double the ".'
        ) from None
    if not rows:
        return []
    (header_line, header), *body = rows
    names = [name.strip() for name in header]
    cure = "The first row must name each column once, with no title above it."
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are called {repeated[0]!r}. {cure}")
    needed = max(column for column, name in enumerate(names) if name) + 1
    for line, row in body:
        unnamed = any(cell.strip() for column, cell in enumerate(row) if column >= needed or not names[column])
        if unnamed or len(row) < needed:
            raise InputError(
                f"{path}, line {line}: its cells do not match the columns named in line {header_line}. "
                f"{cure} A cell that holds {delimiter!r} needs quotes."
            )
    return [{name: cell for name, cell in zip(names, row, strict=False) if name} for _, row in body]


def _datasets() -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or each load is reported to the hub
    import datasets

    return datasets


def _read_parquet(path: Path) -> Dataset[Any]:
    import pyarrow.parquet

    try:
        if pyarrow.parquet.read_metadata(path).num_rows == 0:
            return []
        return _datasets().Dataset.from_parquet(re.sub(r"([*?[])", r"[\1]", str(path)))  # it takes a glob
    except Exception as error:
        raise InputError(f"{path} cannot be read as parquet ({error}). Write the file again.") from None


def _read_hub(name: str, subset: str | None, split: str | None, usual_splits: list[str]) -> Dataset[Any]:
    cure = "If a file was meant, there is none of that name. A hub name is owner/name[:subset][@split]."
    try:
        loaded = _datasets().load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(f"the data set {name} cannot be loaded: {error}\n{cure}") from None
    if split is not None:
        return loaded
    for usual in usual_splits:
        if usual in loaded:
            return loaded[usual]
    raise InputError(f"{name} has no split {' or '.join(usual_splits)}, only {', '.join(loaded)}. {cure}")


_READERS: dict[str, Callable[[Path], Dataset[Any]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
