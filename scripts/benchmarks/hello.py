"""Training time until a batch of the hello task scores 0.9, beside TRL. docs/performance.md gives the method.

`whole_ratio` is for the whole command, from its start until it has saved the model and ended.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from figures import SEEDS, precision, report, run_watched, spread
from training import command, steps_of

from agl_ray.runs.folder import RunFolder

CONFIG = "configs/hello.yaml"
TARGET = 0.9
MAX_STEPS = 30


def until_target(name: str, rewards: list[float], seconds: list[float]) -> dict[str, float]:
    steps = next((step for step, reward in enumerate(rewards, 1) if reward >= TARGET), None)
    if steps is None:
        sys.exit(f"{name} never scored {TARGET}: {rewards}")
    return {"seconds": sum(seconds[:steps]), "steps": steps}


def ours(seed: int, folder: Path) -> dict[str, float]:
    run, began = folder / "run", time.monotonic()
    peak = run_watched(
        command(CONFIG, run, f"run.seed={seed}", f"train.steps={MAX_STEPS}", "data.val=null"),
        folder / "ours.log",
        enough=lambda: any(step["train/reward"] >= TARGET for step in steps_of(run)),
    )
    whole, steps = time.monotonic() - began, steps_of(run)
    figures = until_target("agl-ray", *([step[key] for step in steps] for key in ("train/reward", "time/step_s")))
    if RunFolder.existing(run).checkpoints.newest_step() < figures["steps"]:
        sys.exit("agl-ray ended without saving the model.")
    print(*map(json.dumps, steps), sep="\n")
    # Over all the steps, of which the first has the most tokens.
    learning = [step for step in steps if "learner/matmul_share" in step]
    shares, seconds = ([step[key] for step in learning] for key in ("learner/matmul_share", "time/forward_backward_s"))
    return figures | {"whole_s": whole, "peak_gib": peak, "matmul_share": statistics.fmean(shares, seconds)}


def trl(seed: int, folder: Path) -> dict[str, float]:
    script, result = Path(__file__).with_name("hello_trl.py"), folder / "trl.json"
    began = time.monotonic()
    peak = run_watched([sys.executable, str(script), CONFIG, str(seed), str(TARGET), str(result)], folder / "trl.log")
    return until_target("TRL", **json.loads(result.read_text())) | {
        "whole_s": time.monotonic() - began,
        "peak_gib": peak,
    }


def main() -> None:
    results: dict[str, list[dict[str, float]]] = {"ours": [], "trl": []}
    for seed in SEEDS:
        for side in (ours, trl):
            with tempfile.TemporaryDirectory() as folder:
                results[side.__name__].append(figures := side(seed, Path(folder)))
            print(
                f"seed {seed} {side.__name__:<4}", *(f"{key}={value:.4g}" for key, value in figures.items()), flush=True
            )
    summary = {f"{side}_{key}": spread(run[key] for run in runs) for side, runs in results.items() for key in runs[0]}
    ratio, whole = (
        summary[f"trl_{key}"]["median"] / summary[f"ours_{key}"]["median"] for key in ("seconds", "whole_s")
    )
    report(ratio, whole_ratio=round(whole, 2), precision=precision(), **summary)


if __name__ == "__main__":
    main()
