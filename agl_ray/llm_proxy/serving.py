"""The model of `agl host`. It has training's prompts and parsing, and the client's own sampling."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from agl_ray.config.schema import SamplerConfig
from agl_ray.llm_proxy.chat import Caller, ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.fields import check, invalid
from agl_ray.llm_proxy.formats.preferences import Preferences
from agl_ray.llm_proxy.live import OnPiece
from agl_ray.llm_proxy.recorder import Recorder
from agl_ray.model.chat import ChatCodec
from agl_ray.store import InMemoryLightningStore
from agl_ray.types.calls import Ids, OnTokens, Reply, Sampling, Weights

_SEEDS = 2**56


class ServedModel(Recorder):
    """No call belongs to an attempt, so none is recorded, and its store stays empty."""

    def __init__(
        self,
        codec: ChatCodec,
        generate: Callable[[Ids, Sampling, OnTokens | None], Awaitable[Reply]],
        name: str,
        defaults: Preferences,
    ) -> None:
        async def generate_at_version_0(
            prompt: Ids, sampling: Sampling, at_least: Weights, replica: int | None, on_tokens: OnTokens | None = None
        ) -> tuple[Reply, int]:
            return await generate(prompt, sampling, on_tokens), 0

        super().__init__(InMemoryLightningStore(), "", codec, generate_at_version_0, SamplerConfig(), name)
        self._defaults, self._image_ids = defaults, itertools.count(-1, -1)

    async def id_of_image(self, url: str) -> int:
        """An image that has been forgotten gets a new one, so that nothing has to be kept for good."""
        return next(self._image_ids)

    async def complete(
        self, name: str, requests: Sequence[ChatRequest], caller: Caller, on_piece: OnPiece | None = None
    ) -> list[ChatResponse]:
        parsed = {"temperature": requests[0].temperature, "max_tokens": requests[0].max_tokens}
        wanted = check(Preferences, caller.body | parsed).over(self._defaults)
        if max(wanted.logit_bias or [0]) >= self.codec.vocabulary:
            raise invalid("logit_bias", f"token ids must be below {self.codec.vocabulary}")
        shared: dict[str, Any] = {
            "temperature": wanted.temperature,
            "max_tokens": wanted.max_tokens,
            "shaping": wanted.shaping(),
        }
        seeds = [None if wanted.seed is None else (wanted.seed + index) % _SEEDS for index in range(len(requests))]
        own = [replace(request, seed=seed, **shared) for request, seed in zip(requests, seeds, strict=True)]
        return await super().complete(name, own, replace(caller, attempt=None), on_piece)
