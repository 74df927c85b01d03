"""One of two learner ranks: python -m tests.support.rank MODEL OUTPUT_FOLDER INDEX"""

import subprocess
import sys
from pathlib import Path

import torch

from agl_ray.training.learner.sharding import Rank
from tests.support.batches import backward, gradient_of, learner_config, mixed_batch, step
from tests.support.configs import learner_of

CASES = {
    "tree": [],
    "flat": ["learner.packing=flat"],
    "seven packs": ["learner.pack_tokens=1"],  # an odd number, so one rank needs a filler
}
_PPO = ["algorithm.name=ppo", "algorithm.lam=0.8", "critic.lr=1e-3", "learner.pack_tokens=1"]
CRITICS = {kind: [*_PPO, f"critic.kind={kind}"] for kind in ("head", "separate")}


def run_ranks(module, folder, count):
    ranks = [subprocess.Popen([sys.executable, "-m", module, folder, str(index), str(count)]) for index in range(count)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def ppo_gradient(learner, trajectories, credits):
    """The policy's, once a first step has given the critic something to say."""
    step(learner, trajectories, credits)
    backward(learner, trajectories, credits)
    return gradient_of(learner)


if __name__ == "__main__":
    model, output, index = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if torch.cuda.is_available():
        torch.cuda.set_device(index)
    rank = Rank(index, 2, output / "rendezvous")
    trajectories, credits = mixed_batch(model)
    gradients = {}
    for name, overrides in CASES.items():
        learner = learner_of(learner_config(model, *overrides), rank)
        backward(learner, trajectories, credits)
        gradients[name] = gradient_of(learner)
    learner = learner_of(learner_config(model), rank)
    backward(learner, trajectories, {"long": credits["long"]})
    gradients["one sample"] = gradient_of(learner)
    for kind, overrides in CRITICS.items():
        gradients[kind] = ppo_gradient(learner_of(learner_config(model, *overrides), rank), trajectories, credits)

    learner = learner_of(learner_config(model, "train.lr=1e-3"), rank)
    step(learner, trajectories, {})  # skipped by both, or this hangs
    step(learner, trajectories, credits)
    learner.save(output / "checkpoint")
    learner = learner_of(learner_config(model, "model.lora_rank=4", "train.lr=1e-2"), rank)
    step(learner, trajectories, credits)
    learner.export(output / "lora")
    learner = learner_of(learner_config(model, "model.precision=bf16", "train.lr=0", "train.weight_decay=0"), rank)
    learner.save(output / "dithered")
    if index == 0:
        torch.save(gradients, output / "gradients.pt")
