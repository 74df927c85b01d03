"""`agl export`. It works on a live run too."""

import asyncio
import json
import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agl_ray.runs.folder import RunFolder
from agl_ray.runs.view import FolderView
from agl_ray.store import LightningStore
from agl_ray.traces.views import RolloutView, as_chats, as_export_line, as_summary
from agl_ray.training.run_models import StepChoice, find_checkpoint, write_model
from agl_ray.types import InputError
from agl_ray.utils.concurrency import run_coroutine

Page = list[tuple[RolloutView, dict[str, str]]]  # each rollout with its images
_EXPORT_START = b'{"rollout_id"'


def export_run(
    path: Path,
    model: Path | None,
    rollouts: Path | None,
    adapter: Path | None = None,
    chats: Path | None = None,
    step: StepChoice = None,
) -> None:
    view = FolderView(path)
    folders = {kind: target for kind, target in (("model", model), ("adapter", adapter)) if target}
    files = {kind: target for kind, target in (("rollouts", rollouts), ("chats", chats)) if target}
    if not (targets := [*folders.values(), *files.values()]):
        raise InputError("Say what to export: --model DIR, --adapter DIR, --rollouts FILE or --chats FILE.")
    if step is not None and not folders:
        raise InputError("--step: it chooses a checkpoint, so it goes with --model or --adapter.")
    if len({target.resolve() for target in targets}) < len(targets):
        raise InputError("Two exports have the same path. Give each its own.")
    for kind, target in files.items():
        _check_file(view.run, kind, target)
    for kind, target in folders.items():
        _export_weights(view.run, step, kind, target)
    for kind, target in files.items():
        run_coroutine(_export_rows(view, kind, target))


def read_step(text: str | None) -> StepChoice:
    if text is None:
        return None
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise InputError(f"--step: {text!r} is neither a step's number nor `best`.")
    return int(text)


def _export_weights(run: RunFolder, choice: StepChoice, kind: str, target: Path) -> None:
    step, checkpoint = find_checkpoint(run, choice)
    if kind == "adapter" and not (checkpoint / kind).is_dir():
        raise InputError("--adapter: the run trained all weights, not LoRA adapters. Use --model.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--{kind}: {target} is already there and is not an empty folder. Name a new one.")
    steps, history = run.logged_steps(), run.read_history()
    with _written_aside(f"--{kind}", target) as aside:
        write_model(run, step, aside, kind)
    print(f"Wrote the {kind} of step {step} to {target}")
    best = history.best_step(steps, run.checkpoints.by_step())
    if choice is None and best not in (None, step):
        print(f"Step {best} validated better. To get that one, add --step best.")
    is_comparable = step in history.scores_of(steps, "val") and not history.comparable_since
    if is_comparable and history.best_step(steps, [0, step]) == 0:
        print("The starting model validated better than this one.")


def _check_file(run: RunFolder, kind: str, target: Path) -> None:
    if target.resolve().parent == run.path.resolve() and target.name in run.file_names():
        raise InputError(f"--{kind}: {target} is one of the run's own files. Name another.")
    suffix = target.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".arrow") or (kind == "chats" and suffix == ".parquet"):
        formats = ".jsonl or .parquet" if kind == "rollouts" else ".jsonl"
        raise InputError(f"--{kind}: they cannot be written as {target.suffix}. End the name in {formats}.")
    if target.is_file() and not _is_earlier_export(target):
        raise InputError(f"--{kind}: {target} is already there, and is no earlier export. Name another.")


def _is_earlier_export(file: Path) -> bool:
    with file.open("rb") as opened:
        if _EXPORT_START.startswith(opened.read(len(_EXPORT_START))):
            return True
    import pyarrow.parquet

    with suppress(ValueError, OSError):
        return {"rollout_id", "calls"} <= set(pyarrow.parquet.read_schema(file).names)
    return False


async def _export_rows(view: FolderView, kind: str, target: Path) -> None:
    async with view.reading() as store:
        if view.run.logged_steps() and not await store.get_steps(view.run_id):
            raise InputError(f"--{kind}: the store does not hold this run. Start `agl store` on the run's own file.")
        write = _write_chats if kind == "chats" else _write_rollouts
        if target.suffix.lower() == ".parquet":
            write = _write_parquet
        with _written_aside(f"--{kind}", target) as aside:
            written = await write(_pages(store, view.run_id), aside)
    print(f"Wrote {written} to {target}")


