"""A request on its way through the torch engine, and the choice of its next token."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.functional import pad

from agl_ray.model.chat.grammar import next_mask
from agl_ray.model.masking import mask_logits
from agl_ray.types.calls import Ids, Reply, Sampling

_BLOCK = 128


class Request:
    def __init__(self, prompt: Ids, sampling: Sampling, matcher: Any = None) -> None:
        self.sampling, self.matcher = sampling, matcher
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + sampling.max_tokens
        self.logprobs: list[float] = []
        # Its own random numbers, so that a reply does not depend on what else is in the batch.
        self.random = random.Random(sampling.seed)
        self._buffer = np.concatenate([prompt, np.zeros(sampling.max_tokens)]).astype(np.int32)

    @property
    def ids(self) -> Ids:
        return self._buffer[: self.prompt_length + len(self.logprobs)]

    def append(self, token: int, logprob: float) -> Reply | None:
        """Adds a sampled token. Returns the reply if that ends it."""
        self.logprobs.append(logprob)
        self.ids[-1] = token
        if self.matcher:
            self.matcher.consume_token(token)
        stopped = token in self.sampling.stop_ids
        if not stopped and len(self.ids) < self.max_length:
            return None
        return Reply(self.ids[self.prompt_length :].tolist(), self.logprobs, "stop" if stopped else "length")


class Batch(Protocol):
    """The requests being decoded, with their KV cache."""

    requests: list[Request]
    computed_tokens: int

    def admit(self, request: Request) -> bool:
        """Adds the request, unless there is no room for it now."""

    def forward(self) -> torch.Tensor:
        """The logits of each request's next token: [requests, vocabulary]."""

    def remove(self, request: Request) -> None: ...

    def clear(self) -> None:
        """Forgets every request and token. It allocates nothing on the device."""


def sample(logits: torch.Tensor, requests: Sequence[Request]) -> tuple[list[int], list[float]]:
    """One token for each request, and its logprob. Temperature 0 takes the likeliest, with its logprob at 1."""
    temperatures = torch.tensor([request.sampling.temperature for request in requests], device=logits.device)
    greedy = temperatures == 0
    logits = logits.float().div_(temperatures.masked_fill(greedy, 1)[:, None])
    if bound := [row for row, request in enumerate(requests) if request.matcher]:
        masks = torch.from_numpy(np.stack([next_mask(requests[row].matcher) for row in bound]))
        logits[bound] = mask_logits(logits[bound], masks.to(logits.device))
    probabilities = logits.softmax(-1)
    # A running sum over the whole vocabulary is slow, so a block is drawn first, and then a token of it.
    padding = -logits.shape[1] % _BLOCK
    blocks = (pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, _BLOCK))
    chosen = _draw(blocks.sum(-1), requests)
    tokens = chosen * _BLOCK + _draw(blocks[range(len(requests)), chosen], requests)
    if greedy.any():
        tokens[greedy] = probabilities[greedy].argmax(-1)
    return tokens.tolist(), probabilities.gather(1, tokens[:, None])[:, 0].log().tolist()


def _draw(weights: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
    cumulative = weights.double().cumsum(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("The model's logits are not finite: its weights have diverged. Lower train.lr.")
    # Draws lie in (0, total], so the search never lands on a weight of 0.
    draws = totals.new_tensor([[1 - request.random.random()] for request in requests])
    return torch.searchsorted(cumulative, draws * totals)[:, 0]
