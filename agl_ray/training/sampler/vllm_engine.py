"""The engine that runs vLLM."""

import asyncio
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from transformers import AutoConfig

from agl_ray.model import adapters, broadcast
from agl_ray.model.attention import ignores_window
from agl_ray.model.files import model_folder
from agl_ray.model.loading import meta_model, pick_device, pick_dtype, read_config
from agl_ray.training.sampler.base import VLLM_LORA_RANKS, EngineSettings
from agl_ray.training.sampler.vllm_images import VllmImages
from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling, Shaping, TopLogprobs

_ADAPTERS_ON_GPU = 3  # the replies of any further one wait their turn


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

    def repack_for_cpu(self: Any) -> None:
        """On a CPU vLLM multiplies by packed weights, and a reload packs neither a tied head nor experts again."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for layer in self.get_model().modules():
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)
            elif hasattr(layer, "w13_weight"):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


class VllmEngine:
    """An `Engine` on vLLM's `AsyncLLM`. Token ids go in and come out, so vLLM tokenises nothing."""

    def __init__(self, settings: EngineSettings) -> None:
        # vLLM reads these as it is imported. Left alone, it reports usage and listens on the outside address.
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        device = pick_device()
        self.notices: list[str] = []
        self.seconds: Counter[str] = Counter()
        self._on_cpu = device.type == "cpu"
        self._frees_memory = settings.shares_gpu and not self._on_cpu  # vLLM's CPU build cannot
        self._asleep = False
        self._version, self._adapter = 0, None
        self._adapter_numbers = itertools.count(1)
        self._has_adapters = settings.lora_rank > 0
        self._images = VllmImages.of(model_folder(settings.model), settings.image_options)
        if self._on_cpu and settings.tensor_parallel > 1:  # or it wants a NUMA node for each worker
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        arguments = AsyncEngineArgs(**engine_arguments(settings, device))
        # Only for a server does vLLM choose its batch limits by the hardware.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        shaping = _shaping_arguments(sampling.shaping) if sampling.shaping else {}
        if self._images:
            shaping["logit_bias"] = (shaping.get("logit_bias") or {}) | self._images.logit_bias
        parameters = SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            seed=sampling.seed,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # the stop ids alone decide
            logprobs=sampling.top_logprobs,  # besides that of the sampled token
            detokenize=False,
            structured_outputs=StructuredOutputsParams(grammar=sampling.grammar) if sampling.grammar else None,
            output_kind=RequestOutputKind.DELTA,  # so that each run of tokens gets the version of its own weights
            **shaping,
        )
        tokens = {"prompt_token_ids": prompt.tolist()}
        if sampling.images:
            assert self._images
            tokens = await asyncio.to_thread(self._images.vllm_prompt, prompt, sampling.images)
        stream = self._llm.generate(tokens, parameters, uuid4().hex, lora_request=self._adapter)
        runs, first_version = list[Reply](), self._version
        async with aclosing(stream):  # closing it aborts the request, should `on_tokens` raise
            async for result in stream:
                (output,) = result.outputs
                if self._images and sampling.images and not runs:
                    self._images.check_expansion(prompt, result.prompt_token_ids)
                if output.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r}.")
                if output.token_ids:
                    # A reply keeps the adapter that it began with.
                    runs.append(_as_reply(output, sampling, first_version if self._has_adapters else self._version))
                    if on_tokens:
                        on_tokens(runs[-1])
        return Reply.join(runs)

    async def load(self, source: str | Channel | None, version: int = 0) -> None:
        # Room for the weights comes first and for the KV cache last, so loading has the rest to work in.
        if self._asleep:
            await self._llm.wake_up(["weights"])
        try:
            if source and self._has_adapters:
                await self._add_adapter(source)
            elif source:
                await self._replace_weights(source)
        except Exception:
            if self._asleep:  # a learner that has died needs the whole GPU to come back
                await self.sleep(keep_weights=self._has_adapters)
            raise
        self._version = version
        if self._asleep:
            await self._llm.wake_up(["kv_cache"])
            self._asleep = False
        await self._llm.resume_generation()

    async def _add_adapter(self, folder: str | Channel) -> None:
        """The prefix cache tells adapters apart by name, so nothing has to pause."""
        from vllm.lora.request import LoRARequest

        assert isinstance(folder, str)
        adapter = None
        if Path(folder, adapters.CONFIG_FILE).exists():  # or it is the starting model
            number = next(self._adapter_numbers)
            await self._llm.add_lora(adapter := LoRARequest(f"adapter-{number}", number, folder))
        self._adapter = adapter

    async def _replace_weights(self, source: str | Channel) -> None:
        if not self._asleep:  # this also clears the cache, so that running requests compute theirs anew
            await self._llm.pause_generation(mode="keep", clear_cache=True)
        if isinstance(source, str):
            await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": source})
        else:
            failures = await self._llm.collective_rpc("receive_weights", kwargs=asdict(source))
            if failure := next(filter(None, failures), None):
                raise RuntimeError(f"The broadcast of the weights failed: {failure}")
        if self._on_cpu:
            await self._llm.collective_rpc("repack_for_cpu")

    async def sleep(self, keep_weights: bool = False) -> None:
        if self._frees_memory:
            await self._llm.sleep(level=1 if keep_weights else 2, mode="keep")
            self._asleep = True

    def check_health(self) -> None:
        if self._llm.errored:
            raise self._llm.dead_error

    def close(self) -> None:
        self._llm.shutdown()


