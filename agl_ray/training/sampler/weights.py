"""Changes the weights of the torch engine's model, without building the model again."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from agl_ray.model import adapters
from agl_ray.model.cpu.decoding import WholeBlock, can_decode_whole
from agl_ray.model.cpu.linear import has_kernel_for, linear
from agl_ray.model.files import weight_files
from agl_ray.model.torch_private import can_pack, packed_linear


def drop_weights(model: nn.Module) -> None:
    """Frees their memory, and keeps their names, shapes and types."""
    for layer in model.modules():
        _drop_own_weights(layer)
        if type(layer) is nn.Linear or isinstance(layer.forward, WholeBlock):
            vars(layer).pop("forward", None)  # it holds them too


def map_weights(model: Any, folder: str, device: torch.device) -> bool:
    """Gives a model its weights back. On a CPU they stay in the files' pages, which the whole machine shares.

    Returns False if the files name or shape them otherwise. transformers converts those as it builds a model.
    """
    stored: dict[str, torch.Tensor] = {}
    for file in weight_files(Path(folder)):
        stored |= load_file(Path(folder, file))
    return assign_weights(model, stored, device)


def assign_weights(model: Any, weights: dict[str, torch.Tensor], device: torch.device) -> bool:
    """Returns whether they are all of the model's weights, and nothing else."""
    wanted = model.state_dict()
    if not all(name in wanted and tensor.shape == wanted[name].shape for name, tensor in weights.items()):
        return False
    state = {name: tensor.to(device, wanted[name].dtype) for name, tensor in weights.items()}
    model.load_state_dict(state, strict=False, assign=True)
    if _lacks_weights(model):  # a head that is stored stays as it is, even if the config says that it is tied
        model.tie_weights()
    return not _lacks_weights(model)


def load_adapter(model: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
    """The model computes the adapter beside its own layers, whose weights stay as they are."""
    if not any(adapters.is_adapter(name) for name, _ in model.named_parameters()):
        adapters.add_adapters(model, adapters.read_settings(folder))
        for layer in model.modules():
            if isinstance(layer.forward, WholeBlock):  # it would pass the adapters by
                layer.forward = layer.forward.stock_forward
    stored = load_file(folder / adapters.WEIGHTS_FILE)
    names = [name for name, _ in model.named_parameters() if adapters.is_adapter(name)]
    state = {name: stored[adapters.name_in_file(name)].to(device, dtype, copy=True) for name in names}
    model.load_state_dict(state, strict=False, assign=True)


def _lacks_weights(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def speed_up_decoding(model: Any) -> None:
    """For a CPU, where a plain linear layer rearranges its weight again in every pass."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    if all(has_kernel_for(layer.weight) for layer in layers):
        for layer in layers:
            layer.forward = functools.partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]
        for block in filter(can_decode_whole, model.modules()):
            block.forward = WholeBlock(block)
    elif can_pack(model.dtype):
        for layer in layers:
            layer.forward = packed_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
            _drop_own_weights(layer)
        for parameter in model.parameters():  # one that stayed mapped would keep the whole file in memory
            parameter.data = parameter.data.clone()


def _drop_own_weights(layer: nn.Module) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        setattr(layer, name, nn.Parameter(parameter.to("meta"), requires_grad=False))
