"""The torch engine's fast batch.

The model is stock transformers with our attention function, which also keeps the KV cache. So the forward pass is one
flat run of tokens.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_ray.model.attention import OWN_ATTENTION, attention_windows, layer_kinds
from agl_ray.training.sampler.attention_groups import AttentionGroup, plan_attention_groups
from agl_ray.training.sampler.decoding import Request
from agl_ray.training.sampler.prefix_cache import Cached, PrefixCache, Slots

_PREFILL_TOKENS = 1024  # in one pass; the request that crosses the limit still gets in whole
_MAX_ROWS = 256
_MAX_SLOTS = 2**19


class SharedBatch:
    """A `Batch` that decodes all its requests in one pass. A shared prefix is computed, stored and read once."""

    def __init__(self, model: Any, memory_bytes: int) -> None:
        """Raises NotImplementedError for a model whose attention this does not reproduce."""
        config = model.config.get_text_config()
        windows = attention_windows(config)
        model.set_attn_implementation(OWN_ATTENTION)
        self.requests: list[Request] = []
        self.computed_tokens = 0
        self._model = model
        self._windows = [windows[kind] for kind in layer_kinds(config)]
        self._cache: PrefixCache
        self._slots: dict[Request, Slots] = {}
        self._unfilled: dict[Request, int] = {}  # where the prefill of a new request begins
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._slot_shape = (2, heads, head_dim)
        slot_bytes = len(self._windows) * int(np.prod(self._slot_shape)) * model.dtype.itemsize
        self._allocate(min(max(0, memory_bytes) // slot_bytes, _MAX_SLOTS))

    def admit(self, request: Request) -> bool:
        prefilling = sum(len(each.ids) - start for each, start in self._unfilled.items())
        if len(self.requests) == _MAX_ROWS or prefilling >= _PREFILL_TOKENS:
            return False
        if request.max_length > self._cache.size and not self.requests:
            self._allocate(request.max_length)
        running = [Cached(each.ids, slots) for each, slots in self._slots.items()]
        # The last token is always computed, since its logits are needed.
        if not (claimed := self._cache.claim(request.ids[:-1], request.max_length, running)):
            return False
        self._slots[request], self._unfilled[request] = claimed
        self.requests.append(request)
        return True

    def forward(self) -> Tensor:
        sequences = [self._slots[request][: len(request.ids)] for request in self.requests]
        starts = [self._unfilled.pop(request, len(request.ids) - 1) for request in self.requests]
        tokens = [request.ids[start:] for request, start in zip(self.requests, starts, strict=True)]
        new = [(np.arange(start, len(slots)), slots[start:]) for slots, start in zip(sequences, starts, strict=True)]
        positions, written = (self._tensor(np.concatenate(each)) for each in zip(*new, strict=True))
        readers = [_Reader(group, positions, self._kv) for group in plan_attention_groups(sequences, starts)]
        self.computed_tokens += len(positions)
        return self._model(
            input_ids=self._tensor(np.concatenate(tokens))[None],
            position_ids=positions[None],
            logits_to_keep=self._tensor(np.cumsum(list(map(len, tokens))) - 1),
            use_cache=False,
            agl_attend=functools.partial(self._attend, written, readers),
        ).logits[0]

    def remove(self, request: Request) -> None:
        """Ends a request, and leaves its tokens cached. Call it only after `forward`."""
        self.requests.remove(request)
        self._cache.finish(Cached(request.ids[:-1], self._slots.pop(request)))  # the newest token has no KV yet

    def clear(self) -> None:
        self.requests, self.computed_tokens, self._slots, self._unfilled = [], 0, {}, {}
        self._cache = PrefixCache(self._cache.size)

    def _attend(
        self, written: Tensor, readers: "list[_Reader]", layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        cache, new = self._kv[layer], torch.stack([key.transpose(0, 1), value.transpose(0, 1)], 1)
        if new.shape[1:] != cache.shape[1:]:
            raise NotImplementedError("its keys and values do not have the shape that its config gives")
        cache.index_copy_(0, written, new)
        output = torch.empty_like(query, dtype=value.dtype)
        for reader in readers:
            output.index_copy_(1, reader.tokens, reader.attend(query, cache, self._windows[layer]))
        return output

    def _allocate(self, slots: int) -> None:
        # [layer, slot, key or value, head, dim]
        shape = len(self._windows), slots, *self._slot_shape
        self._kv = torch.empty(shape, dtype=self._model.dtype, device=self._model.device)
        self._cache = PrefixCache(slots)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self._kv.device)


class _Reader:
    """Computes one attention group's output from the cache. It keeps the indices and masks that all layers share."""

    def __init__(self, group: AttentionGroup, positions: Tensor, kv: Tensor) -> None:
        heads, device = kv.shape[3], kv.device
        places = torch.from_numpy(group.tokens).to(device)
        self.tokens, self._positions = places.flatten(), positions[places]
        self._shared_length = len(group.shared)
        # The rows to gather from a layer's cache, in the order [key or value, head, slot].
        offsets = torch.arange(2 * heads, device=device)[:, None]
        self._shared, self._own = (
            (torch.tensor(slots, device=device).flatten() * 2 * heads + offsets).flatten()
            for slots in (group.shared, group.own)
        )
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        """Query heads that share a KV head are treated as extra queries of it, so that each key is read once."""
        (heads, _, group, dim), (rows, queries) = query.shape, self._positions.shape
        query, cache = query.index_select(1, self.tokens), cache.view(-1, dim)
        keys, values = cache.index_select(0, self._own).view(2, heads * rows, -1, dim)
        scores = torch.bmm(query.view(heads * rows, -1, dim), keys.float().mT).view(heads, rows * queries * group, -1)
        if split := self._shared_length:
            shared_keys, shared_values = cache.index_select(0, self._shared).view(2, heads, -1, dim)
            scores = torch.cat([torch.bmm(query.view(heads, -1, dim), shared_keys.float().mT), scores], -1)
        if window not in self._masks:
            first = 0 if window else int(self._positions.min())  # every query sees the keys before it
            distance = self._positions.view(-1, 1, 1) - torch.arange(first, scores.shape[-1], device=query.device)
            hidden = (distance < 0) | (distance >= (window or scores.shape[-1]))
            self._masks[window] = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
        mask = self._masks[window]
        scores.view(heads, rows * queries, group, -1)[..., -mask.shape[-1] :].add_(mask)
        weights = scores.softmax(-1).to(values.dtype)
        output = torch.bmm(weights[..., split:].reshape(heads * rows, queries * group, -1), values).view(heads, -1, dim)
        if split:
            output += torch.bmm(weights[..., :split], shared_values)
        return output.view_as(query)
