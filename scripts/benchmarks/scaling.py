"""A step's time and a run's peak memory at ten times the batch, the turns and the context.

`ratio` is ten over the largest growth in time.
"""

import tempfile
from pathlib import Path

from episodes import write_config
from figures import precision, report, run_watched
from training import command, steps_of

BASE = {"groups": 1, "turns": 2, "briefing": 200}


def measure(shape: dict[str, int], *overrides: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        config = write_config(folder := Path(name), **shape)
        peak = run_watched(command(config, folder / "run", *overrides), folder / "log")
        step = steps_of(folder / "run")[-1]
    keys = "tokens/flat", "tokens/computed", "time/sample_s", "time/learn_s", "time/step_s", "calls/total"
    print(shape, figures := {key: round(step[key], 1) for key in keys} | {"peak_gib": round(peak, 2)}, flush=True)
    return figures


if __name__ == "__main__":
    base = measure(BASE, "train.steps=2")  # the first is slower, which would hide growth
    grown = {key: measure(BASE | {key: 10 * BASE[key]}) for key in BASE}
    slowest = max(each["time/step_s"] for each in grown.values())
    report(10 * base["time/step_s"] / slowest, precision=precision(), base=base, **grown)
