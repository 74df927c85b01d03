"""LoRA adapters with peft: adding them to a model, their files, and merging them. Learner and engine share this."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from agl_ray.types import InputError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."  # peft's files name a weight by its place in a PeftModel
_ROUTERS = ("gate", "router", "shared_expert_gate")  # they choose among experts, and vLLM cannot adapt them all


def adapted_layers(model: Any) -> list[str]:
    """The paths of the linear layers that compute the model's text, less its head and its routers."""
    of_text = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [
        path
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer in of_text and path.rpartition(".")[2] not in _ROUTERS
    ]
    if not layers:
        raise InputError(f"model.lora_rank: {type(model).__name__} has no linear layers to adapt. Set it to 0.")
    return layers


def adapter_settings(model: Any, name: str, rank: int, alpha: float) -> dict[str, Any]:
    """The contents of `adapter_config.json`."""
    described = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": name, "bias": "none"}
    # By whole paths, since peft takes a bare `up_proj`, or a pattern that matches one, to mean the joined experts too.
    return described | {"r": rank, "lora_alpha": alpha, "target_modules": adapted_layers(model)}


def add_adapters(model: Any, settings: dict[str, Any]) -> list[Any]:
    """Leaves only the adapters trainable, and without values. Returns the layers that have one."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    config = LoraConfig.from_peft_type(**settings | {"inference_mode": False})
    inject_adapter_in_model(config, model, low_cpu_mem_usage=True).eval()
    return [layer for layer in model.modules() if isinstance(layer, LoraLayer)]


def read_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG_FILE).read_text())


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def name_in_file(name: str) -> str:
    """Of an adapter's weight."""
    return _PREFIX + name.replace(".default.", ".")


def name_without_adapters(name: str) -> str:
    """Of a weight of the model itself, which peft has wrapped."""
    return name.replace(".base_layer", "")
