"""The engine that samples from a Tinker service, through its SDK."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agl_ray.types import InputError, RunError
from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling, TopLogprobs

if TYPE_CHECKING:
    import tinker

# The protocol's seeds are unsigned and the SDK checks none. These fit every integer type a server may keep them in.
SEED_RANGE = 2**31
_NO_END_TOKEN = "The Tinker service leaves the end token out of its replies, so the choice to stop is not trained."


@contextmanager
def service_errors(action: str, fix: str | None = None) -> Iterator[None]:
    """Turns a failure of the service into a RunError. Given a `fix`, a request it rejects is an InputError."""
    import tinker

    try:
        yield
    except Exception as error:  # besides its own errors, the SDK raises ValueError, RuntimeError and AssertionError
        if isinstance(error, tinker.RequestFailedError):
            rejected = error.category == tinker.types.RequestErrorCategory.User
        else:
            rejected = isinstance(error, tinker.APIStatusError) and error.status_code in (400, 403, 404, 422)
        reason = str(error).rstrip(".") or type(error).__name__
        if rejected and fix:
            raise InputError(f"The Tinker service refused to {action}: {reason}. {fix}") from error
        raise RunError(f"The Tinker service failed to {action}: {reason}.") from error


class TinkerEngine:
    """An `Engine` on a Tinker service. It starts on the base model. Only the constructor blocks the caller."""

    def __init__(self, service: "tinker.ServiceClient", base_model: str) -> None:
        self.notices: list[str] = []
        self.seconds: Counter[str] = Counter()
        self._service = service
        with service_errors(f"sample from {base_model}", fix="Set model_name to a model that it serves."):
            self._client = service.create_sampling_client(base_model=base_model).result()

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        import tinker

        if sampling.images:
            raise NotImplementedError("agl-ray sends no images to a Tinker service")
        if sampling.grammar:
            raise NotImplementedError("a Tinker service cannot force a tool call or a JSON schema")
        parameters = tinker.SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            seed=sampling.seed % SEED_RANGE,
            stop=list(sampling.stop_ids),  # even if empty: None would stop at the model's own end token
            top_k=-1,
            top_p=1,
        )
        with service_errors("sample"):
            model_input = tinker.ModelInput.from_ints(prompt.tolist())
            response = await self._client.sample(model_input, 1, parameters, topk_sample_logprobs=sampling.top_logprobs)
            (sequence,) = response.sequences
        ids, logprobs = sequence.tokens, sequence.logprobs or []
        if not ids or len(logprobs) != len(ids):
            missing = f"{len(logprobs)} logprobs for {len(ids)} tokens" if ids else "no token ids"
            raise RunError(
                f"The Tinker service replied with {missing}. Training needs the id and logprob of every sampled token: "
                "use a server that returns both."
            )
        if sequence.stop_reason == "stop" and ids[-1] not in sampling.stop_ids and _NO_END_TOKEN not in self.notices:
            self.notices.append(_NO_END_TOKEN)
        reply = Reply(ids, logprobs, sequence.stop_reason, _top_logprobs(sequence) if sampling.top_logprobs else [])
        if on_tokens:
            on_tokens(reply)  # the service does not stream
        return reply

    async def load(self, source: str | Channel | None, version: int = 0) -> None:
        """`source` is the `tinker://` path of sampler weights. A reply in progress ends on those it began with."""
        assert isinstance(source, str)
        with service_errors(f"load {source}"):
            # On a thread, because the SDK takes a lock before it hands out the future.
            created = await asyncio.to_thread(self._service.create_sampling_client, model_path=source)
            self._client = await created

    async def sleep(self, keep_weights: bool = False) -> None:
        """The devices are the service's, so there is nothing to free."""

    def check_health(self) -> None:
        """A request that fails costs only itself, so there is no lasting fault to report."""

    def close(self) -> None:
        """Leaves the service client open, since the learner shares it."""


def _top_logprobs(sequence: "tinker.types.SampledSequence") -> list[TopLogprobs]:
    tops = [top for top in sequence.topk_logprobs or [] if top]
    if len(tops) != len(sequence.tokens):
        raise NotImplementedError("this Tinker service does not return top logprobs")
    return [sorted((pair for pair in top if pair[1] > -math.inf), key=lambda pair: -pair[1]) for top in tops]
