"""Training time until a batch of the hello task scores 0.9, beside TRL. docs/performance.md gives the method."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from agl_ray.model.loading import pick_device, pick_dtype

CONFIG = "configs/hello.yaml"
SEEDS = (0, 1, 2)
TARGET = 0.9
_MEMORY_EVERY_S = 0.5


def run_watched(command: list[str], log: Path) -> tuple[float, float]:
    """Runs a command to its end. Returns its seconds, and the peak GiB of it and all its descendants."""
    began, peak, resident_at_peak = time.perf_counter(), 0, 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    while process.poll() is None:
        # PSS counts a shared page once, but reading it slows the run. So it is read only when RSS is at a new high.
        if (resident := _total(process, lambda each: each.memory_info().rss)) > resident_at_peak * 1.005:
            peak, resident_at_peak = max(peak, _total(process, lambda each: each.memory_full_info().pss)), resident
        time.sleep(_MEMORY_EVERY_S)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()}")
    return time.perf_counter() - began, peak / 2**30


def _total(process: psutil.Process, measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += measure(member)
    return total


def until_target(name: str, rewards: list[float], seconds: list[float]) -> dict[str, float]:
    steps = next((step for step, reward in enumerate(rewards, 1) if reward >= TARGET), None)
    if steps is None:
        sys.exit(f"{name} never scored {TARGET}: {rewards}")
    return {"seconds": sum(seconds[:steps]), "steps": steps}


def ours(seed: int, precision: str, folder: Path) -> dict[str, float]:
    """The whole of `scripts/run`, so that the peak includes validation and checkpoints."""
    overrides = [f"run.dir={folder / 'run'}", f"run.seed={seed}", f"model.precision={precision}"]
    wall_s, peak = run_watched([sys.executable, "-m", "agl_ray", "train", CONFIG, *overrides], folder / "ours.log")
    start, *steps = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return until_target(
        "agl-ray", [step["train/reward"] for step in steps], [step["time/step_s"] for step in steps]
    ) | {
        "peak_gib": peak,
        "wall_s": wall_s,
        "val_first": start["val/reward"],
        "val_last": steps[-1]["val/reward"],
        "flat_over_computed": sum(step["tokens/flat"] for step in steps)
        / sum(step["tokens/computed"] for step in steps),
    }


def trl(seed: int, precision: str, folder: Path) -> dict[str, float]:
    script, result = Path(__file__).with_name("hello_trl.py"), folder / "trl.json"
    _, peak = run_watched(
        [sys.executable, str(script), CONFIG, str(seed), precision, str(TARGET), str(result)], folder / "trl.log"
    )
    return until_target("TRL", **json.loads(result.read_text())) | {"peak_gib": peak}


def main() -> None:
    precision = "bf16" if pick_dtype("auto", pick_device()).itemsize == 2 else "fp32"
    results: dict[str, list[dict[str, float]]] = {"ours": [], "trl": []}
    for seed in SEEDS:
        for side in (ours, trl):
            with tempfile.TemporaryDirectory() as folder:
                figures = {key: round(value, 3) for key, value in side(seed, precision, Path(folder)).items()}
            results[side.__name__].append(figures)
            print(f"seed {seed} {side.__name__:<4}", *(f"{key}={value}" for key, value in figures.items()), flush=True)
    seconds = {side: statistics.median(each["seconds"] for each in runs) for side, runs in results.items()}
    report = {
        "ratio": round(seconds["trl"] / seconds["ours"], 2),
        "precision": precision,
        "ours_s": seconds["ours"],
        "trl_s": seconds["trl"],
        "flat_over_computed": statistics.median(each["flat_over_computed"] for each in results["ours"]),
        "peak_gib": max(each["peak_gib"] for each in results["ours"]),
        "trl_peak_gib": max(each["peak_gib"] for each in results["trl"]),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
