"""The engine that needs only torch and transformers."""

import asyncio
import gc
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agl_ray.model import adapters, broadcast
from agl_ray.model.chat.grammar import Grammars
from agl_ray.model.cpu.layers import fuse_layers
from agl_ray.model.cpu.library import has_kernels, kernel_notices
from agl_ray.model.files import model_folder
from agl_ray.model.loading import ORDINARY_ID, device_memory, load_model, pick_device, pick_dtype
from agl_ray.model.vision import Vision
from agl_ray.training.sampler.base import EngineSettings
from agl_ray.training.sampler.decoding import Request, SeparateBatch, sample
from agl_ray.training.sampler.shared_batch import SharedBatch
from agl_ray.training.sampler.weights import assign_weights, drop_weights, load_adapter, map_weights, speed_up_decoding
from agl_ray.types.calls import Channel, Ids, OnTokens, Reply, Sampling
from agl_ray.utils.concurrency import settle

Batch = SharedBatch | SeparateBatch
# A pass costs almost as much for one request as for dozens, so an idle engine lets a burst arrive before it starts.
_QUIET_S = 0.03
_LONGEST_GATHER_S = 1.0
_CPU_MEMORY_SHARE = 0.2
_CHECK_BYTES = 2**26


class TorchEngine:
    """An `Engine` that does continuous batching over a transformers model, on a CPU or a GPU."""

    def __init__(self, settings: EngineSettings) -> None:
        self.seconds: Counter[str] = Counter()
        self._settings = settings
        self._device = pick_device()
        self.notices = kernel_notices(self._device)
        self._dtype = pick_dtype(settings.precision, self._device)
        self._thread = ThreadPoolExecutor(1, "torch-engine")  # the model and the batch are touched only there
        self._waiting: deque[Request] = deque()
        self._futures: dict[Request, asyncio.Future[Reply]] = {}
        self._listeners: dict[Request, OnTokens] = {}
        self._decoder: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self._awake.set()
        self._version = 0
        self._model: Any = None
        self._can_share_pass = True
        self.batch: Batch | None = None
        self._grammars = Grammars(model_folder(settings.model))
        self._vision = Vision.of(model_folder(settings.model), settings.image_options)
        self._thread.submit(self._start, str(model_folder(settings.model))).result()

    async def generate(self, prompt: Ids, sampling: Sampling, on_tokens: OnTokens | None = None) -> Reply:
        if sampling.images and not (self._vision and self._can_share_pass):
            raise NotImplementedError("the torch engine cannot show images to this model")
        matcher = await asyncio.to_thread(self._grammars.matcher, sampling.grammar) if sampling.grammar else None
        request = Request(prompt, sampling, matcher)
        self._futures[request] = future = asyncio.get_running_loop().create_future()
        if on_tokens:
            self._listeners[request] = on_tokens
        self._waiting.append(request)
        if self._decoder is None or self._decoder.done():
            self._decoder = asyncio.create_task(self._decode())
        return await future

    async def load(self, source: str | Channel | None, version: int = 0) -> None:
        is_adapter = isinstance(source, str) and Path(source, adapters.CONFIG_FILE).exists()
        await self.sleep(keep_weights=source is None or is_adapter, leaves_device=False)
        await asyncio.wrap_future(self._thread.submit(self._load, source, is_adapter))
        self._version = version
        self._awake.set()

    async def sleep(self, keep_weights: bool = False, leaves_device: bool = True) -> None:
        self._awake.clear()
        await asyncio.wrap_future(self._thread.submit(self._unload, keep_weights, leaves_device))

    def check_health(self) -> None:
        """A pass that fails costs only its own requests, so there is no lasting fault to report."""

    def close(self) -> None:
        self._thread.shutdown()

    async def _decode(self) -> None:
        began, seen = time.monotonic(), 0
        while seen < len(self._waiting) and time.monotonic() - began < _LONGEST_GATHER_S:
            seen = len(self._waiting)
            await asyncio.sleep(_QUIET_S)
        while self._futures:
            while not self._awake.is_set():  # it may have gone to sleep again before this task ran
                await self._awake.wait()
            abandoned = {request for request, future in self._futures.items() if future.done()}
            self._waiting = deque(request for request in self._waiting if request not in abandoned)
            ended = await asyncio.wrap_future(self._thread.submit(self._step, abandoned))
            self._stream()
            for request, result in ended.items():
                self._listeners.pop(request, None)
                settle(self._futures.pop(request), result)

    def _stream(self) -> None:
        """Runs between two steps, when the engine's thread leaves the requests alone."""
        for request, on_tokens in self._listeners.items():
            future = self._futures[request]
            if not future.done() and (run := request.take_new_tokens()):
                try:
                    on_tokens(run)
                except Exception as error:
                    settle(future, error)

    @torch.inference_mode()
    def _step(self, abandoned: set[Request]) -> dict[Request, Reply | Exception]:
        """One token for every running request. Returns those that ended."""
        batch = self.batch
        assert batch, "a sleeping engine gets no requests"
        ended: dict[Request, Reply | Exception] = dict.fromkeys(abandoned, RuntimeError("The caller has left."))
        try:
            for request in abandoned.intersection(batch.requests):
                batch.remove(request)
            ended |= self._admit(batch)
            if running := list(batch.requests):
                began, before = time.perf_counter(), batch.computed_tokens
                logits = self._vision.forbid_placeholders(batch.forward()) if self._vision else batch.forward()
                tokens, logprobs, tops = sample(logits, running)
                spent, decoding = time.perf_counter() - began, len(running) / (batch.computed_tokens - before)
                self.seconds.update({"decode": spent * decoding, "prefill": spent * (1 - decoding)})
                replies = map(Request.append, running, tokens, logprobs, tops, repeat(self._version))
                finished = {request: reply for request, reply in zip(running, replies, strict=True) if reply}
                ended |= finished
                for request in reversed(finished):
                    batch.remove(request)
        except Exception as error:
            ended = dict.fromkeys(batch.requests, error) | ended
            batch.clear()
        return ended

    def _admit(self, batch: Batch) -> dict[Request, Exception]:
        """Admits as many waiting requests as there is room for. Returns those whose memory or images failed."""
        refused: dict[Request, Exception] = {}
        while self._waiting:
            try:
                if not batch.admit(self._waiting[0]):
                    break
            except (RuntimeError, ValueError, LookupError) as error:
                refused[self._waiting[0]] = error
            self._waiting.popleft()
        return refused

    def _start(self, folder: str) -> None:
        """Loads the model, and checks on a small case that shared decoding gives what the model itself gives."""
        self._model = load_model(folder, self._dtype).to(self._device)
        first_id = min(ORDINARY_ID, self._model.config.get_text_config().vocab_size - 10)
        prompts = [first_id + np.array(ids, np.int32) for ids in ([5, 6, 7, 8, 9], [5, 6, 7, 3, 4])]
        try:
            with torch.inference_mode():
                expected = self._model(torch.tensor(np.stack(prompts), device=self._device).long()).logits[:, -1]
            self._fuse()
            self._speed_up()
            with torch.inference_mode():
                batch = SharedBatch(self._model, _CHECK_BYTES, self._vision)
                for prompt in prompts:
                    batch.admit(Request(prompt, Sampling(1, 1.0, 0, ())))
                ours, stock = (logits.float().log_softmax(-1) for logits in (batch.forward(), expected))
                gap = ((ours - stock).abs() * stock.exp()).sum(-1).mean()  # bf16 throws unlikely tokens far off
            if not gap < (1e-3 if self._dtype == torch.float32 else 0.25):
                raise NotImplementedError(f"its logprobs move by {gap:.2g} when requests share a pass")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError, TypeError) as error:
            self.notices.append(f"The torch engine decodes this model's requests one by one, which is slow: {error}.")
            self._can_share_pass = False
            self._build(folder)
        self.batch = self._new_batch()

    def _load(self, source: str | Channel | None, is_adapter: bool) -> None:
        if isinstance(source, Channel):
            if not assign_weights(self._model, dict(broadcast.receive(source, self._device)), self._device):
                raise RuntimeError("The learner has sent the weights of another model.")
            self._speed_up()
        elif source and not is_adapter:
            if not (self._model and map_weights(self._model, source, self._device)):
                self._build(source)
            self._speed_up()
        else:
            self._move(self._device)
            if source:
                load_adapter(self._model, Path(source), self._device, self._dtype)
        self.batch = self._new_batch()

    def _build(self, folder: str) -> None:
        self._model = None
        gc.collect()  # so that two models are never held at once
        self._model = load_model(folder, self._dtype).to(self._device)
        self._fuse()

    def _fuse(self) -> None:
        if self._can_share_pass and has_kernels(self._device):
            fuse_layers(self._model)

    def _speed_up(self) -> None:
        if self._can_share_pass and self._device.type == "cpu":
            speed_up_decoding(self._model)

    def _move(self, device: torch.device) -> None:
        if self._device.type == "cuda":
            self._model.to(device)

    def _unload(self, keep_weights: bool, leaves_device: bool) -> None:
        """Requests in progress keep their tokens, and go back to the head of the queue."""
        self._waiting.extendleft(reversed(self.batch.requests if self.batch else ()))
        self.batch = None
        if self._model and not keep_weights:
            drop_weights(self._model)
        elif self._model and leaves_device:
            self._move(torch.device("cpu"))
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _new_batch(self) -> Batch:
        if not self._can_share_pass:
            return SeparateBatch(self._model)
        memory = device_memory(self._device)
        if self._device.type == "cpu":
            return SharedBatch(self._model, int(memory * _CPU_MEMORY_SHARE), self._vision)
        room = int(memory * self._settings.gpu_memory) - self._model.get_memory_footprint()
        return SharedBatch(self._model, room, self._vision)
