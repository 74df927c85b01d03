"""Attention over a prefix tree, a block of nodes at a time. A block meets only itself and its ancestors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from agl_ray.model.loading import attention_windows, layer_kinds

BLOCK_NODES = 128


class _Block(NamedTuple):
    nodes: slice
    keys: Tensor
    mask: Tensor  # [nodes, 1, the last keys], to add to the scores; all nodes see the keys before those


class TreeAttention:
    """One pack's `agl_attend`."""

    def __init__(self, config: Any, subtree_end: Tensor, depths: Tensor) -> None:
        plans = {kind: _blocks(subtree_end, depths, window) for kind, window in attention_windows(config).items()}
        self._plans = [plans[kind] for kind in layer_kinds(config)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attention.apply(query, key, value, self._plans[layer])


def _blocks(subtree_end: Tensor, depths: Tensor, window: int | None) -> list[_Block]:
    blocks, every = [], torch.arange(len(depths), device=depths.device)
    for first in range(0, len(every), BLOCK_NODES):
        nodes = every[first : first + BLOCK_NODES, None]
        keys = (subtree_end[: first + len(nodes)] > first).nonzero()[:, 0]
        visible = (keys <= nodes) & (nodes < subtree_end[keys])
        if window:  # it counts steps up the tree, not places in the row
            visible &= depths[nodes] - depths[keys] < window
            keys, visible = keys[wanted := visible.any(0)], visible[:, wanted]
        visible = visible[:, int(visible.all(0)[:-1].cumprod(0).sum()) :]
        mask = torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)
        blocks.append(_Block(slice(first, first + len(nodes)), keys, mask[:, None]))
    return blocks


def _weights(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    scores = torch.bmm(query, key.float().mT)
    scores.unflatten(1, (len(mask), -1))[..., -mask.shape[-1] :].add_(mask)
    return scores.softmax(-1)


class _Attention(torch.autograd.Function):
    """The weights are computed again in the backward pass, so memory grows with the nodes and not with their pairs."""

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
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_scores, weights, queries = (each.to(values.dtype) for each in (of_scores, weights, queries))
            of_query[:, nodes] = torch.bmm(of_scores, keys).unflatten(1, (len(mask), -1))
            of_seen = torch.stack([torch.bmm(of_scores.mT, queries), torch.bmm(weights.mT, of_output)])
            of_pairs[seen] += of_seen.permute(2, 0, 1, 3)
        of_key, of_value = of_pairs.permute(1, 2, 0, 3).to(pairs.dtype)
        return of_query, of_key, of_value, None
