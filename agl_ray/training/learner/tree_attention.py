"""Attention over a prefix tree, where a node sees only itself and its ancestors.

`TreeAttention` is our own, for CPUs. `FlexTreeAttention` is for GPUs. `dense_masks` serve any other attention.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from transformers.integrations.flex_attention import flex_attention_forward

from agl_ray.model.attention import attention_windows, layer_kinds
from agl_ray.model.cpu.attention import BLOCK_TOKENS, Block, BlockAttention
from agl_ray.model.cpu.library import has_kernels
from agl_ray.model.torch_private import softmax_backward

BLOCK_NODES = 128  # without the kernel
# Past dynamo's own limit of 8, FlexAttention would build dense scores for good: 137 GB a layer at 32k tokens.
MOST_COMPILATIONS = 128


class Tree(NamedTuple):
    """For each node of a pack, in depth-first order."""

    subtree_end: Tensor
    depths: Tensor
    newest_seen: Tensor  # the node itself, or the last of its image in a model whose image tokens see each other


def dense_masks(config: Any, tree: Tree, dtype: torch.dtype) -> Any:
    """The `attention_mask` for a transformers model: one mask, or a dict of them if its layers differ."""
    nodes, masks = torch.arange(len(tree.depths), device=tree.depths.device), {}
    for kind, window in attention_windows(config).items():
        visible = _visibility(tree, window)(None, None, nodes[:, None], nodes[None, :])
        masks[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]
    return masks if len(masks) > 1 else masks.popitem()[1]


class FlexTreeAttention:
    """One pack's `agl_kernel`. It raises if FlexAttention cannot be compiled again."""

    def __init__(self, config: Any, tree: Tree) -> None:
        create, size = _compiled_block_mask() if tree.depths.is_cuda else create_block_mask, len(tree.depths)
        with _always_compiled():
            masks = {
                kind: create(_visibility(tree, window), None, None, size, size, device=tree.depths.device)
                for kind, window in attention_windows(config).items()
            }
        self._masks = [masks[kind] for kind in layer_kinds(config)]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        with _always_compiled():
            return flex_attention_forward(module, query, key, value, self._masks[module.layer_idx], **options)[0]


def _always_compiled() -> Any:
    """For each call, since these settings hold only in one thread, and a backward pass has its own."""
    return torch.compiler.config.patch(recompile_limit=MOST_COMPILATIONS, fail_on_recompile_limit_hit=True)  # type: ignore[attr-defined]


@functools.cache
def _compiled_block_mask() -> Callable[..., Any]:
    """Uncompiled, it builds the dense mask first: 10 bytes for each pair of nodes."""
    return torch.compile(create_block_mask)


def _visibility(tree: Tree, window: int | None) -> Callable[..., Tensor]:
    subtree_end, depths, newest_seen = tree
    # A window counts steps up the tree, not slots in the row. As a tensor, each window needs no compilation of its own.
    oldest = depths - window if window else torch.full_like(depths, -1)

    def sees(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= newest_seen[query]) & (query < subtree_end[key]) & (depths[key] > oldest[query])

    return sees


class _Block(NamedTuple):
    nodes: slice
    keys: Tensor
    mask: Tensor  # [nodes, 1, the last keys], to add to the scores; all nodes see the keys before those


class TreeAttention:
    """One pack's `agl_attend`. It works a block of nodes at a time, and reads only the keys that the block sees."""

    def __init__(self, config: Any, tree: Tree) -> None:
        plan = _with_kernel if has_kernels(tree.depths.device) else _with_torch
        plans = {kind: plan(tree, window) for kind, window in attention_windows(config).items()}
        self._plans = [plans[kind] for kind in layer_kinds(config)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._plans[layer](query, key, value)


def _with_kernel(tree: Tree, window: int | None) -> Callable[..., Tensor]:
    blocks = _keys_of_blocks(tree, window, BLOCK_TOKENS)
    return BlockAttention(
        Block(np.arange(nodes.start, nodes.stop), keys.numpy(), visible.numpy()) for nodes, keys, visible in blocks
    )


def _with_torch(tree: Tree, window: int | None) -> Callable[..., Tensor]:
    blocks = []
    for nodes, keys, visible in _keys_of_blocks(tree, window, BLOCK_NODES):
        seen_by_all = int(visible.all(0)[:-1].cumprod(0).sum())  # these leading keys need no mask
        hidden = ~visible[:, None, seen_by_all:]
        blocks.append(
            _Block(nodes, keys, torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf))
        )
    return lambda query, key, value: _Attention.apply(query.contiguous(), key, value, blocks)


def _keys_of_blocks(tree: Tree, window: int | None, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each run of `size` nodes, the keys that any of them sees, and which of them sees which."""
    sees, every = _visibility(tree, window), torch.arange(len(tree.depths), device=tree.depths.device)
    for first in range(0, len(every), size):
        nodes = every[first : first + size, None]
        keys = (tree.subtree_end[: int(tree.newest_seen[nodes[-1]]) + 1] > first).nonzero()[:, 0]
        visible = sees(None, None, nodes, keys)
        if window:
            wanted = visible.any(0)
            keys, visible = keys[wanted], visible[:, wanted]
        yield slice(first, first + len(nodes)), keys, visible


def _weights(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    scores = torch.bmm(query, key.float().mT)
    scores.unflatten(1, (len(mask), -1))[..., -mask.shape[-1] :].add_(mask)
    return scores.softmax(-1)


class _Attention(torch.autograd.Function):
    """Recomputes the weights in the backward pass, so that memory grows with the nodes and not with their pairs."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block]) -> Tensor:
        pairs, output = torch.stack([key, value]), torch.empty_like(query, dtype=value.dtype)
        for nodes, seen, mask in blocks:
            keys, values = pairs.index_select(2, seen)
            weights = _weights(query[:, nodes].flatten(1, 2), keys, mask)
            output[:, nodes] = torch.bmm(weights.to(values.dtype), values).unflatten(1, (len(mask), -1))
        context.save_for_backward(query, pairs)
        context.blocks = blocks
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, pairs = context.saved_tensors
        of_query = torch.empty_like(query)
        of_pairs = pairs.new_zeros(pairs.shape[2], *pairs.shape[:2], pairs.shape[3], dtype=torch.float32)
        for nodes, seen, mask in context.blocks:
            keys, values = pairs.index_select(2, seen)
            queries, of_output = query[:, nodes].flatten(1, 2), gradient[:, nodes].flatten(1, 2)
            weights = _weights(queries, keys, mask)
            of_weights = torch.bmm(of_output, values.mT).float()
            of_scores = softmax_backward(of_weights, weights)
            of_scores, weights, queries = (each.to(values.dtype) for each in (of_scores, weights, queries))
            of_query[:, nodes] = torch.bmm(of_scores, keys).unflatten(1, (len(mask), -1))
            of_seen = torch.stack([torch.bmm(of_scores.mT, queries), torch.bmm(weights.mT, of_output)])
            of_pairs[seen] += of_seen.permute(2, 0, 1, 3)
        of_key, of_value = of_pairs.permute(1, 2, 0, 3).to(pairs.dtype)
        return of_query, of_key, of_value, None
