"""Attention masks for prefix trees: dense for SDPA, block-sparse for FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from agl_ray.model.loading import attention_windows


def tree_masks(config: Any, subtree_end: Tensor, depths: Tensor, dtype: torch.dtype) -> Any:
    """The `attention_mask` for a transformers model: one mask, or a dict of them if its layers differ."""
    size = len(subtree_end)
    masks: dict[str, Any] = {}
    for kind, window in attention_windows(config).items():
        sees = _visibility(subtree_end, depths, window)
        if config._attn_implementation == "flex_attention":
            create = _compiled_block_mask() if subtree_end.is_cuda else create_block_mask
            masks[kind] = create(sees, None, None, size, size, device=subtree_end.device)
        else:
            nodes = torch.arange(size, device=subtree_end.device)
            visible = sees(None, None, nodes[:, None], nodes[None, :])
            masks[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]
    return masks if len(masks) > 1 else masks.popitem()[1]


@functools.cache
def _compiled_block_mask() -> Callable[..., Any]:
    """Uncompiled, it builds the dense mask first: 10 bytes for each pair of nodes."""
    return torch.compile(create_block_mask)


def _visibility(subtree_end: Tensor, depths: Tensor, window: int | None) -> Callable[..., Tensor]:
    def sees(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (key <= query) & (query < subtree_end[key])
        # A window counts steps up the tree, not slots in the row.
        return ancestor if window is None else ancestor & (depths[query] - depths[key] < window)

    return sees
