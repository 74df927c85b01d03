"""A linear layer that reads its weight where it lies. For a few dozen rows it is twice as quick as torch's."""

import torch
from torch import Tensor

from agl_ray.model.cpu.library import has_kernels, run_kernel

MOST_ROWS = 512  # with more, it pays torch to rearrange the weight first


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without a gradient. What the kernel does not cover goes to torch."""
    outputs, width = weight.shape
    rows = inputs.numel() // width
    fits = inputs.dtype == weight.dtype == torch.float32 and inputs.shape[-1] == width and weight.is_contiguous()
    if not (fits and rows <= MOST_ROWS and has_kernels(weight.device)):
        return torch.nn.functional.linear(inputs, weight, bias)
    output = inputs.new_empty(*inputs.shape[:-1], outputs)
    run_kernel("linear", inputs.contiguous(), weight, output, rows, width, outputs)
    return output if bias is None else output.add_(bias)
