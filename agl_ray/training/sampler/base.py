"""The interface of an inference engine. tests/unit/test_engines.py checks every engine against it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling

VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those for which it reserves room


@dataclass(frozen=True)
class EngineSettings:
    """What an engine needs to start: which one, the model, and its share of the device."""

    kind: Literal["vllm", "torch"]
    model: str
    precision: str
    max_context: int
    gpu_memory: float
    shares_gpu: bool
    tensor_parallel: int = 1
    frozen_model: str | None = None  # served beside the policy, and never updated
    lora_rank: int = 0  # above 0, new weights are an adapter
    adapters: int = 1  # how many versions of it may be in use at once
    engine_args: Mapping[str, Any] = field(default_factory=dict)  # vLLM's own
    image_options: Mapping[str, Any] = field(default_factory=dict)  # of the model's image processor


class Engine(Protocol):
    """Samples replies from one model. Replies in progress pause for `load` and `sleep`, and then go on."""

    notices: list[str]
    seconds: Counter[str]  # spent on "prefill" and "decode", if it can tell them apart. The reader may clear it

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        """Samples one reply. Streaming does not change it. Cancelling stops the work."""

    async def load(self, source: str | Channel | None, version: int = 0) -> None:
        """Wakes if asleep, takes new weights, and forgets all that was computed with the old ones.

        `source` is the folder of a model or an adapter, or a broadcast. None keeps the weights. The tokens that are
        sampled from now on get `version`. If it raises, nothing is sampled until another load succeeds.
        """

    async def sleep(self, keep_weights: bool = False) -> None:
        """Frees the device until the next `load`. Weights that it keeps wait in host memory."""

    def check_health(self) -> None:
        """Raises if the engine can serve no more."""

    def close(self) -> None: ...
