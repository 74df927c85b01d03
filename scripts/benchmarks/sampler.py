"""Tokens a second on groups that share a prompt, and on chats. `ratio` is over `transformers.generate`, at the worse.

Every reply has the same length on all sides, which suits `generate`: none of its rows waits for another.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from figures import SEEDS, precision, report, spread
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from agl_ray.model.files import model_folder
from agl_ray.model.loading import load_model, pick_device, pick_dtype
from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.types.calls import Sampling

FOLDER = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
REPLY = 24
# Groups, their size, tokens that all share, tokens that a group shares, and turns.
LOADS = {"groups": (16, 4, 32, 12, 1), "chats": (1, 8, 32, 568, 8)}
SAMPLING = {"max_new_tokens": REPLY, "min_new_tokens": REPLY, "do_sample": True, "top_k": 0, "pad_token_id": 0}


def inputs(load: str, seed: int) -> list[np.ndarray]:
    """For each turn, what each row is told."""
    groups, size, common, own, turns = LOADS[load]
    random = np.random.default_rng(seed + 1000 * turns)

    def ids(*shape: int) -> np.ndarray:
        return random.integers(100, 40_000, shape, np.int32)

    first = np.hstack([ids(1, common).repeat(groups, 0), ids(groups, own)]).repeat(size, 0)
    return [first, *(ids(groups * size, REPLY) for _ in range(turns - 1))]


def rate(turns: list[np.ndarray], began: float) -> float:
    return len(turns) * len(turns[0]) * REPLY / (time.perf_counter() - began)


async def engine_rates(kind: str) -> dict[str, list[float]]:
    engine = start_engine(EngineSettings(kind, str(FOLDER), "auto", 2048, 0.5, shares_gpu=False))

    async def play(told: list[np.ndarray], seed: int) -> None:
        prompt = np.empty(0, np.int32)
        for ids in told:
            prompt = np.append(prompt, ids)
            prompt = np.append(prompt, np.int32((await engine.generate(prompt, Sampling(REPLY, 1.0, seed, ()))).ids))

    async def timed(turns: list[np.ndarray]) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(play([turn[row] for turn in turns], row) for row in range(len(turns[0]))))
        return rate(turns, began)

    await play([np.arange(9, dtype=np.int32)], 0)  # the first pass is slower
    rates = {load: [await timed(inputs(load, seed)) for seed in SEEDS] for load in LOADS}
    engine.close()
    return rates


def generate(model, turns: list[np.ndarray]) -> float:
    """It keeps its cache from turn to turn."""
    began, cache = time.perf_counter(), DynamicCache(config=model.config)
    rows = torch.empty(len(turns[0]), 0, dtype=torch.long, device=model.device)
    for told in turns:
        rows = torch.cat([rows, torch.from_numpy(told).to(rows)], 1)
        rows = model.generate(rows, attention_mask=torch.ones_like(rows), past_key_values=cache, **SAMPLING)
    return rate(turns, began)


def generate_batch(model, turns: list[np.ndarray]) -> float:
    # The quickest of the sizes tried. Small pages let these short prompts share blocks.
    batching = ContinuousBatchingConfig(page_size=16, num_blocks=512, max_batch_tokens=256, return_logprobs=True)
    began = time.perf_counter()
    outputs = model.generate_batch(
        turns[0].tolist(), GenerationConfig(**SAMPLING, eos_token_id=-1), batching, warmup=False
    )
    if [len(output.generated_tokens) for output in outputs.values()] != [REPLY] * len(turns[0]):
        raise RuntimeError("transformers did not finish every request.")
    return rate(turns, began)


def rates_in_own_process(kind: str) -> dict[str, list[float]]:
    python, settings = sys.executable, {}
    if kind == "torch":
        from agl_ray.training.backends.ray.actor_process import SPINS

        settings = {"GOMP_SPINCOUNT": SPINS}  # as in a run
    elif not Path(".venv/bin/vllm").exists():
        # Left alone, the CPU build keeps one core back for a web server.
        python, settings = ".venv-vllm/bin/python", {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    output = subprocess.check_output([python, __file__, kind], env=os.environ | settings, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"groups"')))


def main() -> None:
    rates = {"vllm": rates_in_own_process("vllm"), "ours": rates_in_own_process("torch")}
    model = load_model(FOLDER, pick_dtype("auto", pick_device())).to(pick_device())
    generate(model, [np.arange(9, dtype=np.int32)[None]])
    rates["generate"] = {load: [generate(model, inputs(load, seed)) for seed in SEEDS] for load in LOADS}
    rates["generate_batch"] = {"groups": [generate_batch(model, inputs("groups", seed)) for seed in SEEDS]}
    figures = {f"{side}_{load}": spread(each) for side, loads in rates.items() for load, each in loads.items()}

    def over(peer: str) -> float:
        return min(figures[f"ours_{load}"]["median"] / figures[f"{peer}_{load}"]["median"] for load in LOADS)

    report(over("generate"), vllm_ratio=round(over("vllm"), 2), precision=precision(), **figures)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(asyncio.run(engine_rates(sys.argv[1]))), flush=True)
    else:
        main()