def engine_arguments(settings: EngineSettings, device: torch.device) -> dict[str, Any]:
    """The user's `engine_args` replace those that only affect speed. The config refuses the others."""
    from vllm.config import StructuredOutputsConfig

    folder = model_folder(settings.model)
    tunable: dict[str, Any] = {"enable_prefix_caching": True, "disable_log_stats": True}
    if device.type == "cpu":
        tunable |= {"kv_cache_memory_bytes": 2**30, "block_size": 32, "enforce_eager": True}
    else:
        tunable |= {"gpu_memory_utilization": settings.gpu_memory}
    if settings.lora_rank:
        rank = min(each for each in VLLM_LORA_RANKS if each >= settings.lora_rank)
        tunable |= {"enable_lora": True, "max_lora_rank": rank}
        # Otherwise it would make room for adapters on every expert, and run their slower kernels.
        paths = adapters.adapted_layers(meta_model(read_config(folder)))
        tunable |= {"lora_target_modules": sorted({path.rpartition(".")[2] for path in paths})}
        tunable |= {"max_loras": min(settings.adapters, _ADAPTERS_ON_GPU), "max_cpu_loras": 1 + settings.adapters}
    if ignores_window(AutoConfig.from_pretrained(folder)):  # vLLM would apply it
        tunable |= {"hf_overrides": {"sliding_window": None}}
    fixed: dict[str, Any] = {"mm_processor_kwargs": dict(settings.image_options)} if settings.image_options else {}
    fixed |= {
        "model": str(folder),
        "dtype": str(pick_dtype(settings.precision, device)).removeprefix("torch."),
        "max_model_len": settings.max_context,
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),  # whose masks the learner repeats
        "generation_config": "vllm",  # not the model's own top-p, top-k and penalties
        "logprobs_mode": "processed_logprobs",  # after temperature, as the learner computes them
        "enable_sleep_mode": settings.shares_gpu and device.type != "cpu",
        "worker_extension_cls": f"{__name__}.{WorkerExtension.__name__}",
        "tensor_parallel_size": settings.tensor_parallel,
        # Inside an actor it would otherwise ask Ray for GPUs, beside those that it has been given.
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else None,
    }
    return tunable | dict(settings.engine_args) | fixed


def _shaping_arguments(shaping: Shaping) -> dict[str, Any]:
    """vLLM refuses a top_p of 0, which means the likeliest token alone."""
    return asdict(shaping) | {"top_p": shaping.top_p or 1e-9, "logit_bias": shaping.logit_bias or None}


def _as_reply(output: Any, sampling: Sampling, version: int) -> Reply:
    ids = list(output.token_ids)
    logprobs = [choices[token].logprob for token, choices in zip(ids, output.logprobs, strict=True)]
    tops = [_likeliest(choices, sampling.top_logprobs) for choices in output.logprobs] if sampling.top_logprobs else []
    return Reply(ids, logprobs, "stop" if ids[-1] in sampling.stop_ids else "length", tops, [version] * len(ids))


def _likeliest(choices: dict[int, Any], count: int) -> TopLogprobs:
    """vLLM lists the sampled token first whatever its rank, and fills up with ids that the grammar forbids."""
    possible = [(token, choice.logprob) for token, choice in choices.items() if choice.logprob > -math.inf]
    return sorted(possible, key=lambda pair: -pair[1])[:count]
