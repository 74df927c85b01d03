"""The learner's useful FLOP rate on tree packs. `ratio` is its share of a matrix product's, at the worse shape."""

import time

from figures import SEEDS, precision, report, spread
from shapes import groups

from agl_ray.model.loading import pick_device, pick_dtype
from agl_ray.training.learner.meter import matmul_rate, useful_flops
from agl_ray.training.learner.sharding import Rank
from agl_ray.utils.heap import keep_freed_memory
from tests.support.configs import learner_of, load_config

SHAPES = {
    "one_turn": {"count": 16, "size": 4, "briefing": 45, "turns": 1, "reply": 24, "observation": 0},
    "eight_turns": {"count": 1, "size": 8, "briefing": 600, "turns": 8, "reply": 24, "observation": 24},
}


def main() -> None:
    keep_freed_memory()  # as a run's learner does
    learner, device = learner_of(load_config("configs/hello.yaml"), Rank()), pick_device()
    learner.backward(groups(1, 2, 45, 1, 24, 0, seed=0))  # the first pass is slower
    shares, rates = {name: [] for name in SHAPES}, []
    for seed in SEEDS:
        for name, shape in SHAPES.items():
            samples, began = groups(**shape, seed=seed), time.perf_counter()
            learner.backward(samples)
            rate = useful_flops(learner.policy, samples) / (time.perf_counter() - began)
            rates.append(matmul_rate(device, pick_dtype("auto", device)))
            shares[name].append(rate)
    figures = {name: spread(rate / max(rates) for rate in each) for name, each in shares.items()}
    worse = min(each["median"] for each in figures.values())
    report(worse, precision=precision(), matmul_gflops=round(max(rates) / 1e9), **figures)


if __name__ == "__main__":
    main()
