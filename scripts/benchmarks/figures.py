"""How every benchmark reports its seeds, and watches a process."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # a run's actors have huge pages, so every side gets them
SEEDS = (0, 1, 2)
_POLL_S = 0.5


def precision() -> str:
    from agl_ray.model.loading import pick_device, pick_dtype

    return "bf16" if pick_dtype("auto", pick_device()).itemsize == 2 else "fp32"


def spread(values: Iterable[float]) -> dict[str, float]:
    values = list(values)
    return {"median": round(statistics.median(values), 3), "min": round(min(values), 3), "max": round(max(values), 3)}


def report(ratio: float, **figures: object) -> None:
    print(json.dumps({"ratio": round(ratio, 2)} | figures))


def run_watched(command: list[str], log: Path, enough: Callable[[], bool] = lambda: False) -> float:
    """Runs a command to its end, with a SIGTERM once it has done `enough`. Returns the peak GiB of its processes."""
    peak, resident_at_peak, stopped = 0, 0, False
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    while process.poll() is None:
        if not stopped and (stopped := enough()):
            process.terminate()
        # PSS counts a shared page once, but reading it slows the run. So it is read only when RSS is at a new high.
        if (resident := _total(process, lambda each: each.memory_info().rss)) > resident_at_peak * 1.005:
            peak, resident_at_peak = max(peak, _total(process, lambda each: each.memory_full_info().pss)), resident
        time.sleep(_POLL_S)
    if process.returncode and not stopped:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()}")
    return peak / 2**30


def _total(process: psutil.Process, measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += measure(member)
    return total
