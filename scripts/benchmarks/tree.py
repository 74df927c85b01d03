"""The learner's time on real ScienceWorld groups: as trees, as rows of merged turns, and as one row a call."""

import json
import tempfile
import time
from pathlib import Path

from training import rollouts_by_step, train

from agl_ray.training.learner.sharding import Rank
from agl_ray.training.rl.samples import Sample
from agl_ray.types.calls import Call
from tests.support.configs import learner_of, load_config

CONFIG = "configs/scienceworld_cpu.yaml"
# The published EMPO2 task, prompts and group size. Episodes are shorter, so that one row a call takes only minutes.
SETTINGS = [
    "algorithm.group_size=8",
    "agent_config.max_steps=10",
    "train.batch_size=1",
    "train.steps=1",
    "data.val=null",
]


def sample_calls(folder: Path) -> list[tuple[str, Call]]:
    (tasks := folder / "tasks.jsonl").write_text(json.dumps({"sub_task_name": "power-component", "variation_idx": 0}))
    train(CONFIG, folder / "run", *SETTINGS, f"data.train={tasks}")
    return [(each["rollout_id"], call) for each in rollouts_by_step(folder / "run")[1] for call in each["calls"]]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        calls = sample_calls(Path(folder))
    figures = {"calls": len(calls)}
    for way, packing in (("tree", "tree"), ("merged", "flat"), ("row_a_call", "flat")):
        # Turns merge only within a rollout, so a call that is its own rollout is its own row.
        samples = [
            Sample(str(n) if way == "row_a_call" else name, call, 1.0, 1.0) for n, (name, call) in enumerate(calls)
        ]
        learner = learner_of(load_config(CONFIG, [f"learner.packing={packing}"]), Rank())
        learner.backward(samples[:1])  # the first pass is slower
        began = time.perf_counter()
        tokens = learner.backward(samples)["tokens/computed"]
        figures |= {f"{way}_s": time.perf_counter() - began, f"{way}_tokens": tokens}
    ratios = {
        key: figures[f"{way}_s"] / figures["tree_s"] for key, way in (("ratio", "merged"), ("row_ratio", "row_a_call"))
    }
    print(json.dumps({name: round(value, 2) for name, value in (ratios | figures).items()}))


if __name__ == "__main__":
    main()
