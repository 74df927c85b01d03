"""The attention layers of a transformers model: their kinds, and a hook for our own attention.

With `OWN_ATTENTION` set, a forward pass brings its attention function as the argument `agl_attend`. That gets the
layer's number, scaled queries [KV head, token, query head of it, dim], and keys and values [KV head, token, dim]. It
returns the shape of the queries, in the precision of the values.

A pass may bring `agl_kernel` instead, which gets transformers' own arguments, less the mask.

Queries and scores are in fp32. Some models have scores in the hundreds, which bf16 would round to whole numbers.
"""

import importlib
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

OWN_ATTENTION = "agl"


def own_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    if kernel := options.pop("agl_kernel", None):
        return kernel(module, query, key, value, **options), None
    if "agl_attend" not in options or key.shape != value.shape:
        raise NotImplementedError("its attention layers do not follow transformers' attention interface")
    if extras := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {extras[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).float() * scale
    output = options["agl_attend"](module.layer_idx, grouped, key[0], value[0])
    return output.transpose(0, 1).flatten(1, 2)[None], None


AttentionInterface.register(OWN_ATTENTION, own_attention)


def attention_in_use(config: Any) -> str:
    """Such as "sdpa". This and `supports_flex_attention` are our only uses of private names of transformers."""
    return config._attn_implementation


def set_text_attention(model: Any, name: str) -> None:
    """A vision tower keeps its own."""
    model.set_attn_implementation({"text_config": name} if "text_config" in model.config.sub_configs else name)


def supports_flex_attention(model: Any) -> bool:
    return model._supports_flex_attn


def ignores_window(config: Any) -> bool:
    """Whether the config has a `sliding_window` that transformers' code for its architecture never applies."""
    if not getattr(config, "sliding_window", None):
        return False
    code = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    return not hasattr(code, "create_sliding_window_causal_mask")


def attention_windows(config: Any) -> dict[str, int | None]:
    """The window of each kind of layer in the model; None sees the whole history.

    Raises NotImplementedError for layers such as Mamba, convolution or linear attention. They carry state along the
    row and ignore masks, so sequences that share a row would leak into one another.
    """
    window = getattr(config, "sliding_window", None)
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = set(layer_kinds(config))
    if others := kinds - set(windows):
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")
    return {kind: windows[kind] for kind in kinds}


def layer_kinds(config: Any) -> list[str]:
    listed = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(listed or [uniform] * config.num_hidden_layers)
