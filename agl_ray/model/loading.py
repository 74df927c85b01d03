"""Loads a causal language model, chooses where and in what precision it runs, and checks that it fits there."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from agl_ray.types import InputError

if TYPE_CHECKING:  # the engines run without pydantic
    from agl_ray.config import Config

_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def pick_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where it is native: emulated, it is about three times slower than fp32."""
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def device_memory(device: torch.device) -> int:
    """The device's memory in bytes. For a CPU, that is the machine's or, if lower, its container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [file.read_text().strip() for file in _CGROUP_LIMITS if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def load_model(folder: Path | str, dtype: torch.dtype | str) -> Any:
    """The model on the CPU, with dropout off."""
    logging.disable_progress_bar()
    # SDPA cannot cap attention scores.
    capped = getattr(AutoConfig.from_pretrained(folder).get_text_config(), "attn_logit_softcapping", None)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager" if capped else None)


def save_model(model: Any, state: dict[str, torch.Tensor], dtype: torch.dtype, folder: Path) -> None:
    """Writes `state`, which is in `dtype`, as the model's weights."""
    model.save_pretrained(folder, state_dict=state)
    config = AutoConfig.from_pretrained(folder)
    config.dtype = dtype  # transformers has written that of the model's own parameters
    config.save_pretrained(folder)


def check_fits(folder: Path, config: "Config") -> None:
    """Refuses a model whose weights, gradients and optimiser state alone are too large. It reads only its config."""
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
