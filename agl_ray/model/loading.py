"""Loads a causal language model, and chooses where and in what precision it runs."""

from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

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
    """In bytes. For a CPU, the machine's or its container's limit."""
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


def attention_windows(config: Any) -> dict[str, int | None]:
    """The window of each kind of layer in the model; None sees the whole history.

    Raises NotImplementedError for layers such as Mamba, convolution or linear attention. They carry state along the
    row and ignore masks, so sequences that share a row would leak into one another.
    """
    window = getattr(config, "sliding_window", None)
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = set(layer_kinds(config))
    if others := kinds - set(windows):
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")
    return {kind: windows[kind] for kind in kinds}


def layer_kinds(config: Any) -> list[str]:
    listed = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(listed or [uniform] * config.num_hidden_layers)
