"""One of two learner ranks: python -m tests.support.rank MODEL OUTPUT_FOLDER INDEX"""

import sys
from pathlib import Path

import torch

from agl_ray.learner.learner import Learner
from agl_ray.learner.sharding import Rank
from tests.support.batches import gradient_of, learner_config, mixed_batch

CASES = {
    "tree": [],
    "flat": ["learner.packing=flat"],
    "seven packs": ["learner.pack_tokens=1"],  # an odd number, so one rank needs a filler
}

if __name__ == "__main__":
    model, output, index = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if torch.cuda.is_available():
        torch.cuda.set_device(index)
    rank = Rank(index, 2, output / "rendezvous")
    trajectories, credits = mixed_batch(model)
    gradients = {}
    for name, overrides in CASES.items():
        learner = Learner(learner_config(model, *overrides), rank)
        learner.backward(trajectories, credits)
        gradients[name] = gradient_of(learner)
    learner = Learner(learner_config(model), rank)
    learner.backward(trajectories, {"long": credits["long"]})
    gradients["one sample"] = gradient_of(learner)

    learner = Learner(learner_config(model, "train.lr=1e-3"), rank)
    learner.step(trajectories, {})  # skipped by both, or this hangs
    learner.step(trajectories, credits)
    learner.save(output / "checkpoint")
    learner = Learner(learner_config(model, "model.lora_rank=4", "train.lr=1e-2"), rank)
    learner.step(trajectories, credits)
    learner.export(output / "lora")
    if index == 0:
        torch.save(gradients, output / "gradients.pt")
