"""LoRA with peft: adding adapters to a model, and writing them alone or merged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer

from agl_ray.config.schema import PolicyConfig
from agl_ray.model.files import model_folder
from agl_ray.model.loading import load_model, save_model
from agl_ray.training.learner.rounding import add_dither
from agl_ray.types import InputError

_FILE = "adapter_model.safetensors"
_MERGE_FILE = "merge.json"  # ours: the precision in which the merged model was sampled
_PREFIX = "base_model.model."  # peft's files name a weight by its place in a PeftModel


class Lora:
    """Adapters on every linear layer but the head. They are all that stays trainable."""

    def __init__(self, model: Any, config: PolicyConfig, seed: int, saved: Path | None) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        layers = {
            name.rpartition(".")[2]
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
        }
        if not layers:
            raise InputError(f"model.lora_rank: {type(model).__name__} has no linear layers to adapt. Set it to 0.")
        self._scale = config.lora_alpha / config.lora_rank
        self._config = LoraConfig(
            r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=sorted(layers), task_type="CAUSAL_LM"
        )
        torch.manual_seed(seed)  # every rank must start from the same adapters
        inject_adapter_in_model(self._config, model).eval()
        self._layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
        self._config.base_model_name_or_path = config.name
        stored = load_file(saved / _FILE) if saved else None
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float() if stored is None else stored[_file_name(name)]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Makes the model compute what it did before training. peft's own switch would also freeze the adapters."""
        for layer in self._layers:
            layer.set_scale("default", 0)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.set_scale("default", 1)

    def write(self, adapters: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        """Writes a folder that `peft.PeftModel.from_pretrained` reads. `dtype` is that of the merged model."""
        self._config.save_pretrained(str(folder))
        save_file({_file_name(name): tensor for name, tensor in adapters.items()}, folder / _FILE)
        (folder / _MERGE_FILE).write_text(json.dumps({"dtype": str(dtype).removeprefix("torch.")}))

    def merged(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Merges the adapters into `state`, giving the weights of a plain model that computes the same."""
        plain = {}
        for name, tensor in state.items():
            layer, wrapped, kind = name.partition(".base_layer.")
            if kind == "weight":
                down, up = (state[f"{layer}.lora_{part}.default.weight"] for part in "AB")
                tensor = _merge(layer, tensor, down, up, self._scale)
            if ".lora_" not in name:
                plain[f"{layer}.{kind}" if wrapped else name] = tensor
        return plain


def write_merged(adapter: Path, folder: Path) -> None:
    """Merges a saved adapter into its base model, and writes a Hugging Face folder with the sampler's weights."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    dtype = torch.float32  # release 0.1.0 wrote no such file, and merged in fp32
    if (adapter / _MERGE_FILE).exists():
        dtype = getattr(torch, json.loads((adapter / _MERGE_FILE).read_text())["dtype"])
    base = model_folder(config["base_model_name_or_path"])
    model, adapters = load_model(base, dtype), load_file(adapter / _FILE)
    state = model.state_dict()
    for layer in (name.removeprefix(_PREFIX).removesuffix(".lora_A.weight") for name in adapters if ".lora_A." in name):
        down, up = (adapters[f"{_PREFIX}{layer}.lora_{part}.weight"].to(dtype) for part in "AB")
        state[f"{layer}.weight"] = _merge(layer, state[f"{layer}.weight"], down, up, config["lora_alpha"] / config["r"])
    save_model(model, state, dtype, folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _merge(layer: str, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=scale)
    if weight.dtype == torch.bfloat16:  # or rounding would take most of what the adapter adds
        add_dither(layer, merged)
    return merged.to(weight.dtype)


def _file_name(name: str) -> str:
    return _PREFIX + name.replace(".default.", ".")
