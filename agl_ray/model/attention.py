"""Lets a forward pass of stock transformers bring its own attention, as the argument `agl_attend`.

That gets the layer's number, scaled queries [KV head, token, query head of it, dim], and keys and values
[KV head, token, dim]. It returns the shape of the queries, in the precision of the values.

Queries and scores are in fp32. Some models have scores in the hundreds, which bf16 would round to whole numbers.
"""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

OWN_ATTENTION = "agl"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    if "agl_attend" not in options or key.shape != value.shape:
        raise NotImplementedError("its attention layers do not follow transformers' attention interface")
    if extras := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {extras[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous().float() * scale
    output = options["agl_attend"](module.layer_idx, grouped, key[0], value[0])
    return output.transpose(0, 1).flatten(1, 2)[None], None


AttentionInterface.register(OWN_ATTENTION, _attention)
