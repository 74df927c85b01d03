"""Hello's first step beside one process that never rests, and on a quiet machine. `ratio` is quiet over busy."""

import subprocess
import sys
import tempfile
from pathlib import Path

from figures import SEEDS, precision, report, spread
from training import train


def first_step(seed: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        (step,) = train("configs/hello.yaml", Path(name, "run"), f"run.seed={seed}", "train.steps=1", "data.val=null")
    return step["time/step_s"]


def main() -> None:
    quiet, busy = [], []
    for seed in SEEDS:
        quiet.append(first_step(seed))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                busy.append(first_step(seed))
            finally:
                neighbour.kill()
    slowdown = spread(beside / alone for beside, alone in zip(busy, quiet, strict=True))
    report(1 / slowdown["median"], precision=precision(), slowdown=slowdown, quiet_s=spread(quiet), busy_s=spread(busy))


if __name__ == "__main__":
    main()
