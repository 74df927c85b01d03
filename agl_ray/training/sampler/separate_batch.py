"""Decodes each request by itself, with the model's own cache. Slow, and right for any causal model."""

from typing import Any

import torch

from agl_ray.training.sampler.decoding import Request

_MAX_REQUESTS = 8


class SeparateBatch:
    def __init__(self, model: Any) -> None:
        self.requests: list[Request] = []
        self.computed_tokens = 0
        self._model = model
        self._caches: dict[Request, dict[str, Any]] = {}

    def admit(self, request: Request) -> bool:
        if len(self.requests) == _MAX_REQUESTS:
            return False
        self.requests.append(request)
        return True

    def forward(self) -> torch.Tensor:
        return torch.stack([self._next_logits(request) for request in self.requests])

    def remove(self, request: Request) -> None:
        self.requests.remove(request)
        self._caches.pop(request, None)

    def clear(self) -> None:
        self.requests, self.computed_tokens, self._caches = [], 0, {}

    def _next_logits(self, request: Request) -> torch.Tensor:
        cache = self._caches.get(request, {})
        new = torch.tensor(request.ids[-1:] if cache else request.ids, dtype=torch.long, device=self._model.device)
        output = self._model(input_ids=new[None], use_cache=True, logits_to_keep=1, **cache)
        # Models differ in what they call their cache, but take it back under the name they gave it.
        self._caches[request] = {name: output[name] for name in output if "cache" in name or name == "past_key_values"}
        self.computed_tokens += len(new)
        return output.logits[0, -1]
