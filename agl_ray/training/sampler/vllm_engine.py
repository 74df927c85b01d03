"""The engine that runs vLLM."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any
from uuid import uuid4

from agl_ray.model import broadcast
from agl_ray.model.files import model_folder
from agl_ray.model.loading import pick_device, pick_dtype
from agl_ray.training.sampler.base import EngineSettings
from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling, TopLogprobs


class WorkerExtension:
    """Methods that vLLM adds to its worker class, for `collective_rpc` to call."""

    def receive_weights(self: Any, **channel: Any) -> str | None:
        """Loads broadcast weights. A failure is returned, since raising in mid-reload would break the next reload."""
        failure = None

        def received() -> Iterator[Any]:
            nonlocal failure
            try:
                yield from broadcast.receive(Channel(**channel), self.device)
            except RuntimeError as error:
                failure = str(error)

        self.reload_weights(weights_iterator=received())
        return failure

    def repack_output_layer(self: Any) -> None:
        """On a CPU vLLM multiplies by a packed copy of each weight, and a reload leaves that of a tied head stale."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)


class VllmEngine:
    """An `Engine` on vLLM's `AsyncLLM`. Token ids go in and come out, so vLLM tokenises nothing."""

    def __init__(self, settings: EngineSettings) -> None:
        # vLLM reads these as it is imported. Left alone, it reports usage and listens on the outside address.
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        device = pick_device()
        self.notices: list[str] = []
        self.seconds: Counter[str] = Counter()
        self._on_cpu = device.type == "cpu"
        self._frees_memory = settings.shares_gpu and not self._on_cpu  # vLLM's CPU build cannot
        self._asleep = False
        placement: dict[str, Any] = {"gpu_memory_utilization": settings.gpu_memory}
        if self._on_cpu:
            placement = {"kv_cache_memory_bytes": 2**30, "block_size": 32, "enforce_eager": True}
            if settings.tensor_parallel > 1:  # or it wants a NUMA node for each worker
                os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        arguments = AsyncEngineArgs(
            model=str(model_folder(settings.model)),
            dtype=str(pick_dtype(settings.precision, device)).removeprefix("torch."),
            max_model_len=settings.max_context,
            structured_outputs_config=StructuredOutputsConfig(backend="guidance"),  # whose masks the learner repeats
            generation_config="vllm",  # not the model's own top-p, top-k and penalties
            logprobs_mode="processed_logprobs",  # after temperature, as the learner computes them
            enable_prefix_caching=True,
            enable_sleep_mode=self._frees_memory,
            disable_log_stats=True,
            worker_extension_cls=f"{__name__}.{WorkerExtension.__name__}",
            tensor_parallel_size=settings.tensor_parallel,
            # Inside an actor it would otherwise ask Ray for GPUs, beside those that it has been given.
            distributed_executor_backend="mp" if settings.tensor_parallel > 1 else None,
            **placement,
        )
        self._llm = AsyncLLM.from_engine_args(arguments)

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        parameters = SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            seed=sampling.seed,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # the stop ids alone decide
            logprobs=sampling.top_logprobs,  # besides that of the sampled token
            detokenize=False,
            structured_outputs=StructuredOutputsParams(grammar=sampling.grammar) if sampling.grammar else None,
            output_kind=RequestOutputKind.DELTA if on_tokens else RequestOutputKind.FINAL_ONLY,
        )
        stream = self._llm.generate({"prompt_token_ids": prompt.tolist()}, parameters, uuid4().hex)
        runs = []
        async with aclosing(stream):  # closing it aborts the request, should `on_tokens` raise
            async for result in stream:
                (output,) = result.outputs
                if output.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r}.")
                if output.token_ids:
                    runs.append(_as_reply(output, sampling))
                    if on_tokens:
                        on_tokens(runs[-1])
        return Reply.join(runs)

    async def load(self, source: str | Channel) -> None:
        # Room for the weights comes first and for the KV cache last, so loading has the rest to work in.
        if self._asleep:
            await self._llm.wake_up(["weights"])
        else:
            await self._llm.pause_generation(mode="abort")  # clears out requests whose callers have left
        if isinstance(source, str):
            await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": source})
        else:
            failures = await self._llm.collective_rpc("receive_weights", kwargs=asdict(source))
            if failure := next(filter(None, failures), None):
                raise RuntimeError(f"The broadcast of the weights failed: {failure}")
        if self._on_cpu:
            await self._llm.collective_rpc("repack_output_layer")
        if self._asleep:
            await self._llm.wake_up(["kv_cache"])
            self._asleep = False
        # The prefix cache survives a reload, and would give the old weights' logprobs.
        if not await self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache after a change of weights.")
        await self._llm.resume_generation()

    async def sleep(self) -> None:
        if self._frees_memory:
            await self._llm.sleep(level=2)  # drops the weights too; `load` brings new ones
            self._asleep = True

    def check_health(self) -> None:
        if self._llm.errored:
            raise self._llm.dead_error

    def close(self) -> None:
        self._llm.shutdown()


def _as_reply(output: Any, sampling: Sampling) -> Reply:
    ids = list(output.token_ids)
    logprobs = [choices[token].logprob for token, choices in zip(ids, output.logprobs, strict=True)]
    tops = [_likeliest(choices, sampling.top_logprobs) for choices in output.logprobs] if sampling.top_logprobs else []
    return Reply(ids, logprobs, "stop" if ids[-1] in sampling.stop_ids else "length", tops)


def _likeliest(choices: dict[int, Any], count: int) -> TopLogprobs:
    """vLLM lists the sampled token first whatever its rank, and fills up with ids that the grammar forbids."""
    possible = [(token, choice.logprob) for token, choice in choices.items() if choice.logprob > -math.inf]
    return sorted(possible, key=lambda pair: -pair[1])[:count]
