"""The weights of a learner with one rank. It has nothing to gather, so it computes on them where they lie."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from agl_ray.model.cpu.linear import linear
from agl_ray.model.storage import ReadSpans
from agl_ray.training.learner.policy import Policy


class WholeWeights:
    """In fp32 the model's parameters are the master weights. In bf16 they are a copy, renewed once per update."""

    def __init__(
        self, policy: Policy, read: ReadSpans, device: torch.device, dtype: torch.dtype, offloads: bool
    ) -> None:
        """`policy` has no weights yet. If it `offloads`, the master weights and their gradient stay in host memory."""
        self._policy, self._offloads = policy, offloads
        parameters = dict(policy.model.named_parameters())
        loaded: dict[str, Tensor] = {}
        for name, flat in read({name: range(each.numel()) for name, each in parameters.items()}):
            parameter, values = parameters[name], flat.view(parameters[name].shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(values.to(device, dtype), parameter.requires_grad))
            if parameter.requires_grad and dtype == torch.float32 and not offloads:
                loaded[name] = parameter
            elif parameter.requires_grad:
                loaded[name] = values.to("cpu" if offloads else device, torch.float32, copy=True).requires_grad_()
                # On a CPU it is kept for good, since fresh pages in each step would cost more than the arithmetic.
                buffer = torch.empty_like(loaded[name]) if device.type == "cpu" else None
                parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, loaded[name], buffer))
        self._masters = {name: loaded[name] for name in parameters if name in loaded}
        policy.to(device)
        if device.type == "cpu" and dtype == torch.float32 and not offloads:
            _keep_gradient_buffers(policy)

    def masters(self) -> dict[str, Tensor]:
        return self._masters

    def state(self) -> dict[str, Tensor]:
        return self._policy.model.state_dict(keep_vars=True)

    @torch.no_grad()
    def follow_masters(self) -> None:
        for name, parameter in self._policy.model.named_parameters():
            if self._masters.get(name, parameter) is not parameter:
                parameter.copy_(self._masters[name])

    def move(self, device: torch.device) -> None:
        self._policy.to(device)
        for master in () if self._offloads else self._masters.values():
            master.data = master.data.to(device)


def _move_gradient(master: Tensor, buffer: Tensor | None, parameter: Tensor) -> None:
    """So that the packs' gradients add up in fp32."""
    assert parameter.grad is not None
    gradient = parameter.grad.to(master.device)
    if master.grad is not None:
        master.grad.add_(gradient)
    else:
        master.grad = gradient.float() if buffer is None else buffer.copy_(gradient)
    parameter.grad = None


def _keep_gradient_buffers(policy: Policy) -> None:
    """Linear layers and embeddings get memory for their gradient, for good, and add to it in place.

    Autograd would write each pack's gradient to fresh memory, and then add it.
    """
    buffers: dict[Tensor, Tensor] = {}  # tied weights share one
    layer: Any
    for layer in policy.modules():
        forward = {nn.Linear: _linear, nn.Embedding: _embedding}.get(type(layer))
        if forward and layer.weight.requires_grad:
            buffer = buffers.setdefault(layer.weight, torch.empty_like(layer.weight))
            layer.forward = functools.partial(forward, layer, buffer)


def _embedding(layer: Any, buffer: Tensor, ids: Tensor) -> Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx, buffer)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding_id: int | None, buffer: Tensor) -> Tensor:
        context.save_for_backward(ids)
        context.weight, context.padding_id, context.buffer = weight, padding_id, buffer
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        (ids,), weight = context.saved_tensors, context.weight
        if context.padding_id is not None:  # as in torch, the padding token's embedding is not trained
            gradient = gradient.masked_fill((ids == context.padding_id)[..., None], 0)
        if weight.grad is None:
            weight.grad = context.buffer.zero_()
        weight.grad.index_add_(0, ids.flatten().long(), gradient.flatten(0, -2))
        return None, None, None, None


def _linear(layer: Any, buffer: Tensor, inputs: Tensor) -> Tensor:
    return _Linear.apply(inputs, layer.weight, layer.bias, buffer)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        context.weight, context.buffer = weight, buffer
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        (inputs,), weight, rows = context.saved_tensors, context.weight, gradient.flatten(0, -2)
        if weight.grad is None:
            weight.grad = torch.mm(rows.T, inputs.flatten(0, -2), out=context.buffer)
        else:
            weight.grad.addmm_(rows.T, inputs.flatten(0, -2))
        for_inputs, _, for_bias, _ = context.needs_input_grad
        return gradient @ weight if for_inputs else None, None, rows.sum(0) if for_bias else None, None
