"""Runs a whole block in two calls of C++. Layer by layer, Python would take a third of a small decoding pass."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from agl_ray.model.cpu.library import run_kernel
from agl_ray.model.cpu.linear import MOST_ROWS, has_kernel_for

DENSE_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def can_decode_whole(block: Any) -> bool:
    return (
        type(block).__name__ in {f"{family}DecoderLayer" for family in DENSE_FAMILIES}
        and block.mlp.config.hidden_act == "silu"
        and all(each.is_contiguous() for each in block.parameters())
        and len({each.dtype for each in block.parameters()}) == 1
        and all(has_kernel_for(each) for each in block.parameters() if each.dim() == 2)
    )


class WholeBlock:
    """The `forward` of a block with the weights that it has now, for passes without gradients."""

    def __init__(self, block: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.stock_forward, self._number = block.forward, attention.layer_idx
        self._tensors = [each.detach() for each in block.parameters()]  # C++ has only their addresses
        self._dim, self._group = attention.head_dim, attention.num_key_value_groups
        self._kv_heads = attention.k_proj.out_features // self._dim
        linears = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        linears_of_mlp = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        norms = block.input_layernorm, block.post_attention_layernorm
        norms_of_heads = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
        self._weights = _Weights(
            *map(_linear, linears + linears_of_mlp),
            *map(_norm, norms + norms_of_heads),
            self._dim,
            _is_bf16(attention.q_proj),
            attention.scaling,
        )

    def __call__(self, hidden_states: Tensor, **options: Any) -> Tensor:
        rows, (cos, sin) = hidden_states.shape[1], options["position_embeddings"]
        if rows > MOST_ROWS or "agl_attend" not in options or cos.shape != (1, rows, self._dim):
            return self.stock_forward(hidden_states, **options)
        hidden, angles = hidden_states.contiguous(), (cos.contiguous(), sin.contiguous())
        query = hidden.new_empty(rows, self._kv_heads, self._group, self._dim, dtype=torch.float32)
        key, value = hidden.new_empty(2, rows, self._kv_heads, self._dim).unbind()
        run_kernel("before_attention", self._weights, hidden, *angles, query, key, value, rows)
        attended = options["agl_attend"](self._number, *(each.transpose(0, 1) for each in (query, key, value)))
        output = torch.empty_like(hidden)
        run_kernel("after_attention", self._weights, hidden, attended.transpose(0, 1).contiguous(), output, rows)
        return output


class _Linear(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "is_bf16")),
    )


class _Norm(ctypes.Structure):
    _fields_ = (
        ("weight", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("width", "is_bf16")),
        ("epsilon", ctypes.c_float),
    )


class _Weights(ctypes.Structure):
    _fields_ = (
        *((name, _Linear) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, _Norm) for name in ("first_norm", "second_norm", "query_norm", "key_norm")),
        *((name, ctypes.c_int64) for name in ("head_dim", "is_bf16")),
        ("scaling", ctypes.c_float),
    )


def _linear(layer: Any) -> _Linear:
    bias = None if layer.bias is None else layer.bias.data_ptr()
    return _Linear(layer.weight.data_ptr(), bias, layer.in_features, layer.out_features, _is_bf16(layer))


def _norm(layer: Any) -> _Norm:
    if layer is None:
        return _Norm()
    return _Norm(layer.weight.data_ptr(), len(layer.weight), _is_bf16(layer), layer.variance_epsilon)


def _is_bf16(layer: Any) -> bool:
    return layer.weight.dtype == torch.bfloat16
