"""Builds a causal language model, with or without its weights, and chooses where and in what precision it runs."""

from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.utils import logging

from agl_ray.model.attention import ignores_window
from agl_ray.types import InputError

NO_HUB_KERNELS = {"use_kernels": False}  # or transformers may fetch code from the hub, and run it
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")

ORDINARY_ID = 300  # for self-checks. Lower ids are often control tokens, on which bf16's rounding has wild effects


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


def read_config(folder: Path | str) -> Any:
    """The model's config, without a window that its architecture does not apply."""
    config = AutoConfig.from_pretrained(folder)
    if ignores_window(config.get_text_config()):
        config.get_text_config().sliding_window = None
    return config


def load_model(folder: Path | str, dtype: torch.dtype) -> Any:
    """The model on the CPU, with dropout off."""
    logging.disable_progress_bar()
    config = read_config(folder)
    options = {"dtype": dtype, "attn_implementation": _stock(config), **NO_HUB_KERNELS}
    # We sample by ourselves, and transformers warns of a greedy export's settings.
    return _auto_class(config).from_pretrained(folder, config=config, generation_config=GenerationConfig(), **options)


def meta_model(config: Any) -> Any:
    """The model's shapes alone, in fp32 on the meta device."""
    with torch.device("meta"):
        return _from_config(config)


def empty_model(config: Any) -> Any:
    """A model that lacks only its weights. Its buffers, some of which no file holds, are real."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = _from_config(config)
    model.tie_weights()
    return model


def _from_config(config: Any) -> Any:
    return _auto_class(config).from_config(config, dtype=torch.float32, attn_implementation=_stock(config)).eval()


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText  # some, such as Mistral Small 3.1, have no class for their text alone
    raise InputError(f"model.name: a {config.model_type} model is no causal language model. Choose another.")


def _stock(config: Any) -> str | None:
    """Which of transformers' own attentions to use. SDPA, the default, cannot cap scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
