"""Makes the layers of a transformers model run on our kernels. Their weights and names stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from agl_ray.model.attention import own_attention
from agl_ray.model.cpu.elementwise import rms_norm, rotate, swiglu

# The families whose layers compute what the functions below do. A test compares each with transformers' own.
FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")


def fuse_layers(model: nn.Module) -> bool:
    """Returns whether the model is of one of the families. Any other is left alone."""
    kinds = {family + kind: kind for family in FAMILIES for kind in ("RMSNorm", "MLP", "Attention")}
    layer: Any
    for layer in model.modules():
        kind = kinds.get(type(layer).__name__)
        if kind == "RMSNorm":
            layer.forward = functools.partial(_norm, layer)
        elif kind == "MLP" and layer.config.hidden_act == "silu":
            layer.forward = functools.partial(_feed_forward, layer)
        elif kind == "Attention":
            layer.forward = functools.partial(_attend, layer, layer.forward)
    return any(type(layer).__name__ in kinds for layer in model.modules())


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _feed_forward(layer: Any, inputs: Tensor) -> Tensor:
    return layer.down_proj(swiglu(layer.gate_proj(inputs), layer.up_proj(inputs)))


def _attend(layer: Any, stock_forward: Callable[..., Any], hidden_states: Tensor, **options: Any) -> Any:
    if "agl_attend" not in options:
        return stock_forward(hidden_states, **options)
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    query, key, value = (project(hidden_states).unflatten(-1, (-1, layer.head_dim)) for project in projections)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = (rotate(heads, *options["position_embeddings"]) for heads in (query, key))
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    output, _ = own_attention(layer, query, key, value, None, scaling=layer.scaling, agl_attend=options["agl_attend"])
    return layer.o_proj(output.flatten(2)), None
