"""The fused functions between a block's matrix products, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from agl_ray.model.cpu.library import run_kernel


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _apply(_RmsNorm, inputs.contiguous(), _like(inputs, weight), float(epsilon))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) times up."""
    return _apply(_SwiGlu, gate.contiguous(), _like(gate, up))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of `heads`, which is [1, token, head, dim], by angles that are [1, token, dim]."""
    if cos.shape != (1, heads.shape[1], heads.shape[3]):
        raise NotImplementedError("its rotary embedding does not cover whole heads")
    return _apply(_Rotation, heads.contiguous(), _like(heads, cos), _like(heads, sin))


def _apply(function: Any, *arguments: Any) -> Tensor:
    """In a decoding pass, autograd's bookkeeping would take longer than the kernel."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(*arguments)


def _like(first: Tensor, other: Tensor) -> Tensor:
    return (other if other.dtype == first.dtype else other.to(first.dtype)).contiguous()


def _layout(tensor: Tensor) -> tuple[int, int, bool]:
    """Rows, width and whether it is bf16."""
    return tensor.numel() // tensor.shape[-1], tensor.shape[-1], tensor.dtype == torch.bfloat16


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output = torch.empty_like(inputs)
        run_kernel("rms_norm", inputs, weight, output, *_layout(inputs), epsilon)
        return output

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, context.epsilon = inputs
        context.save_for_backward(*tensors)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (inputs, weight), parts = context.saved_tensors, torch.get_num_threads()
        of_inputs, of_weight = torch.empty_like(inputs), torch.zeros(parts, len(weight), dtype=torch.float32)
        tensors = inputs, weight, gradient.contiguous(), of_inputs, of_weight
        run_kernel("rms_norm_backward", *tensors, parts, *_layout(inputs), context.epsilon)
        return of_inputs, of_weight.sum(0).to(weight.dtype), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        run_kernel("swiglu", gate, up, output, *_layout(gate))
        return output

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        of_gate, of_up = torch.empty_like(gate), torch.empty_like(up)
        run_kernel("swiglu_backward", gate, up, gradient.contiguous(), of_gate, of_up, *_layout(gate))
        return of_gate, of_up


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _turned(heads, cos, sin, direction=1.0)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, cos, sin = inputs
        context.save_for_backward(cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _turned(gradient.contiguous(), cos, sin, direction=-1.0), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    output = torch.empty_like(heads)
    run_kernel("rotate", heads, cos, sin, output, *heads.shape[1:], heads.dtype == torch.bfloat16, direction)
    return output
