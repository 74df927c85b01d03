"""The interface of an inference engine. tests/unit/test_engines.py checks every engine against it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, Protocol

from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling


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


class Engine(Protocol):
    """Samples replies from one model. `load` and `sleep` are called only while nothing is being generated."""

    notices: list[str]
    seconds: Counter[str]  # spent on "prefill" and "decode", if it can tell them apart. The reader may clear it

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        """Samples one reply, with no top-k or top-p. Streaming does not change it. Cancelling stops the work."""

    async def load(self, source: str | Channel) -> None:
        """Wakes if asleep, takes a folder's weights, and forgets all that was computed with the old ones.

        vLLM can also take them from a broadcast.
        """

    async def sleep(self) -> None:
        """Frees the device until the next `load`."""

    def check_health(self) -> None:
        """Raises if the engine can serve no more."""

    def close(self) -> None: ...
