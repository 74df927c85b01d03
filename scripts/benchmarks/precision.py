"""Learning in bf16 beside fp32, three seeds each. `ratio` is bf16's gain in validation reward over fp32's, at worst.

Each run is the real loop, proxy, engine and learner in one process, on one core.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

FOLDER = Path("runs/bench-precision")
SEEDS, PRECISIONS = range(3), ("fp32", "bf16")
TASKS = {
    "hello": ["train.lr=1e-5", "train.steps=16", "train.batch_size=8", "sampler.max_tokens=12"],
    "shop": [],
}
KEEP_THE_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}


def multiply_as_bf16_hardware_does():
    """It widens bf16 inputs, adds in fp32 and rounds the result. torch's own stand-in is up to 25 times as slow."""
    import torch

    def multiply(left, right):
        wide = torch.float32 if left.dtype == torch.bfloat16 else left.dtype
        return torch.mm(left.to(wide), right.to(wide), out=torch.empty(0, dtype=wide)).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", multiply, "CPU")
    return library


def train(name: str, precision: str, seed: str) -> None:
    import torch

    from agl_ray.config.tasks import load_tasks
    from agl_ray.litagent.configured import agent_of
    from tests.support.configs import load_config
    from tests.support.fitting import train_here

    torch.set_num_threads(1)
    is_emulated = precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    _kept_alive = multiply_as_bf16_hardware_does() if is_emulated else None
    folder = FOLDER / f"{name}-{precision}-{seed}"
    settings = [f"model.precision={precision}", f"run.seed={seed}", "train.val_every=0", "train.save_every=0"]
    config = load_config(f"configs/{name}.yaml", [*TASKS[name], *settings])
    tasks, val = load_tasks("data.train", config.data.train), load_tasks("data.val", config.data.val)
    shutil.rmtree(folder, ignore_errors=True)
    steps = asyncio.run(train_here(config, folder, agent_of(config, []), tasks, list(val) * 2))
    folder.with_suffix(".json").write_text(json.dumps(steps))
    shutil.rmtree(folder)


def run(name: str, precision: str, seed: int) -> list[dict]:
    """Only the steps are kept. They let an interrupted benchmark go on."""
    if not (kept := FOLDER / f"{name}-{precision}-{seed}.json").exists():
        subprocess.run(
            [sys.executable, __file__, name, precision, str(seed)], check=True, env=os.environ | KEEP_THE_HEAP
        )
    return json.loads(kept.read_text())


def main() -> None:
    cases = [(name, precision, seed) for name in TASKS for seed in SEEDS for precision in PRECISIONS]
    with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
        runs = dict(zip(cases, pool.map(run, *zip(*cases, strict=True)), strict=True))
    figures, gains = {}, {}
    for name in TASKS:
        for precision in PRECISIONS:
            each = [runs[name, precision, seed] for seed in SEEDS]
            gains[name, precision] = fmean(steps[-1]["val/reward"] - steps[0]["val/reward"] for steps in each)
            figures[f"{name}_{precision}"] = {
                "val": [[round(steps[n]["val/reward"], 2) for n in (0, -1)] for steps in each],
                "train": [round(fmean(step["train/reward"] for step in steps[1:]), 2) for steps in each],
            }
    print(json.dumps({"ratio": round(min(gains[name, "bf16"] / gains[name, "fp32"] for name in TASKS), 2), **figures}))


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
