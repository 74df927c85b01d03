"""Runs `agl train` for a benchmark."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from agl_ray.cli.export import export_run
from agl_ray.types.calls import Call


def command(config: str, run: Path, *overrides: str) -> list[str]:
    return [sys.executable, "-m", "agl_ray", "train", config, f"run.dir={run}", *overrides]


def train(config: str, run: Path, *overrides: str) -> list[dict]:
    """Returns its steps. A run that has finished is only read."""
    subprocess.run(command(config, run, *overrides), check=True)
    return steps_of(run)


def steps_of(run: Path) -> list[dict]:
    """So far. A line that is still being written is left out."""
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def rollouts_by_step(run: Path) -> dict[int, list[dict]]:
    """As they are exported, but with their calls as records."""
    export_run(run, None, file := run.parent / f"{run.name}-rollouts.jsonl")

    def read(call: dict) -> Call:
        ids = (np.array(call[key], np.int32) for key in ("prompt_ids", "output_ids"))
        return Call(*ids, np.array(call["logprobs"], np.float32), 1.0, call["version"], call["finish_reason"])

    steps = defaultdict(list)
    for rollout in map(json.loads, file.read_text().splitlines()):
        steps[rollout["step"]].append(rollout | {"calls": list(map(read, rollout["calls"]))})
    return steps
