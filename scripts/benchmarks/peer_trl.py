"""TRL's GRPOTrainer at the settings of one of our configs."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from datasets import Dataset
from figures import precision
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from agl_ray.config import Config


def train(
    config: Config, rows: list[dict], score: Callable, rows_a_pass: int, target: float, result: Path, **options: object
) -> None:
    """Until a batch scores `target`. Writes each step's reward and seconds."""
    rewards: list[float] = []
    seconds: list[float] = []

    def reward(**columns):
        scores = score(**columns)
        rewards.append(sum(scores) / len(scores))
        return scores

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.began = time.perf_counter()

        def on_step_end(self, args, state, control, **_):
            seconds.append(time.perf_counter() - self.began)
            control.should_training_stop |= rewards[-1] >= target

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=precision() == "bf16",
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=rows_a_pass,
            gradient_accumulation_steps=config.train.batch_size * config.algorithm.group_size // rows_a_pass,
            gradient_checkpointing=False,
            num_generations=config.algorithm.group_size,
            max_completion_length=config.sampler.max_tokens,
            temperature=config.sampler.temperature,
            learning_rate=config.train.lr,
            lr_scheduler_type="constant",
            weight_decay=config.train.weight_decay,
            beta=0.0,
            max_steps=config.train.steps,
            seed=config.run.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        tasks = Dataset.from_list(rows)
        trainer = GRPOTrainer(config.model.name, reward, arguments, tasks, callbacks=[Stopwatch()], **options)
        trainer.train()
        trainer.save_model()
    result.write_text(json.dumps({"rewards": rewards, "seconds": seconds}))
