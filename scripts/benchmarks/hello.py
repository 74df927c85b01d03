"""Training time until a batch of the hello task scores 0.9, beside TRL. docs/performance.md gives the method."""

import json
import sys
import tempfile
from pathlib import Path

from figures import SEEDS, precision, report, run_watched, spread
from training import command, steps_of

CONFIG = "configs/hello.yaml"
TARGET = 0.9
MAX_STEPS = 30


def until_target(name: str, rewards: list[float], seconds: list[float]) -> dict[str, float]:
    steps = next((step for step, reward in enumerate(rewards, 1) if reward >= TARGET), None)
    if steps is None:
        sys.exit(f"{name} never scored {TARGET}: {rewards}")
    return {"seconds": sum(seconds[:steps]), "steps": steps}


def ours(seed: int, folder: Path) -> dict[str, float]:
    run = folder / "run"
    peak = run_watched(
        command(CONFIG, run, f"run.seed={seed}", f"train.steps={MAX_STEPS}", "data.val=null"),
        folder / "ours.log",
        enough=lambda: any(step["train/reward"] >= TARGET for step in steps_of(run)),
    )
    rewards, seconds = ([step[key] for step in steps_of(run)] for key in ("train/reward", "time/step_s"))
    return until_target("agl-ray", rewards, seconds) | {"peak_gib": peak}


def trl(seed: int, folder: Path) -> dict[str, float]:
    script, result = Path(__file__).with_name("hello_trl.py"), folder / "trl.json"
    peak = run_watched([sys.executable, str(script), CONFIG, str(seed), str(TARGET), str(result)], folder / "trl.log")
    return until_target("TRL", **json.loads(result.read_text())) | {"peak_gib": peak}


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
    report(summary["trl_seconds"]["median"] / summary["ours_seconds"]["median"], precision=precision(), **summary)


if __name__ == "__main__":
    main()
