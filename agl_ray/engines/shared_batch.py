"""Decodes many requests in one forward pass, and prefills a prefix that they share once.

Each running request owns a row of one KV tensor, so a decode step reads the cache in place. A new request copies the
longest prefix that another row, or a finished request, already has, and computes only the rest. The model is stock
transformers with our attention function, which does the cache's work: the forward pass is one flat run of tokens.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from agl_ray.engines.decoding import Request
from agl_ray.model.loading import attention_windows, layer_kinds
from agl_ray.types.training import Ids, shared_length

_ATTENTION = "agl_shared_batch"
_PREFILL_TOKENS = 2048  # in one pass; the request that crosses the limit still gets in whole
_MAX_ROWS = 256
_MAX_FINISHED = 256


@dataclass(frozen=True, eq=False)
class _Finished:
    ids: Ids
    kv: torch.Tensor  # [layer, 2, head, token, dim]


@dataclass(frozen=True, eq=False)
class _Prefill:
    """A new row. Its first `start` tokens come from `donor`: a row before it, or a finished request."""

    row: int
    donor: int | _Finished
    start: int
    end: int


class SharedBatch:
    def __init__(self, model: Any, memory_bytes: int) -> None:
        """Raises NotImplementedError for a model whose attention this does not reproduce."""
        config = model.config.get_text_config()
        windows = attention_windows(config)
        AttentionInterface.register(_ATTENTION, _attention)
        model.set_attn_implementation(_ATTENTION)
        self.requests: list[Request] = []  # by row; those with a prefill to do are last
        self.computed_tokens = 0
        self._model = model
        self._windows = [windows[kind] for kind in layer_kinds(config)]
        self._prefills: list[_Prefill] = []
        self._finished: list[_Finished] = []  # oldest first
        self._decode_lengths = torch.empty(0)
        self._decode_masks: dict[int | None, torch.Tensor] = {}
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # [layer, key or value, row, head, token, dim]
        self._kv = torch.zeros(len(self._windows), 2, 0, heads, 0, dim, dtype=model.dtype, device=model.device)
        tokens = memory_bytes // (len(self._windows) * 2 * heads * dim * self._kv.element_size())
        # Growing the rows holds two copies for a moment.
        self._row_budget, self._finished_budget = tokens * 2 // 5, tokens // 5

    def admit(self, request: Request) -> bool:
        rows = len(self.requests) + 1
        too_big = rows * max(each.max_length for each in [request, *self.requests]) > self._row_budget
        prefilling = sum(prefill.end - prefill.start for prefill in self._prefills)
        if self.requests and (too_big or rows > _MAX_ROWS or prefilling >= _PREFILL_TOKENS):
            return False
        # The last token is always computed, since its logits are needed.
        wanted = request.ids[:-1]
        donors: list[tuple[int, int | _Finished]] = [(0, rows - 1)]
        donors += [(shared_length(wanted, other.ids), row) for row, other in enumerate(self.requests)]
        donors += [(shared_length(wanted, finished.ids), finished) for finished in self._finished]
        start, donor = max(donors, key=lambda pair: pair[0])
        if isinstance(donor, _Finished):
            self._finished.remove(donor)
            self._finished.append(donor)
        self._prefills.append(_Prefill(rows - 1, donor, start, len(request.ids)))
        self.requests.append(request)
        return True

    def forward(self) -> torch.Tensor:
        lengths = [len(request.ids) for request in self.requests]
        self._make_room(len(lengths), max(lengths))
        decoding = len(lengths) - len(self._prefills)
        starts = [length - 1 for length in lengths[:decoding]] + [prefill.start for prefill in self._prefills]
        tokens = np.concatenate([request.ids[start:] for request, start in zip(self.requests, starts, strict=True)])
        positions = np.concatenate([np.arange(start, end) for start, end in zip(starts, lengths, strict=True)])
        device = self._kv.device
        self._decode_lengths = torch.tensor(lengths[:decoding], device=device)
        self._decode_masks = {}
        logits = self._model(
            input_ids=torch.tensor(tokens, dtype=torch.long, device=device)[None],
            position_ids=torch.tensor(positions, device=device)[None],
            logits_to_keep=torch.tensor(np.cumsum(np.subtract(lengths, starts)) - 1, device=device),
            use_cache=False,
            agl_batch=self,
        ).logits[0]
        self.computed_tokens += len(tokens)
        self._prefills = []
        return logits

    def remove(self, request: Request) -> None:
        """Keeps the request's KV for later turns, and fills its row with the last one. Call it after `forward`."""
        row, last = self.requests.index(request), len(self.requests) - 1
        ids = request.ids[:-1]  # the newest token has no KV yet
        self._remember(_Finished(ids, self._kv[:, :, row, :, : len(ids)].clone()))
        if row != last:
            self.requests[row] = self.requests[last]
            length = len(self.requests[row].ids)
            self._kv[:, :, row, :, :length] = self._kv[:, :, last, :, :length]
        self.requests.pop()

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """Writes one layer's new keys and values, each [head, token, dim], and attends. Returns [token, head, dim]."""
        cache, new, window = self._kv[layer], torch.stack([key, value]), self._windows[layer]
        if new.shape[1::2] != cache.shape[2::2]:
            raise NotImplementedError("its keys and values do not have the shape that its config gives")
        at = len(self._decode_lengths)
        outputs = [self._decode(cache, query[:, :at], new[:, :, :at], window, scale)] if at else []
        for prefill in self._prefills:
            row, start, end = cache[:, prefill.row], prefill.start, prefill.end
            donor = prefill.donor.kv[layer] if isinstance(prefill.donor, _Finished) else cache[:, prefill.donor]
            own = slice(at, at := at + end - start)
            row[:, :, :start] = donor[:, :, :start]
            row[:, :, start:end] = new[:, :, own]
            mask = _visible(torch.arange(start, end, device=query.device), end, window)
            output = scaled_dot_product_attention(
                query[None, :, own], row[:1, :, :end], row[1:, :, :end], mask, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _decode(
        self, cache: torch.Tensor, query: torch.Tensor, new: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        heads, rows, dim = query.shape
        positions = self._decode_lengths - 1
        if window not in self._decode_masks:
            self._decode_masks[window] = _visible(positions, int(positions.max()) + 1, window)[:, None, None]
        mask = self._decode_masks[window]
        cache[:, torch.arange(rows, device=query.device), :, positions] = new.permute(2, 0, 1, 3)
        keys, values = cache[:, :rows, :, : mask.shape[-1]]
        # Query heads that share a KV head act as its tokens, so the cache is read once.
        grouped = query.transpose(0, 1).reshape(rows, keys.shape[1], -1, dim)
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(rows, heads, dim)

    def _make_room(self, rows: int, length: int) -> None:
        old = self._kv
        layers, _, old_rows, heads, old_length, dim = old.shape
        if rows <= old_rows and length <= old_length:
            return
        longest_possible = max(request.max_length for request in self.requests)
        length = min(longest_possible, 2 * length)
        rows = max(rows, min(_MAX_ROWS, max(old_rows, rows * 3 // 2), self._row_budget // longest_possible))
        # Zeros, because attention would spread a NaN even from a masked slot.
        self._kv = old.new_zeros(layers, 2, rows, heads, length, dim)
        rows, length = min(rows, old_rows), min(length, old_length)
        self._kv[:, :, :rows, :, :length] = old[:, :, :rows, :, :length]

    def _remember(self, new: _Finished) -> None:
        kept = [old for old in self._finished if shared_length(old.ids, new.ids) < len(old.ids)]
        self._finished = [*kept[1 - _MAX_FINISHED :], new]
        while sum(len(finished.ids) for finished in self._finished) > self._finished_budget:
            del self._finished[0]


def _visible(positions: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < (window or length))


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    if "agl_batch" not in options or key.shape != value.shape:
        raise NotImplementedError("its attention layers do not follow transformers' attention interface")
    if extras := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {extras[0]}")
    return options["agl_batch"].attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling"))[None], None
