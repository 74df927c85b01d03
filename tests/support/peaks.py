"""A rank that measures the peak of its tensors in a step: python -m tests.support.peaks FOLDER INDEX COUNT"""

import json
import sys
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from agl_ray.training.learner.sharding import Rank
from agl_ray.training.rl.samples import Sample
from agl_ray.training.sizing.needs import Models
from agl_ray.types.calls import Call
from tests.support.batches import learner_config
from tests.support.configs import learner_of

CASES = {
    "short calls": ["sampler.max_context=64"],
    "long calls": ["sampler.max_context=1024"],
    "recomputed": ["sampler.max_context=1024", "learner.activation_checkpointing=true"],
    "LoRA": ["sampler.max_context=512", "model.lora_rank=8"],
    "a reference": ["sampler.max_context=256", "algorithm.kl_coef=0.1"],
    "split": ["sampler.max_context=1024", "learner.sequence_parallel={ranks}"],
}


def measured_peak(config, rank):
    """As torch's profiler sees its allocator. Each team gets two packs, so that the second finds gradients there."""
    tokens, random = config.sampler.max_context, np.random.default_rng(0)
    count = 2 * rank.count // config.learner.sequence_parallel
    calls = [random.integers(2, 300, tokens + 1).astype(np.int32) for _ in range(count)]
    samples = [Sample("", Call(ids[:1], ids[1:], np.zeros(tokens, np.float32), 1.0, 0, "stop"), 1, 1) for ids in calls]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        learner = learner_of(config, rank)
        learner.backward(samples)
        learner.actor.update()
    events = sorted((e.start_ns(), e.nbytes()) for e in seen.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(change for _, change in events)), learner


def main(folder, rank):
    figures, kept = {}, []  # a learner that was freed during the next one's step would lower its peak
    for name, overrides in CASES.items():
        settings = [each.format(ranks=rank.count) for each in overrides]
        settings += [f"learner.ranks={rank.count}", f"learner.pack_tokens={settings[0].partition('=')[2]}"]
        config = learner_config(folder / "model", *settings)
        measured, learner = measured_peak(config, rank)
        kept.append(learner)
        roles = ["policy", "reference"] if config.algorithm.kl_coef else ["policy"]
        needs = Models(folder / "model", config, roles, torch.float32).needs(config, "cuda", 80e9, shares=False)
        figures[name] = needs.rank_peak, measured
    (folder / f"peaks-{rank.index}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Rank(int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[1], "rendezvous")))
