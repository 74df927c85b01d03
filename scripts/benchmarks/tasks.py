"""A million tasks, loaded and then walked as a run does before its first step, beside a list that pandas makes."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets  # noqa: F401 (its import is not measured)
import pandas
import psutil
from figures import report

from agl_ray.config.tasks import check_tasks, load_tasks
from agl_ray.runs.history import _describe

COUNT = 1_000_000
PEERS = {
    "jsonl": lambda file: pandas.read_json(file, lines=True, dtype=False),
    "csv": lambda file: pandas.read_csv(file, dtype=str, keep_default_na=False),
    "parquet": pandas.read_parquet,
}


def write_files(folder: Path) -> None:
    questions = [f"Ann has {n} apples, and buys {n % 97} more at the café. How many has she now?" for n in range(COUNT)]
    answers = [str(n + n % 97) for n in range(COUNT)]
    frame = pandas.DataFrame({"id": [f"{n:07}" for n in range(COUNT)], "question": questions, "answer": answers})
    frame.to_json(folder / "tasks.jsonl", orient="records", lines=True, force_ascii=False)
    frame.to_csv(folder / "tasks.csv", index=False)
    frame.to_parquet(folder / "tasks.parquet")


def measure(side: str, file: Path) -> dict[str, object]:
    before, began = psutil.Process().memory_info().rss, time.process_time()
    tasks = load_tasks("data.train", str(file)) if side == "ours" else PEERS[file.suffix[1:]](file).to_dict("records")
    loaded = time.process_time()
    check_tasks("data.train", tasks)
    checked = time.process_time()
    digest = _describe(tasks)
    return {
        "load_s": round(loaded - began, 1),
        "check_s": round(checked - loaded, 1),
        "digest_s": round(time.process_time() - checked, 1),
        "held_mib": (psutil.Process().memory_info().rss - before) >> 20,
        "peak_mib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) >> 20,
        "digest": digest,
    }


def in_new_process(folder: str, *arguments: str) -> str:
    environment = os.environ | {"HF_DATASETS_CACHE": f"{folder}/cache", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    return subprocess.check_output([sys.executable, __file__, *arguments], env=environment, text=True)


def seconds(figures: dict[str, float]) -> float:
    return figures["load_s"] + figures["check_s"] + figures["digest_s"]


def main() -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(folder, "write", folder)  # a child's peak memory starts at its parent's
        for kind in PEERS:
            file = Path(folder, f"tasks.{kind}")
            ours, peer = (json.loads(in_new_process(folder, side, str(file))) for side in ("ours", "pandas"))
            assert ours.pop("digest") == peer.pop("digest"), "the two sides read other tasks"
            figures[kind] = {
                "file_mib": file.stat().st_size >> 20,
                "ours": ours,
                "pandas": peer,
                "load_ratio": round(peer["load_s"] / ours["load_s"], 2),
                "total_ratio": round(seconds(peer) / seconds(ours), 2),
                "memory_ratio": round(peer["peak_mib"] / ours["peak_mib"], 2),
            }
            print(kind, figures[kind], flush=True)
    report(min(each["memory_ratio"] for each in figures.values()), **figures)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "write":
        write_files(Path(sys.argv[2]))
    else:
        print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]))))
