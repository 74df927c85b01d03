"""A random model of 1.5B parameters: trees against rows, the sampler against the learner, and their speeds.

It needs only torch, transformers and what peft brings. `ratio` is the tree's speed over one row a call.
"""

import asyncio
import gc
import json
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from agl_ray.model.loading import pick_device, pick_dtype
from agl_ray.training.learner.meter import matmul_rate, useful_flops
from agl_ray.training.rl.samples import Sample
from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.types.calls import Call, Sampling
from tests.support.bare import bare_learner

MODEL = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
EPISODES = {"groups": 4, "size": 8, "briefing": 600, "turns": 8, "reply": 24}
PACK_TOKENS = 8192
PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}  # dense bf16, from the data sheets
DEVICE = pick_device()
DTYPE = pick_dtype("auto" if DEVICE.type == "cuda" else "fp32", DEVICE)
PRECISION = "bf16" if torch.bfloat16 == DTYPE else "fp32"
TOLERANCE = 0.05 if torch.bfloat16 == DTYPE else 1e-4


def write_model(folder: str, sizes: dict[str, int]) -> None:
    torch.manual_seed(0)
    with DEVICE:
        config = Qwen2Config(num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
        AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)


async def play(
    folder: str, groups: int, size: int, briefing: int, turns: int, reply: int
) -> tuple[list[Sample], float]:
    """The calls, and the tokens sampled a second."""
    random = np.random.default_rng(0)
    engine = start_engine(EngineSettings("torch", folder, PRECISION, 4096, 0.3, shares_gpu=False))
    briefings = random.integers(0, 256, (groups, briefing), np.int32)

    async def episode(number: int) -> list[Sample]:
        prompt, advantage, samples = briefings[number // size], random.normal(), []
        for turn in range(turns):
            answer = await engine.generate(prompt, Sampling(reply, 1.0, number * turns + turn, ()))
            call = Call(prompt, np.array(answer.ids, np.int32), np.array(answer.logprobs, np.float32), 1.0, 0, "length")
            samples.append(Sample(str(number), call, advantage, 1 / (groups * size * turns * reply)))
            prompt = np.concatenate([prompt, call.output_ids, random.integers(0, 256, reply, np.int32)])
        return samples

    began = time.perf_counter()
    samples = [sample for each in await asyncio.gather(*map(episode, range(groups * size))) for sample in each]
    rate = len(samples) * reply / (time.perf_counter() - began)
    await engine.sleep()
    engine.close()
    return samples, rate


def learn(folder: str, samples: list[Sample], tree: bool) -> tuple[torch.Tensor, dict[str, float]]:
    """The gradient, and the figures of a second pass, which compiles nothing."""
    settings = {"learner.packing": "tree" if tree else "flat", "learner.pack_tokens": PACK_TOKENS}
    learner = bare_learner(folder, settings | {"model.precision": PRECISION})
    if DEVICE.type == "cuda" and learner.notices:
        sys.exit(f"FAILED: {learner.notices[0]}")
    masters = learner.actor.trained().values()
    for _ in range(2):
        for weights in masters:
            weights.grad = None
        began = time.perf_counter()
        metrics = learner.backward(samples)
        seconds = time.perf_counter() - began
    rate = useful_flops(learner.policy, samples) / seconds
    figures = {"seconds": seconds, "tokens_s": metrics["tokens/computed"] / seconds}
    figures["logprob_gap"] = metrics["policy/logprob_gap"]
    figures["share_of_matmul"] = rate / matmul_rate(DEVICE, DTYPE)
    if DEVICE.type == "cuda":
        figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        if peak := PEAK_FLOPS.get(torch.cuda.get_device_name()):
            figures["share_of_peak"] = rate / peak
    return torch.cat([weights.grad.flatten().cpu() for weights in masters]), figures


def norm(vector: torch.Tensor) -> float:
    return sum(float(part.double().square().sum()) for part in vector.split(2**24)) ** 0.5


def main(sizes: dict[str, int], episodes: dict[str, int]) -> None:
    figures, tree_gradient = {}, None
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, sizes)
        samples, sampled_s = asyncio.run(play(folder, **episodes))
        apart = [replace(sample, rollout_id=str(number)) for number, sample in enumerate(samples)]
        for layout, each in (("tree", samples), ("merged", samples), ("row_a_call", apart)):
            gc.collect()
            if DEVICE.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            gradient, figures[layout] = learn(folder, each, layout == "tree")
            tree_gradient = gradient if tree_gradient is None else tree_gradient
            figures[layout]["gradient_gap"] = norm(gradient - tree_gradient) / norm(gradient)
            print(f"{layout:10}", *(f"{key}={value:.4g}" for key, value in figures[layout].items()), flush=True)
    ratio = figures["row_a_call"]["seconds"] / figures["tree"]["seconds"]
    print(json.dumps({"ratio": round(ratio, 2), "sampled_tokens_s": round(sampled_s)} | figures))
    gaps = {
        f"{layout}'s {key}": each[key] for layout, each in figures.items() for key in ("logprob_gap", "gradient_gap")
    }
    if wrong := [name for name, gap in gaps.items() if not gap < TOLERANCE]:
        sys.exit(f"FAILED: over {TOLERANCE}: {', '.join(wrong)}")


if __name__ == "__main__":
    main(MODEL, EPISODES)
