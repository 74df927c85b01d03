"""The peer: TRL's GRPOTrainer on the hello task, until a batch scores the target. Run by hello.py."""

import sys
from pathlib import Path

from hello import MAX_STEPS
from peer_trl import train

from agl_ray.config.tasks import load_tasks
from tests.support.configs import load_config

ROWS_A_PASS = 4  # on a CPU, more are no quicker


def score(reply: str, task: str) -> float:
    if f"i am {task}" in reply or f"i'm {task}" in reply:
        return 1.0
    return -1.0 if f"not {task}" in reply else 0.0


def scores(completions, task, **_):
    return [score(reply[0]["content"].lower(), name) for reply, name in zip(completions, task, strict=True)]


if __name__ == "__main__":
    file, seed, target, result = sys.argv[1:]
    config = load_config(file, [f"run.seed={seed}", f"train.steps={MAX_STEPS}"])
    tasks = load_tasks("data.train", config.data.train)
    rows = [{"prompt": [{"role": "user", "content": f"Let's play a game. Say you are {t}."}], "task": t} for t in tasks]
    train(config, rows, scores, ROWS_A_PASS, float(target), Path(result))
