"""`agl compare`."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agl_ray.runs.intervals import Difference
from agl_ray.runs.view import FolderView
from agl_ray.utils.logs import printable

_TASKS_SHOWN = 10
_TASK_CHARACTERS = 100


def compare(a: Path, b: Path | None, step_a: int | None, step_b: int | None, as_json: bool) -> None:
    report = asyncio.run(FolderView(a).compare(step_a, FolderView(b or a), step_b))
    print(json.dumps(report) if as_json else printable(_describe(report)))


def _describe(report: Mapping[str, Any]) -> str:
    lines = [
        "A is {a}\nB is {b}".format(**report["labels"]),
        f"On {report['tasks']} tasks: {_change(report)}.",
        *(f"  source {name}: {_change(each)}" for name, each in report["sources"].items()),
        *(f"  part {name}: {_change(each)}" for name, each in report["parts"].items()),
        *_tasks("Better", report["better"]),
        *_tasks("Worse", report["worse"]),
    ]
    return "\n\n".join(["\n".join(lines), *report["notes"]])


def _change(figures: Mapping[str, Any]) -> str:
    return f"{figures['a']:.3f} -> {figures['b']:.3f}, {Difference(figures['difference'], figures['interval'])}"


def _tasks(title: str, tasks: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = [f"\n{title} in B: {len(tasks)} task{'' if len(tasks) == 1 else 's'}"]
    for each in tasks[:_TASKS_SHOWN]:
        text = json.dumps(each["task"], ensure_ascii=False)
        shown = text if len(text) <= _TASK_CHARACTERS else f"{text[:_TASK_CHARACTERS]}…"
        lines.append("  ".join(filter(None, [f"  {each['a']:.2f} -> {each['b']:.2f}", each["source"], shown])))
    return lines + ([f"  and {len(tasks) - _TASKS_SHOWN} more, which --json lists"] if tasks[_TASKS_SHOWN:] else [])
