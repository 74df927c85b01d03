"""One of several ranks, doing what only several can: python -m tests.support.shards FOLDER INDEX COUNT"""

import io
import sys
from collections import Counter
from pathlib import Path

import torch

from agl_ray.training.learner.sharding import Rank
from tests.support.batches import backward, gradient_of, learner_config, mixed_batch, step
from tests.support.configs import learner_of
from tests.support.rank import CRITICS, ppo_gradient
from tests.support.seeing import SeeingBatch

LOADED = ("shared_expert", "many_experts", "sinks", "hybrid_with_vision", "vision", "capped")
SPLIT = {
    "llama": ("llama", []),
    "windowed": ("windowed", ["learner.activation_checkpointing=true"]),
    "experts": ("many_experts", ["learner.offload_optimizer=true", "learner.offload_activations=true"]),
    "gspo": ("llama", ["algorithm.variant=gspo", "algorithm.kl_coef=0.1", "learner.pack_tokens=40"]),
    "lora": ("llama", ["model.lora_rank=4"]),
}
SEEING = {
    "frozen tower": ("gemma3", ["learner.sequence_parallel=2"]),
    "split tower": ("qwen3_vl", ["learner.sequence_parallel=2", "images.train_tower=true"]),
    "ranks with unequal images": ("idefics3", ["learner.pack_tokens=1", "images.train_tower=true"]),
}


def counting(read):
    """Opens files, and adds up the bytes that are read from each folder."""

    class Counted(io.FileIO):
        def readinto(self, buffer):
            read[Path(self.name).parent.name] += (count := super().readinto(buffer))
            return count

    return lambda path: io.BufferedReader(Counted(path), 64)


def main(folder, rank):
    def start(kind, *overrides, **options):
        return learner_of(learner_config(folder / kind, f"learner.ranks={rank.count}", *overrides), rank, **options)

    results = {}
    for kind in LOADED:
        learner, batch = start(kind, "train.lr=1e-3"), mixed_batch(folder / kind)
        learner.export(folder / f"{kind} as loaded")
        backward(learner, *batch)
        results[f"whole {kind}"] = gradient_of(learner)
    for name, (kind, overrides) in SPLIT.items():
        learner, seen = start(kind, "learner.sequence_parallel=2", *overrides), []
        learner.policy.blocks[0].register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0].shape[1]))
        metrics = backward(learner, *mixed_batch(folder / kind))
        results[f"split {name}"] = gradient_of(learner), metrics, max(seen)
    for kind, overrides in CRITICS.items():
        learner = start("llama", "learner.sequence_parallel=2", *overrides)
        results[f"critic {kind}"] = ppo_gradient(learner, *mixed_batch(folder / "llama"))

    for name, (family, overrides) in SEEING.items():
        backward(learner := start(family, *overrides), *SeeingBatch(folder / family))
        results[name] = gradient_of(learner)

    learner = start(
        "shared_expert", "train.lr=1e-3", checkpoint=folder / "of one", open_file=counting(read := Counter())
    )
    step(learner, *mixed_batch(folder / "shared_expert"))
    learner.save(folder / "of several")
    rounded = start("llama", "model.precision=bf16", "model.lora_rank=4")
    results |= {"read": dict(read), "bf16": step(rounded, *mixed_batch(folder / "llama", noise=0))}
    if rank.index == 0:
        torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Rank(int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[1], "rendezvous")))
