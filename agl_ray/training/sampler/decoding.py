"""The torch engine's requests, its slow batch for any model, and the sampling of their next tokens."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from agl_ray.model.chat.grammar import mask_logits, next_mask
from agl_ray.training.sampler.shaping import penalise, truncate
from agl_ray.types.calls import FinishReason, Ids, Reply, Sampling, TopLogprobs

_BLOCK = 128
_MAX_SEPARATE_REQUESTS = 8


class Request:
    """One reply being generated: its tokens so far, and its grammar's matcher if it has one."""

    def __init__(self, prompt: Ids, sampling: Sampling, matcher: Any = None) -> None:
        self.sampling, self.matcher = sampling, matcher
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + sampling.max_tokens
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.versions: list[int] = []
        self._streamed = 0
        # Its own random numbers, so that a reply does not depend on what else is in the batch.
        self.random = random.Random(sampling.seed)
        self._buffer = np.concatenate([prompt, np.zeros(sampling.max_tokens)]).astype(np.int32)

    @property
    def ids(self) -> Ids:
        return self._buffer[: self.prompt_length + len(self.logprobs)]

    def append(self, token: int, logprob: float, top: TopLogprobs | None, version: int) -> Reply | None:
        """Adds a sampled token. Returns the reply if that ends it."""
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.ids[-1] = token
        if top is not None:
            self.top_logprobs.append(top)
        if self.matcher:
            self.matcher.consume_token(token)
        if token not in self.sampling.stop_ids and len(self.ids) < self.max_length:
            return None
        return self._reply_from(0)

    def take_new_tokens(self) -> Reply | None:
        """The tokens that were sampled since the last call, if there are any."""
        start, self._streamed = self._streamed, len(self.logprobs)
        return self._reply_from(start) if start < self._streamed else None

    def _reply_from(self, start: int) -> Reply:
        ids = self.ids[self.prompt_length + start :].tolist()
        reason: FinishReason = "stop" if ids[-1] in self.sampling.stop_ids else "length"
        return Reply(ids, self.logprobs[start:], reason, self.top_logprobs[start:], self.versions[start:])


class SeparateBatch:
    """A batch that decodes each request by itself, with the model's own cache. Slow, but right for any model."""

    def __init__(self, model: Any) -> None:
        self.requests: list[Request] = []
        self.computed_tokens = 0
        self._model = model
        self._caches: dict[Request, dict[str, Any]] = {}

    def admit(self, request: Request) -> bool:
        if len(self.requests) == _MAX_SEPARATE_REQUESTS:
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


def sample(
    logits: torch.Tensor, requests: Sequence[Request]
) -> tuple[list[int], list[float], list[TopLogprobs | None]]:
    """For each request a token, its logprob and the top logprobs. Temperature 0 is greedy, with the logprobs at 1."""
    temperatures = torch.tensor([request.sampling.temperature for request in requests], device=logits.device)
    greedy = temperatures == 0
    logits = logits.float()
    shaped = [(row, each, each.sampling.shaping) for row, each in enumerate(requests) if each.sampling.shaping]
    for row, request, shaping in shaped:
        penalise(logits[row], shaping, request.ids, request.prompt_length)
    logits.div_(temperatures.masked_fill(greedy, 1)[:, None])
    if constrained := [row for row, request in enumerate(requests) if request.matcher]:
        masks = torch.from_numpy(np.stack([next_mask(requests[row].matcher) for row in constrained]))
        logits[constrained] = mask_logits(logits[constrained], masks.to(logits.device))
    for row, _, shaping in shaped:
        truncate(logits[row], shaping)
    probabilities = logits.softmax(-1)
    # A running sum over the whole vocabulary is slow, so a block is drawn first, and then a token of it.
    padding = -logits.shape[1] % _BLOCK
    blocks = (pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, _BLOCK))
    chosen = _draw(blocks.sum(-1), requests)
    tokens = chosen * _BLOCK + _draw(blocks[range(len(requests)), chosen], requests)
    if greedy.any():
        tokens[greedy] = probabilities[greedy].argmax(-1)
    logprobs = probabilities.gather(1, tokens[:, None])[:, 0].log()
    return tokens.tolist(), logprobs.tolist(), _top_logprobs(probabilities, requests)


def _top_logprobs(probabilities: torch.Tensor, requests: Sequence[Request]) -> list[TopLogprobs | None]:
    """None for a request that asks for none."""
    tops: list[TopLogprobs | None] = [None] * len(requests)
    counts = {row: each.sampling.top_logprobs for row, each in enumerate(requests) if each.sampling.top_logprobs}
    if not counts:
        return tops
    likeliest = probabilities[list(counts)].topk(min(max(counts.values()), probabilities.shape[1]))
    for row, ids, logprobs in zip(counts, likeliest.indices.tolist(), likeliest.values.log().tolist(), strict=True):
        pairs = [(token, logprob) for token, logprob in zip(ids, logprobs, strict=True) if logprob > -math.inf]
        tops[row] = pairs[: counts[row]]
    return tops


def _draw(weights: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
    cumulative = weights.double().cumsum(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("The model's logits are not finite: its weights have diverged. Lower train.lr.")
    # Draws lie in (0, total], so the search never lands on a weight of 0.
    draws = totals.new_tensor([[1 - request.random.random()] for request in requests])
    return torch.searchsorted(cumulative, draws * totals)[:, 0]
