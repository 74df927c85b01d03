"""The peer: TRL's GRPOTrainer on the hello task, until a batch scores the target. Run by hello.py."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from agl_ray.config import load_config
from agl_ray.config.tasks import load_tasks

# A batch is sampled at once and learned from in this many passes. On a CPU, fewer are no quicker.
PASSES = 16
MAX_STEPS = 30


def main(config_file: str, seed: int, precision: str, target: float, result: Path) -> None:
    config = load_config(config_file)
    tasks = load_tasks("data.train", config.data.train)
    rows = [{"prompt": [{"role": "user", "content": f"Let's play a game. Say you are {t}."}], "task": t} for t in tasks]
    batch_rewards: list[float] = []
    step_seconds: list[float] = []

    def score(reply: str, task: str) -> float:
        if f"i am {task}" in reply or f"i'm {task}" in reply:
            return 1.0
        return -1.0 if f"not {task}" in reply else 0.0

    def reward(completions, task, **_):
        rewards = [score(reply[0]["content"].lower(), name) for reply, name in zip(completions, task, strict=True)]
        batch_rewards.append(sum(rewards) / len(rewards))
        return rewards

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.began = time.perf_counter()

        def on_step_end(self, args, state, control, **_):
            step_seconds.append(time.perf_counter() - self.began)
            control.should_training_stop = batch_rewards[-1] >= target

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=precision == "bf16",
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=config.train.batch_size * config.algorithm.group_size // PASSES,
            gradient_accumulation_steps=PASSES,
            gradient_checkpointing=False,
            num_generations=config.algorithm.group_size,
            max_completion_length=config.sampler.max_tokens,
            temperature=config.sampler.temperature,
            learning_rate=config.train.lr,
            lr_scheduler_type="constant",
            weight_decay=config.train.weight_decay,
            beta=0.0,
            max_steps=MAX_STEPS,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            config.model.name, reward, args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[Stopwatch()]
        ).train()
    result.write_text(json.dumps({"rewards": batch_rewards, "seconds": step_seconds}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], float(sys.argv[4]), Path(sys.argv[5]))
