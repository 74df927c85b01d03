"""A loopback server that speaks the Tinker SDK's wire protocol, and really samples and trains a LoRA adapter.

The training maths shares nothing with agl_ray. Only sampling does, for its batching: TorchEngine on merged weights.
"""

import asyncio
import functools
import secrets
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from peft import LoraConfig, get_peft_model
from tinker.proto import tinker_public_pb2 as wire
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.types.calls import Sampling

_PASS_TOKENS = 1024
_POLL_S = 20
_DTYPES = {wire.DTYPE_FLOAT32: np.float32, wire.DTYPE_INT64: np.int64}


@dataclass
class Datum:
    tokens: np.ndarray
    target_tokens: np.ndarray
    logprobs: np.ndarray
    advantages: np.ndarray


class Adapter:
    """A model with LoRA on every linear layer but the head, and its optimiser."""

    def __init__(self, folder, base_model, rank, seed=0):
        self.base_model, self.rank = base_model, rank
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            config = LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear")
            self.model = get_peft_model(_load(folder), config).eval()
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values())

    @classmethod
    def read(cls, folder, file, with_optimizer=False):
        saved = torch.load(file)
        adapter = cls(folder, saved["base_model"], saved["rank"])
        for name, weight in adapter.weights.items():
            weight.data.copy_(saved["weights"][name])
        if with_optimizer:
            adapter.optimizer.load_state_dict(saved["optimizer"])
        return adapter

    def write(self, file, with_optimizer):
        optimizer = self.optimizer.state_dict() if with_optimizer else None
        weights = {name: weight.data for name, weight in self.weights.items()}
        torch.save({"base_model": self.base_model, "rank": self.rank, "weights": weights, "optimizer": optimizer}, file)

    def forward_backward(self, data, loss_fn):
        """Adds the gradient of the loss, summed over tokens. Returns that loss and each datum's logprobs."""
        total, scored = 0.0, []
        rows = max(1, _PASS_TOKENS // max(len(datum.tokens) for datum in data))
        for start in range(0, len(data), rows):
            batch = data[start : start + rows]
            # Padding lies to the right, where nothing sees it, and has advantage 0.
            tokens, targets, sampled, advantages = (
                pad_sequence([torch.tensor(getattr(datum, name)) for datum in batch], batch_first=True)
                for name in ("tokens", "target_tokens", "logprobs", "advantages")
            )
            logprobs = _logprobs(self.model, tokens.long(), targets)
            ratio = (logprobs - sampled).exp()
            gains = ratio * advantages
            if loss_fn == "ppo":
                gains = torch.minimum(gains, ratio.clamp(0.8, 1.2) * advantages)
            loss = -gains.sum()
            loss.backward()
            total += loss.item()
            scored += [row[: len(datum.tokens)] for row, datum in zip(logprobs.detach().numpy(), batch, strict=True)]
        return total, scored

    def optim_step(self, adam):
        if adam["grad_clip_norm"]:
            torch.nn.utils.clip_grad_norm_(self.weights.values(), adam["grad_clip_norm"])
        self.optimizer.param_groups[0].update(
            lr=adam["learning_rate"],
            betas=(adam["beta1"], adam["beta2"]),
            eps=adam["eps"],
            weight_decay=adam["weight_decay"],
        )
        self.optimizer.step()
        self.optimizer.zero_grad()


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _logprobs(model, tokens, targets):
    return model(tokens, use_cache=False).logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def _read_datum(message):
    tokens = np.concatenate([np.frombuffer(chunk.encoded_text.tokens, np.int32) for chunk in message.model_input])
    inputs = {name: np.frombuffer(each.dense, _DTYPES[each.dtype]) for name, each in message.loss_fn_inputs.items()}
    if any(len(each) != len(tokens) for each in inputs.values()):
        raise HTTPException(400, "Every loss input must be as long as the model input.")
    return Datum(tokens, **inputs)


class TinkerServer:
    """Each `on_` method answers the route of its name. Slow work returns a request id, for `retrieve_future`."""

    def __init__(self, model_folder, scratch, url):
        self.url = url
        # For tests to read.
        self.requests = []  # (route, key, JSON body or None)
        self.batches = []  # (loss_fn, [Datum]) of each forward_backward
        self.sampling = 0  # samples under way
        # For tests to set.
        self.key = None  # the only key to accept; None accepts any
        self.statuses = {}  # an HTTP error to answer with, by route
        self.failing = set()  # routes whose work fails once accepted
        self.withheld = set()  # "tokens", "logprobs" or "end token": left out of samples

        self._folder, self._scratch = model_folder, scratch
        self._thread = ThreadPoolExecutor(1, "tinker-server")  # adapters are touched only there
        self._adapters, self._samplers, self._saved, self._work, self._next = {}, {}, {}, {}, {}
        self._turn = asyncio.Condition()
        # The base model and the newest weights. An engine that falls out lives until its requests end.
        self._engine = functools.lru_cache(2)(self._start_engine)
        self._scorer = functools.lru_cache(1)(self.model)

    def bodies(self, route):
        return [body for each, _, body in self.requests if each == route]

    def model(self, path):
        """The plain transformers model that a `tinker://` path stands for; None is the base model."""
        if path is None:
            return _load(self._folder)
        return Adapter.read(self._folder, self._saved[path][0]).model.merge_and_unload()

    async def answer(self, route: str, request: Request):
        key, content = request.headers.get("x-api-key"), await request.body()
        body = await request.json() if content and "json" in request.headers["content-type"] else None
        self.requests.append((route, key, body))
        if route == "healthz":
            return {"status": "ok"}
        if not key or self.key not in (None, key):
            raise HTTPException(401, "Unknown API key.")
        if route in self.statuses:
            raise HTTPException(self.statuses[route], "The test asked for this error.")
        match route.split("/"):
            case ["retrieve_future"]:
                return await self._retrieve(body["request_id"])
            case ["forward_backward"]:
                return self._forward_backward(wire.ForwardBackwardRequest.FromString(content))
            case ["samplers", sampler]:
                base_model, path = self._samplers[sampler]
                return {"sampler_id": sampler, "base_model": base_model, "model_path": path}
            case ["sessions", session, "finish"]:
                self._adapters = {name: each for name, each in self._adapters.items() if not name.startswith(session)}
                return Response(status_code=204)
            case parts if handler := getattr(self, "on_" + "_".join(parts), None):
                return handler(body)
        raise HTTPException(404, f"No route {route}.")

    def on_client_config(self, body):
        return {}

    def on_client_dynamic_config(self, body):
        return {"sample_cancel_enabled": True}

    def on_create_session(self, body):
        return {"type": "create_session", "session_id": secrets.token_hex(8)}

    def on_session_heartbeat(self, body):
        return {"type": "session_heartbeat"}

    def on_cancel_future(self, body):
        self._work[body["request_id"]].cancel()
        return Response(status_code=204)

    def on_create_model(self, body):
        lora = body["lora_config"]
        make = functools.partial(Adapter, self._folder, body["base_model"], lora["rank"], lora.get("seed", 0))
        return self._create("create_model", body, make)

    def on_load_weights(self, body):
        file, base_model = self._find(body["path"], "weights")
        if body.get("base_model", base_model) != base_model:
            raise HTTPException(400, f"The checkpoint is of {base_model}.")
        return self._create("load_weights", body, lambda: Adapter.read(self._folder, file, body["optimizer"]))

    def on_get_info(self, body):
        adapter = self._adapters[body["model_id"]]
        return {
            "model_id": body["model_id"],
            "model_data": {"model_name": adapter.base_model},
            "lora_rank": adapter.rank,
        }

    def on_optim_step(self, body):
        def work(adapter):
            adapter.optim_step(body["adam_params"])
            return {"metrics": {}}

        return self._in_turn("optim_step", body["model_id"], body["seq_id"], work)

    def on_save_weights(self, body):
        return self._save("save_weights", "weights", body)

    def on_save_weights_for_sampler(self, body):
        return self._save("save_weights_for_sampler", "sampler_weights", body)

    def on_create_sampling_session(self, body):
        sampler, path = secrets.token_hex(8), body.get("model_path")
        self._samplers[sampler] = (self._find(path, "sampler_weights")[1] if path else body["base_model"], path)
        return {"type": "create_sampling_session", "sampling_session_id": sampler}

    def on_asample(self, body):
        parameters = body["sampling_params"]
        if (body["num_samples"], parameters["top_k"], parameters["top_p"]) != (1, -1, 1):
            raise HTTPException(400, "This server draws one sample from the whole distribution.")
        if not 0 <= parameters.get("seed", 0) < 2**64:
            raise HTTPException(400, "The seed is out of range.")
        name = f"{body['sampling_session_id']}:{body['seq_id']}"
        return self._submit("asample", name, lambda: self._sample(body)) | {"sample_sequence_ids": [name]}

    async def _sample(self, body):
        path, parameters = self._samplers[body["sampling_session_id"]][1], body["sampling_params"]
        prompt = np.array([token for chunk in body["prompt"]["chunks"] for token in chunk["tokens"]], np.int32)
        seed, stop = parameters.get("seed", secrets.randbits(32)), tuple(parameters.get("stop", ()))
        engine = await self._compute(self._engine, path)
        self.sampling += 1
        try:
            reply = await engine.generate(
                prompt, Sampling(parameters["max_tokens"], parameters["temperature"], seed, stop)
            )
        finally:
            self.sampling -= 1
        stopped = reply.finish_reason == "stop"
        kept = -1 if stopped and "end token" in self.withheld else None
        response = wire.SampleResponse()
        sequence = response.sequences.add(stop_reason=wire.STOP_REASON_STOP if stopped else wire.STOP_REASON_LENGTH)
        if "tokens" not in self.withheld:
            sequence.tokens = np.array(reply.ids[:kept], np.int32).tobytes()
        if "logprobs" not in self.withheld:
            sequence.logprobs = np.array(reply.logprobs[:kept], np.float32).tobytes()
        if body.get("prompt_logprobs"):
            response.prompt_logprobs = await self._compute(self._score, path, prompt)
        return response

    @torch.no_grad()
    def _score(self, path, prompt):
        tokens = torch.tensor(prompt[None]).long()
        logprobs = _logprobs(self._scorer(path), tokens[:, :-1], tokens[:, 1:])[0]
        return np.array([np.nan, *logprobs.tolist()], np.float32).tobytes()

    def _start_engine(self, path):
        with tempfile.TemporaryDirectory(dir=self._scratch) as merged:
            if path:
                self.model(path).save_pretrained(merged)
            folder = merged if path else str(self._folder)
            return start_engine(EngineSettings("torch", folder, "fp32", 4096, gpu_memory=0.2, shares_gpu=True))

    def _forward_backward(self, request):
        if request.loss_fn not in ("importance_sampling", "ppo") or request.forward_only:
            raise HTTPException(400, "This server trains with importance_sampling or ppo, and does nothing else.")
        data = [_read_datum(message) for message in request.data]
        self.batches.append((request.loss_fn, data))

        def work(adapter):
            loss, scored = adapter.forward_backward(data, request.loss_fn)
            output = wire.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
            logprobs = output.loss_fn_outputs.add(num_datums=len(data)).fields["logprobs"]
            logprobs.dtype, logprobs.data = wire.DTYPE_FLOAT32, np.concatenate(scored).tobytes()
            logprobs.offsets = np.cumsum([0, *(row.nbytes for row in scored)], dtype=np.int64).tobytes()
            return output

        return self._in_turn("forward_backward", request.model_id, request.seq_id, work)

    def _create(self, route, body, make):
        model_id = f"{body['session_id']}:train:{body['model_seq_id']}"  # the SDK works out the same

        async def work():
            self._adapters[model_id], self._next[model_id] = await self._compute(make), 1
            return {"type": route, "model_id": model_id}

        return self._submit(route, model_id, work)

    def _save(self, route, kind, body):
        path = f"tinker://{body['model_id']}/{kind}/{body['path']}"

        def work(adapter):
            if path in self._saved:
                raise FileExistsError(path)
            file = self._scratch / secrets.token_hex(8)
            adapter.write(file, with_optimizer=kind == "weights")
            self._saved[path] = file, adapter.base_model
            return {"type": route, "path": path}

        return self._in_turn(route, body["model_id"], body["seq_id"], work)

    def _find(self, path, kind):
        if path not in self._saved or f"/{kind}/" not in path:
            raise HTTPException(404, f"No {kind} at {path}.")
        return self._saved[path]

    def _in_turn(self, route, model_id, seq_id, work):
        """A model's requests run in the order of their numbers. The SDK sends the first chunk of a batch last."""

        async def run():
            async with self._turn:
                await self._turn.wait_for(lambda: self._next[model_id] == seq_id)
                self._next[model_id] += 1
                self._turn.notify_all()
                return await self._compute(work, self._adapters[model_id])

        return self._submit(route, f"{model_id}:{seq_id}", run)

    def _submit(self, route, request_id, work):
        async def run():
            result = await work()
            if route in self.failing:
                raise RuntimeError("The test asked for this failure.")
            return result

        if request_id not in self._work:  # a request that is sent again runs once
            self._work[request_id] = asyncio.create_task(run())
        return {"request_id": request_id}

    async def _retrieve(self, request_id):
        task = self._work[request_id]
        await asyncio.wait([task], timeout=_POLL_S)
        if not task.done():
            return JSONResponse({"queue_state": "active"}, 408)
        if task.cancelled() or task.exception():
            return {"error": "Cancelled." if task.cancelled() else repr(task.exception()), "category": "server"}
        if isinstance(result := task.result(), dict):
            return result
        return Response(result.SerializeToString(), media_type="application/x-protobuf")

    def _compute(self, function, *arguments):
        return asyncio.wrap_future(self._thread.submit(function, *arguments))


@contextmanager
def tinker_server(model_folder):
    """Serves the model in `model_folder` under any name. What is saved lasts until the server stops."""
    # The socket listens from the start, so a client need not wait for uvicorn.
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = TinkerServer(model_folder, Path(scratch), f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = FastAPI()
        app.add_api_route("/api/v1/{route:path}", server.answer, methods=["GET", "POST"])
        config = uvicorn.Config(app, log_config=None, timeout_keep_alive=600, timeout_graceful_shutdown=1)
        http = uvicorn.Server(config)
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            http.should_exit = True
            thread.join()
            server._thread.shutdown(cancel_futures=True)
