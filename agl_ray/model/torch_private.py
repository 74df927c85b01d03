"""Every use of a private name of torch. tests/compat/test_private_torch.py fails if one moves or changes meaning."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TYPICAL_ROWS = 64  # of a decoding pass
_CLEAN_UP_ONLY = "2"  # by default, NCCL ends the process of a member that has lost a peer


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
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = _CLEAN_UP_ONLY  # each group reads it as it is made
    return backend(store, rank, size, options)


def can_pack(dtype: torch.dtype) -> bool:
    """Whether torch has oneDNN, and oneDNN has this precision here."""
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer with copies of these, the weight in oneDNN's layout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
    bias = None if bias is None else bias.detach().clone()
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