async def _pages(store: LightningStore, run_id: str) -> AsyncIterator[Page]:
    last = None
    while page := await store.get_rollout_views(run_id, last):
        last = page[-1].row.rollout_id
        if any(view.images for view in page):  # one at a time, since those of a whole page may not fit in memory
            for view in page:
                yield [(view, await store.get_images(view.images))]
        else:
            yield [(view, {}) for view in page]
        await asyncio.sleep(0)  # so that Ctrl-C arrives


async def _write_rollouts(pages: AsyncIterator[Page], file: Path) -> str:
    count = 0
    with file.open("w", encoding="utf-8") as lines:
        async for page in pages:
            lines.writelines(json.dumps(as_export_line(*rollout)) + "\n" for rollout in page)
            count += len(page)
    return f"{count} rollouts"


async def _write_chats(pages: AsyncIterator[Page], file: Path) -> str:
    count = left_out = 0
    with file.open("w", encoding="utf-8") as lines:
        async for page in pages:
            for rollout, images in page:
                about = {key: as_summary(rollout)[key] for key in ("rollout_id", "group_id", "mode", "reward")}
                # Validation is left out, or whoever imitates the file would train on it.
                chats = as_chats(rollout, images) if about["reward"] is not None and about["mode"] == "train" else []
                for chat in chats:
                    lines.write(json.dumps(about | chat | {"tools": json.dumps(chat["tools"])}) + "\n")
                count += len(chats)
                left_out += not chats
    others = f" (left out: {left_out} rollouts of validation, or without a reward or a call)" if left_out else ""
    return f"{count} conversations{others}"


async def _write_parquet(pages: AsyncIterator[Page], file: Path) -> str:
    """The fields that have no fixed shape are written as JSON text."""
    import pyarrow as pa
    import pyarrow.parquet

    call = {
        **dict.fromkeys(("prompt_ids", "output_ids", "train_prompt_ids", "versions"), pa.list_(pa.int32())),
        **dict.fromkeys(("text", "finish_reason", "grammar", "reward_parts"), pa.string()),
        **dict.fromkeys(("temperature", "reward"), pa.float64()),
        "logprobs": pa.list_(pa.float32()),
        "version": pa.int64(),
        "excluded": pa.bool_(),
        "images": pa.list_(pa.string()),
    }
    rollout = {
        **dict.fromkeys(("rollout_id", "group_id", "mode", "status", "task", "error", "ending", "source"), pa.string()),
        **dict.fromkeys(("step", "attempts"), pa.int64()),
        "reward": pa.float64(),
        "calls": pa.list_(pa.struct(call)),
        "images": pa.list_(pa.struct({"digest": pa.string(), "url": pa.string()})),
    }
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema := pa.schema(rollout)) as writer:
        async for page in pages:
            writer.write_table(pa.Table.from_pylist([_parquet_row(*rollout) for rollout in page], schema))
            count += len(page)
    return f"{count} rollouts"


def _parquet_row(view: RolloutView, images: dict[str, str]) -> dict[str, object]:
    line = as_export_line(view, images)
    if line["error"]:  # Arrow has no lone surrogates
        line["error"] = line["error"].encode(errors="backslashreplace").decode()
    calls = [call | {"reward_parts": json.dumps(call["reward_parts"])} for call in line["calls"]]
    return line | {"task": json.dumps(line["task"]), "calls": calls}


@contextmanager
def _written_aside(option: str, target: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `target` once it is written."""
    if target.exists() and not (target.is_file() or target.is_dir()):  # a pipe or a device cannot be replaced
        yield target
        return
    target = target.resolve()
    aside = target.parent / f".{target.name}.{os.getpid()}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        aside.replace(target)
    except OSError as error:
        raise InputError(f"{option}: {target} cannot be written: {error.strerror or error}.") from None
    finally:
        if aside.is_dir():
            shutil.rmtree(aside)
        elif aside.exists():
            aside.unlink()
