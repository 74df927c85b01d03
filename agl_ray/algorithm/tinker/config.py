"""The config of a Tinker program, and what it means in our config tree."""

import math
import re
from typing import Literal

import chz

from agl_ray import config as native
from agl_ray.algorithm.tinker.env import AGLDatasetBuilder
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.types import InputError

_NEVER = 1e9  # a clip or a norm that nothing reaches
# Renderers that ask for another mode than a chat template has by default.
_OWN_FORMAT = re.compile(r".*_thinking|.*_no_sysprompt|.*_(low|high)_reasoning")


@chz.chz
class Config:
    """The settings of a Tinker program."""

    learning_rate: float
    dataset_builder: AGLDatasetBuilder
    model_name: str
    renderer_name: str
    log_path: str
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    lora_rank: int = 32
    max_tokens: int = 2048
    train_temperature: float = 1.0
    eval_temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    loss_fn: Literal["importance_sampling", "ppo"] = "importance_sampling"
    num_substeps: int = 1
    kl_penalty_coef: float = 0.0
    kl_discount_factor: float = 0.0
    compute_post_kl: bool = False
    remove_constant_reward_groups: bool = False
    concurrency: int = 16
    eval_every: int = 20
    save_every: int = 20
    store_address: str = "http://localhost:4747"
    llm_proxy_port: int = 12306
    llm_proxy_retry_attempts: int = 0
    adapter_from_llm_proxy: bool = False
    adapter_agent_match: str | None = None
    enable_trace: bool = False
    base_url: str | None = None
    load_checkpoint_path: str | None = None
    wandb_project: str | None = None
    wandb_name: str | None = None


def to_native(config: Config, tasks: int, workers: int) -> native.Config:
    builder = config.dataset_builder
    for key, only, reason in (
        ("top_k", -1, "it would bias the gradient"),
        ("top_p", 1, "it would bias the gradient"),
        ("kl_discount_factor", 0, "the KL term is not discounted"),
    ):
        if getattr(config, key) != only:
            raise InputError(f"{key}: {getattr(config, key)} cannot be honoured, since {reason}. Set it to {only}.")
    if _OWN_FORMAT.fullmatch(config.renderer_name):
        raise InputError(
            f"renderer_name: {config.renderer_name!r} cannot be honoured, since prompts follow the model's own chat "
            "template. Name the model's usual renderer, such as 'qwen3'. For other prompts, give as model_name a copy "
            "of the model with another template."
        )
    if config.loss_fn not in ("importance_sampling", "ppo"):
        raise InputError(f"loss_fn: {config.loss_fn!r} is neither 'importance_sampling' nor 'ppo'.")
    clips = {} if config.loss_fn == "ppo" else {"clip_low": 1.0, "clip_high": _NEVER}
    tree = {
        "model": {"name": str(config.model_name), "lora_rank": config.lora_rank},
        "algorithm": {
            "group_size": builder.group_size,
            "divide_by_std": False,
            "aggregation": "token_sum",
            "kl_coef": config.kl_penalty_coef,
            "dual_clip": _NEVER,
            "agent_match": config.adapter_agent_match,
            **clips,
        },
        "train": {
            "steps": builder.n_epochs * (tasks // max(builder.batch_size, 1)),
            "batch_size": builder.batch_size,
            "mini_batches": config.num_substeps,
            "shuffle": builder.shuffle,
            "lr": config.learning_rate,
            "lr_schedule": config.lr_schedule,
            "adam_beta2": 0.95,
            "weight_decay": 0.0,
            "max_grad_norm": _NEVER,
            "val_every": max(config.eval_every, 0),
            "save_every": max(config.save_every, 0),
            "keep_checkpoints": 10**6,  # all
        },
        "sampler": {
            "max_tokens": config.max_tokens,
            "temperature": config.train_temperature,
            "val_temperature": config.eval_temperature,
        },
        "rollout": {
            "workers": workers,
            "concurrency": min(1024, math.ceil(config.concurrency * builder.group_size / max(workers, 1))),
        },
        "run": {"dir": str(config.log_path), "seed": builder.seed},
    }
    try:
        return load_algorithm(tree).config
    except InputError as error:
        raise InputError(f"The Tinker config gives a value that cannot be used.\n{error}") from None
