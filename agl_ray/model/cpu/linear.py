"""A linear layer that reads its weight where it lies. For a few dozen rows it is twice as quick as torch's."""

import torch
from torch import Tensor

from agl_ray.model.cpu.library import has_kernels, multiplies_bf16, run_kernel

MOST_ROWS = 512  # with more, it pays torch to rearrange the weight first


def has_kernel_for(weight: Tensor) -> bool:
    if not (has_kernels(weight.device) and weight.is_contiguous()):
        return False
    if weight.dtype == torch.bfloat16:
        return multiplies_bf16() and weight.shape[1] % 2 == 0
    return weight.dtype == torch.float32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without a gradient. What the kernel does not cover goes to torch."""
    outputs, width = weight.shape
    rows = inputs.numel() // width
    fits = inputs.shape[-1] == width and all(each is None or each.dtype == weight.dtype for each in (inputs, bias))
    if not (fits and rows <= MOST_ROWS and has_kernel_for(weight)):
        return torch.nn.functional.linear(inputs, weight, bias)
    output, bias = inputs.new_empty(*inputs.shape[:-1], outputs), None if bias is None else bias.contiguous()
    run_kernel(
        "linear", inputs.contiguous(), weight, bias, output, rows, width, outputs, weight.dtype == torch.bfloat16
    )
    return output
