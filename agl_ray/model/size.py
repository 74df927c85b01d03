"""Refuses a model that this machine cannot hold, from its config alone."""

from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agl_ray.config import Config
from agl_ray.types import InputError


def check_fits(folder: Path, config: Config) -> None:
    """Only weights, gradients and optimiser state are counted, so a model that would fit is never refused."""
    try:
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()
    except ValueError as error:
        raise InputError(f"model.name: it is no causal language model: {str(error).splitlines()[0]}") from None
    lora = config.model.lora_rank > 0
    if torch.cuda.is_available():
        # A replica holds the whole model, and the ranks share the rest.
        needed = parameters * max(2, (2 if lora else 16) / config.learner.ranks)
        available, place = torch.cuda.get_device_properties(0).total_memory, "each GPU"
    else:
        needed = parameters * (6 if lora else 16)
        available, place = psutil.virtual_memory().total, "this machine"
    if needed > available:
        raise InputError(
            f"model.name: {config.model.name} has {parameters / 1e9:.1f} billion parameters. Training it takes over "
            f"{needed / 2**30:.0f} GiB of memory, and {place} has {available / 2**30:.0f}. It was not downloaded. "
            f"Choose a smaller model{'' if lora else ', set model.lora_rank'}, or use a larger machine."
        )
