"""Batches of random tokens in the shape of real episodes. The learner's work depends on nothing else."""

import numpy as np

from agl_ray.training.rl.samples import Sample
from agl_ray.types.calls import Call


def groups(count: int, size: int, briefing: int, turns: int, reply: int, observation: int, seed: int) -> list[Sample]:
    """Members of a group share a briefing, and each turn continues the one before."""
    random, samples = np.random.default_rng(seed), []

    def ids(length: int) -> np.ndarray:
        return random.integers(10, 300, length).astype(np.int32)

    for group in range(count):
        start = ids(briefing)
        for member in range(size):
            prompt, advantage = start, random.normal()
            for _ in range(turns):
                call = Call(prompt, ids(reply), np.full(reply, -8, np.float32), 1.0, 0, "stop")
                samples.append(Sample(f"{group}-{member}", call, advantage, 1 / (count * size * turns * reply)))
                prompt = np.concatenate([prompt, call.output_ids, ids(observation)])
    return samples
