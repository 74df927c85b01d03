"""The torch engine's fast batch, which computes, stores and reads a shared prefix once.

The model is stock transformers with our attention function, which also keeps the KV cache. So the forward pass is one
flat run of tokens.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_ray.model.attention import OWN_ATTENTION, attention_windows, layer_kinds, set_text_attention
from agl_ray.model.cpu.library import has_kernels
from agl_ray.model.vision import Vision
from agl_ray.training.sampler.cache_attention import GroupedAttention, KernelAttention, Slots
from agl_ray.training.sampler.decoding import Request
from agl_ray.training.sampler.seeing import BatchImages
from agl_ray.types.calls import Ids, shared_length

_PREFILL_TOKENS = 1024  # in one pass; the request that crosses the limit still gets in whole
_MAX_ROWS = 256
_MAX_SLOTS = 2**19
_MAX_FINISHED = 512


@dataclass(frozen=True, eq=False)
class Cached:
    """A sequence of tokens, and the cache slots that hold their keys and values."""

    ids: Ids
    slots: Slots  # one for each of `ids`, and perhaps more, for tokens yet to come


class PrefixCache:
    """Hands out the slots of the KV cache, with reference counts. A prefix that sequences share is held once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = np.zeros(size, np.int16)  # of each slot
        self._finished: list[Cached] = []  # least recently used first

    def claim(self, prefix: Ids, length: int, running: list[Cached]) -> tuple[Slots, int] | None:
        """Slots for `length` tokens that begin with `prefix`, and how many are filled already. None if it is full."""
        matches = [(shared_length(prefix, each.ids), each) for each in [*running, *self._finished]]
        filled, donor = max(matches, key=lambda match: match[0], default=(0, None))
        shared = donor.slots[:filled] if donor else np.empty(0, np.int64)
        if filled and donor in self._finished:
            self._finished.remove(donor)
            self._finished.append(donor)
        if self._free < length - filled and self._unpinned(shared, running) < length - filled:
            return None
        self._users[shared] += 1
        while self._free < length - filled:
            self._forget(self._finished[0])
        # The lowest free slots, so that the operating system never has to allocate the memory of the rest.
        fresh = np.flatnonzero(self._users[: np.count_nonzero(self._users) + length] == 0)[: length - filled]
        self._users[fresh] = 1
        return np.concatenate([shared, fresh]), filled

    def finish(self, done: Cached) -> None:
        """Keeps a finished sequence cached for later turns, for as long as there is room."""
        self._users[done.slots[len(done.ids) :]] -= 1
        for old in [each for each in self._finished if shared_length(each.ids, done.ids) == len(each.ids)]:
            self._forget(old)
        self._finished.append(Cached(done.ids, done.slots[: len(done.ids)]))
        if len(self._finished) > _MAX_FINISHED:
            self._forget(self._finished[0])

    @property
    def _free(self) -> int:
        return self.size - int(np.count_nonzero(self._users))

    def _unpinned(self, shared: Slots, running: list[Cached]) -> int:
        """The slots that would be free if every finished sequence were forgotten."""
        pinned = np.zeros(self.size, bool)
        for slots in (shared, *(each.slots for each in running)):
            pinned[slots] = True
        return self.size - int(np.count_nonzero(pinned))

    def _forget(self, old: Cached) -> None:
        self._finished.remove(old)
        self._users[old.slots] -= 1


class SharedBatch:
    """Decodes all its requests in one pass, over one KV cache."""

    def __init__(self, model: Any, memory_bytes: int, vision: Vision | None = None) -> None:
        """Raises NotImplementedError for a model whose attention this does not reproduce."""
        config = model.config.get_text_config()
        windows = attention_windows(config)
        set_text_attention(model, OWN_ATTENTION)
        self.requests: list[Request] = []
        self.computed_tokens = 0
        self._model, self._images = model, BatchImages(model, vision) if vision else None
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
        """Adds the request, unless there is no room for it now."""
        prefilling = sum(len(each.ids) - start for each, start in self._unfilled.items())
        if len(self.requests) == _MAX_ROWS or prefilling >= _PREFILL_TOKENS:
            return False
        if request.max_length > self._cache.size and not self.requests:
            self._allocate(request.max_length)
        running = [Cached(each.ids, slots) for each, slots in self._slots.items()]
        # The last token is always computed, since its logits are needed.
        if not (claimed := self._cache.claim(request.ids[:-1], request.max_length, running)):
            return False
        try:
            if self._images:
                self._images.prepare(request)
        except Exception:
            self._cache.finish(Cached(request.ids[:0], claimed[0]))  # which gives the slots back
            raise
        self._slots[request], self._unfilled[request] = claimed
        self.requests.append(request)
        return True

    def forward(self) -> Tensor:
        """The logits of each request's next token: [requests, vocabulary]."""
        sequences = [self._slots[request][: len(request.ids)] for request in self.requests]
        starts = [self._unfilled.pop(request, len(request.ids) - 1) for request in self.requests]
        tokens = [request.ids[start:] for request, start in zip(self.requests, starts, strict=True)]
        new = [(np.arange(start, len(slots)), slots[start:]) for slots, start in zip(sequences, starts, strict=True)]
        positions, written = (self._tensor(np.concatenate(each)) for each in zip(*new, strict=True))
        row, last = np.concatenate(tokens), self._tensor(np.cumsum(list(map(len, tokens))) - 1)
        lookahead = self._images.lookahead(row) if self._images else None
        attention = (
            KernelAttention(sequences, starts, set(self._windows), lookahead)
            if has_kernels(self._kv.device)
            else GroupedAttention(sequences, starts, positions, self._kv, lookahead)
        )
        attend = functools.partial(self._attend, written, attention)
        self.computed_tokens += len(positions)
        if self._images:
            return self._images.logits(self.requests, starts, last, attend)
        inputs = {"input_ids": self._tensor(row)[None], "position_ids": positions[None]}
        return self._model(**inputs, logits_to_keep=last, use_cache=False, agl_attend=attend).logits[0]

    def remove(self, request: Request) -> None:
        """Ends a request, and leaves its tokens cached. Call it only after `forward`."""
        self.requests.remove(request)
        self._release(request)
        self._cache.finish(Cached(request.ids[:-1], self._slots.pop(request)))  # the newest token has no KV yet

    def clear(self) -> None:
        """Forgets every request and token. It allocates nothing on the device."""
        for request in self.requests:
            self._release(request)
        self.requests, self.computed_tokens, self._slots, self._unfilled = [], 0, {}, {}
        self._cache = PrefixCache(self._cache.size)

    def _release(self, request: Request) -> None:
        if self._images:
            self._images.release(request)

    def _attend(
        self, written: Tensor, attention: Callable[..., Tensor], layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        cache, new = self._kv[layer], torch.stack([key.transpose(0, 1), value.transpose(0, 1)], 1)
        if new.shape[1:] != cache.shape[1:]:
            raise NotImplementedError("its keys and values do not have the shape that its config gives")
        cache.index_copy_(0, written, new)
        return attention(query, cache, self._windows[layer])

    def _allocate(self, slots: int) -> None:
        # [layer, slot, key or value, head, dim]
        shape = len(self._windows), slots, *self._slot_shape
        self._kv = torch.empty(shape, dtype=self._model.dtype, device=self._model.get_input_embeddings().weight.device)
        self._cache = PrefixCache(slots)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self._kv.device)
