"""The learner's LoRA adapters: where they start, and how they are written, alone or merged."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoTokenizer

from agl_ray.model import adapters
from agl_ray.model.files import model_folder
from agl_ray.model.storage import Bucket, Spans, StoredModel, write_tensors
from agl_ray.model.tensor_files import TensorFiles
from agl_ray.training.learner.checkpoint import Saved, Snapshot
from agl_ray.training.learner.rounding import add_dither
from agl_ray.types import InputError

if TYPE_CHECKING:
    from agl_ray.config.schema import PolicyConfig

_MERGE_FILE = "merge.json"  # ours: the precision of the run, and so of the merged model


class Lora:
    """Adapters on the linear layers of the blocks. They are all that stays trainable."""

    def __init__(self, model: Any, config: PolicyConfig, seed: int, saved: Saved | None) -> None:
        self._seed, self._files = seed, None
        self._settings = adapters.adapter_settings(model, config.name, config.lora_rank, config.lora_alpha)
        self._usual_layers = set(self._settings["target_modules"])
        if saved:  # an earlier release may have adapted other layers
            self._settings = saved.read_json(f"adapter/{adapters.CONFIG_FILE}")
            self._files = TensorFiles([saved.folder / "adapter" / adapters.WEIGHTS_FILE], saved.open_file)
        self._layers = adapters.add_adapters(model, self._settings)
        self._shapes = {name: each.shape for name, each in model.named_parameters() if adapters.is_adapter(name)}
        self.notices = []
        if any(".experts." in name for name, _ in model.named_parameters()) and not self._adapts_experts:
            self.notices.append("LoRA adapts this model's attention and shared layers, but not its routed experts.")

    @property
    def _adapts_experts(self) -> bool:
        return any(".experts." in name for name in self._shapes)

    def read(self, spans: Spans) -> Iterator[tuple[str, Tensor]]:
        """The adapters' first values. Fresh ones are drawn as in peft, and alike for any number of ranks."""
        for name, span in spans.items():
            shape = self._shapes[name]
            if self._files:
                yield name, self._files.read(adapters.name_in_file(name), span)
            elif ".lora_B." in name:
                yield name, torch.zeros(len(span))
            else:
                random, bound = torch.Generator().manual_seed(zlib.crc32(name.encode(), self._seed)), shape[1] ** -0.5
                yield name, torch.empty(shape.numel()).uniform_(-bound, bound, generator=random)[span.start : span.stop]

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

    def snapshot(self, weights: Bucket, dtype: torch.dtype, stored: StoredModel | None) -> Snapshot:
        """A folder that `peft.PeftModel.from_pretrained` reads. Given `stored`, its layers have their files' names."""
        settings, is_writer = self._settings, dist.get_rank() == 0
        if stored:
            if unusual := {name.partition(".lora_")[0] for name in weights} - self._usual_layers:
                raise InputError(
                    f"sampler.engine: this run's adapters cover {min(unusual)}, which vLLM is not set up to adapt. "
                    "Set sampler.engine=torch, or export the model and train that in a new run.dir."
                )
            weights = {_as_stored(name, stored): each for name, each in weights.items()}
            settings = settings | {"target_modules": sorted({name.partition(".lora_")[0] for name in weights})}

        def write(folder: Path) -> None:
            if is_writer:
                named = {adapters.name_in_file(name): each for name, each in weights.items()}
                write_tensors(named, folder / adapters.WEIGHTS_FILE)
                (folder / adapters.CONFIG_FILE).write_text(json.dumps(settings, indent=2))
                (folder / _MERGE_FILE).write_text(json.dumps({"dtype": str(dtype).removeprefix("torch.")}))

        return write


def _as_stored(name: str, stored: StoredModel) -> str:
    layer, mark, rest = name.partition(".lora_")
    return stored.stored_name(f"{layer}.weight").removesuffix(".weight") + mark + rest


@torch.no_grad()
def write_merged(adapter: Path, folder: Path) -> None:
    """Merges a saved adapter into its base model, and writes a Hugging Face folder. It holds one file at a time."""
    settings, dtype = adapters.read_settings(adapter), torch.float32  # release 0.1.0 merged in fp32
    if (adapter / _MERGE_FILE).exists():
        dtype = getattr(torch, json.loads((adapter / _MERGE_FILE).read_text())["dtype"])
    base = model_folder(settings["base_model_name_or_path"])
    stored, saved = StoredModel(base), TensorFiles([adapter / adapters.WEIGHTS_FILE])
    model = stored.empty_model()
    layers = adapters.add_adapters(model, settings)
    for name, parameter in model.named_parameters():
        if adapters.is_adapter(name):
            _swap_in(parameter, saved.read_whole(adapters.name_in_file(name)).to(dtype).float())
    files = stored.plan_files(dtype, writers=1)
    buckets = stored.stored_buckets(functools.partial(_merged_weight, stored, model, layers, dtype))
    tensors = (each for bucket in buckets for each in bucket.items())
    for file, own in groupby(tensors, key=lambda each: files[each[0]]):
        write_tensors(dict(own), folder / file)
    stored.write_description(folder, dtype, files)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _merged_weight(stored: StoredModel, model: Any, layers: list[Any], dtype: torch.dtype, name: str) -> Tensor:
    weight = stored.read_whole(name)
    path, _, own_name = name.rpartition(".")
    layer = model.get_submodule(path)
    inner = layer.get_base_layer() if layer in layers else layer
    if not isinstance(parameter := getattr(inner, own_name), nn.Parameter):
        return weight
    changing = [each for each in layer.modules() if each in layers and each.get_base_layer() is inner]
    changing = [each for each in changing if getattr(each, "parameter_name", "weight") == own_name]
    if not changing:
        return weight.to(dtype)
    _swap_in(parameter, weight.to(dtype).float())
    for each in changing:
        each.merge()
    merged = parameter.detach()
    setattr(inner, own_name, nn.Parameter(parameter.to("meta")))
    if dtype == torch.bfloat16:  # or rounding would take most of what the adapter adds
        add_dither(path, merged)
    return merged.to(dtype)


def _swap_in(parameter: nn.Parameter, values: Tensor) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
