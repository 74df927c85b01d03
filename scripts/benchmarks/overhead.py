"""A step of hello through Ray, HTTP and the store, beside the same work by an engine and a learner in one process.

The second step is timed, since the first is slower on both sides. The lone process samples replies of the same lengths,
and learns from the run's own. `ratio` is its time over the run's.
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from figures import SEEDS, precision, report, spread
from training import rollouts_by_step, train

from agl_ray.training.learner.sharding import Rank
from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.types.calls import Sampling
from agl_ray.types.training import Credit, Trajectory
from agl_ray.utils.heap import keep_freed_memory
from tests.support.configs import learner_of, load_config

CONFIG = "configs/hello.yaml"


def credits(rollouts: list[dict]) -> dict[str, Credit]:
    rewards = defaultdict(list)
    for each in rollouts:
        rewards[each["group_id"]].append(each["reward"])
    return {
        each["rollout_id"]: Credit(each["reward"] - statistics.mean(rewards[each["group_id"]]), 1 / len(rollouts))
        for each in rollouts
    }


async def in_one_process(steps: dict[int, list[dict]], folder: Path) -> float:
    config = load_config(CONFIG)
    engine = start_engine(EngineSettings("torch", config.model.name, "auto", 8192, 0.5, shares_gpu=False))
    learner = learner_of(config, Rank())
    for number, rollouts in sorted(steps.items()):
        trajectories = {each["rollout_id"]: Trajectory(each["rollout_id"], each["calls"]) for each in rollouts}
        calls, began = [call for each in rollouts for call in each["calls"]], time.perf_counter()
        await asyncio.gather(
            *(
                engine.generate(call.prompt_ids, Sampling(len(call.output_ids), 1.0, n, ()))
                for n, call in enumerate(calls)
            )
        )
        learner.learn(trajectories, [credits(rollouts)])
        learner.version = number
        learner.export(weights := folder / f"weights-{number}")
        await engine.load(str(weights))
        seconds = time.perf_counter() - began
    engine.close()
    return seconds


def main() -> None:
    keep_freed_memory()  # as a run's learner does
    pairs = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as name:
            run = Path(name, "run")
            step = train(CONFIG, run, f"run.seed={seed}", "train.steps=2", "data.val=null")[-1]
            pairs.append((step["time/step_s"], asyncio.run(in_one_process(rollouts_by_step(run), Path(name)))))
        times = (f"{key}={value:.2f}" for key, value in step.items() if key.startswith("time/"))
        print(f"seed {seed}: alone {pairs[-1][1]:.2f} s; on Ray", *times, flush=True)
    extra = spread(on_ray / alone - 1 for on_ray, alone in pairs)
    report(1 / (1 + extra["median"]), precision=precision(), overhead=extra, step_s=spread(each for each, _ in pairs))


if __name__ == "__main__":
    main()
