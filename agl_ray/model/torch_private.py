"""Every use of a private name of torch. tests/compat/test_private_torch.py fails if one moves or changes meaning."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_TYPICAL_ROWS = 64  # of a decoding pass


def softmax_backward(gradient: Tensor, probabilities: Tensor) -> Tensor:
    """The gradient of a softmax over the last dimension. The same from public operations is about a fifth slower."""
    return torch._softmax_backward_data(gradient, probabilities, -1, probabilities.dtype)


def new_process_group(store: dist.Store, rank: int, size: int, timeout: timedelta, cpu_address: str | None) -> Any:
    """A group apart from the default one: gloo, listening at `cpu_address`, or NCCL if that is None."""
    backend: Any = dist.ProcessGroupNCCL if cpu_address is None else dist.ProcessGroupGloo
    if cpu_address is None:
        options = backend.Options()
    else:
        options = backend._Options()
        options._devices = [backend.create_device(hostname=cpu_address)]
    options._timeout = timeout
    return backend(store, rank, size, options)


class PackedLinear(nn.Module):
    """A linear layer with its weight in oneDNN's layout. A plain layer rearranges the weight again in every pass."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def pack_linear_layers(model: nn.Module) -> None:
    """Speeds up decoding on a CPU. Does nothing where torch has no oneDNN, or oneDNN lacks the model's precision."""
    if not torch.backends.mkldnn.is_available():
        return
    if next(model.parameters()).dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, PackedLinear(layer))
    for parameter in model.parameters():  # one that stayed mapped would keep the whole file in memory
        parameter.data = parameter.data.clone()
