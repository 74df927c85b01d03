"""The learner that trains a LoRA adapter on a Tinker service, through its SDK."""

import json
import math
import os
import re
import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from agl_ray.training.backends.tinker.engine import SEED_RANGE, service_errors
from agl_ray.training.rl.packs import flat_pack, holds_whole_reply, merge_turns
from agl_ray.training.rl.samples import Floats, Sample, samples_of
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Credit, Metrics, Trajectory

if TYPE_CHECKING:
    import tinker

T = TypeVar("T")

_PLACEHOLDER_KEY = "tml-dummy"  # the SDK wants a key even for a server that checks none
_KEY_FIX = "Set TINKER_API_KEY to a key from the Tinker console, or run `tinker auth login`."
_URL_FIX = "Check base_url, the network, and that the server is running."
_PROBE_S = 5
_SESSION_S = 15
# The SDK polls a dead server for ever. A live one may queue a request for long, so this is its own limit on sampling.
_REQUEST_S = 2 * 3600
# Stored weights are billed, and every step exports some. Those of `save` do not expire.
_EXPORT_TTL_S = 7 * 24 * 3600
_PATHS_FILE = "tinker.json"
_TEMPERATURE_NOTICE = (
    "Tinker trains on logprobs at temperature 1, but some calls were sampled at another, which biases the update. "
    "Sample at temperature 1."
)


@dataclass(frozen=True)
class TinkerSettings:
    """The settings of a run that the Tinker learner reads."""

    model_name: str
    lora_rank: int
    learning_rate: float
    loss_fn: Literal["importance_sampling", "ppo"]
    kl_penalty_coef: float
    seed: int  # of the adapter's first weights
    load_checkpoint_path: str | None  # a `tinker://` state whose weights a new run starts from


def connect(base_url: str | None) -> "tinker.ServiceClient":
    """Opens a session with telemetry off, and returns its client. The SDK finds the key, by its own rules."""
    os.environ["TINKER_TELEMETRY"] = "0"  # the SDK's only switch
    try:
        import tinker
        from tinker.lib.base_url import resolve_base_url
    except ImportError as error:
        raise InputError(f"The Tinker SDK cannot be imported: {error}. Install agl-ray[tinker].") from error

    url = resolve_base_url(base_url)
    placeholder = _placeholder_key(own_server=bool(base_url or os.environ.get("TINKER_BASE_URL")))
    _probe(url)
    service = tinker.ServiceClient(base_url=url, api_key=placeholder)
    failure = _open_session(service, url)
    if isinstance(failure, tinker.AuthenticationError | tinker.PermissionDeniedError):
        problem = "wants a key, and none is set" if placeholder else "refused the key"
        raise InputError(f"The Tinker service at {url} {problem}: {failure}. {_KEY_FIX}") from failure
    if failure:
        raise InputError(
            f"No Tinker session could be opened at {url}: {failure}. Check base_url and TINKER_API_KEY."
        ) from failure
    return service


def disconnect(service: "tinker.ServiceClient", status: Literal["success", "errored", "interrupted"]) -> None:
    """Ends the session, and with it any request still waiting. Never raises, and gives up on a dead server."""
    closing = service.close(status).future()
    wait([closing], _PROBE_S)
    closing.cancel()


def _placeholder_key(*, own_server: bool) -> str | None:
    """The key to send to a server that checks none, or None if the SDK has a real one."""
    import tinker

    key, found = os.environ.get("TINKER_API_KEY"), tinker.auth.tinker_has_credentials()
    # A stray newline makes an illegal header, which the SDK would take for a network fault and retry.
    if key and not (found and re.fullmatch(r"[!-~]+", key)):
        raise InputError(f"TINKER_API_KEY is malformed: a key starts with `tml-` and has no spaces. {_KEY_FIX}")
    if not found and not own_server:
        raise InputError(f"There is no usable Tinker key. {_KEY_FIX} For a server of your own, set base_url.")
    return None if found else _PLACEHOLDER_KEY


def _probe(url: str) -> None:
    """Checks that the server answers at all, where the SDK would retry for five minutes. No key is sent."""
    import httpx

    try:
        httpx.get(f"{url}/api/v1/healthz", timeout=_PROBE_S)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"The Tinker service at {url} cannot be reached: {error!r}. {_URL_FIX}") from error


def _open_session(service: "tinker.ServiceClient", url: str) -> BaseException | None:
    """Returns the SDK's error, if any. Its retries cannot be cancelled, so they run on a daemon thread."""
    opened: Future[object] = Future()

    def run() -> None:
        try:
            opened.set_result(service.holder)  # the first use opens the session
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=run, name="tinker-connect", daemon=True).start()
    if not wait([opened], _SESSION_S).done:
        raise InputError(
            f"The Tinker service at {url} opened no session within {_SESSION_S} s. It may be down or overloaded, or "
            "the account's billing may not be set up. Check both and try again."
        )
    return opened.exception()


class TinkerLearner:
    """Trains a LoRA adapter on the service. After resuming, it differs from the base model before its first step."""

    def __init__(self, service: "tinker.ServiceClient", settings: TinkerSettings, checkpoint: Path | None) -> None:
        self.notices: list[str] = []
        self.learning_rate = settings.learning_rate
        self._settings = settings
        self._client = _training_client(service, settings, checkpoint)
        self._reference: tinker.SamplingClient | None = None
        if settings.kl_penalty_coef:
            with service_errors(f"load {settings.model_name} for the KL term"):
                self._reference = _result(service.create_sampling_client(base_model=settings.model_name))
        if (rank := self._client.get_info().lora_rank) not in (None, settings.lora_rank):
            raise InputError(
                f"lora_rank: it is {settings.lora_rank}, but the checkpoint has rank {rank}. Set it to that."
            )

    def step(self, trajectories: Mapping[str, Trajectory], credits: Mapping[str, Credit]) -> Metrics:
        """One optimiser step. With nothing to learn from, nothing is sent and `train/updated` is 0."""
        if any(trajectory.images for trajectory in trajectories.values()):
            raise InputError("A prompt has an image, and agl-ray sends none to a Tinker service. Use a local learner.")
        every = samples_of(trajectories, credits)
        samples = [sample for sample in every if sample.advantage or self._reference]
        rows = [_Row([samples[place] for place in row]) for row in merge_turns(samples, holds_whole_reply)]
        flat = sum(sample.length for sample in samples)
        metrics: Metrics = {
            "tokens/flat": flat,
            "tokens/skipped": sum(sample.length for sample in every) - flat,
            "tokens/computed": sum(len(row.tokens) - 1 for row in rows),
            "train/updated": 1 if rows else 0,
        }
        if not rows:
            return metrics
        if _TEMPERATURE_NOTICE not in self.notices and any(sample.call.temperature != 1 for sample in samples):
            self.notices.append(_TEMPERATURE_NOTICE)

        advantages = [row.targets.advantages for row in rows]
        if self._reference:
            drifts = _drifts(self._reference, rows)
            metrics["policy/kl"] = mean = float(np.concatenate(drifts).mean())
            coefficient = self._settings.kl_penalty_coef
            advantages = [own + coefficient * (mean - drift) for own, drift in zip(advantages, drifts, strict=True)]
        output = self._update([row.datum(own) for row, own in zip(rows, advantages, strict=True)])
        return metrics | _output_metrics(output, rows)

    def export(self, name: str) -> str:
        """Saves the weights for the sampler, for a week. Returns their `tinker://` path."""
        with service_errors("save the sampler's weights"):
            return _result(self._client.save_weights_for_sampler(_unique(name), ttl_seconds=_EXPORT_TTL_S)).path

    def save(self, folder: Path) -> None:
        """The weights and the optimiser's state stay on the service; `folder` gets their paths."""
        name = _unique("checkpoint")
        with service_errors("save a checkpoint"):
            state, sampler = self._client.save_state(name), self._client.save_weights_for_sampler(name)
            paths = {"state_path": _result(state).path, "sampler_path": _result(sampler).path}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _PATHS_FILE).write_text(json.dumps(paths, indent=2) + "\n")

    def _update(self, data: list["tinker.Datum"]) -> "tinker.ForwardBackwardOutput":
        import tinker

        adam = tinker.AdamParams(learning_rate=self.learning_rate, beta1=0.9, beta2=0.95, eps=1e-8)
        with service_errors("train"):
            # Both are sent before either is awaited, so that the service can run them back to back.
            backward = self._client.forward_backward(data, self._settings.loss_fn)
            stepped = self._client.optim_step(adam)
            output = _result(backward)
            _result(stepped)
        return output


class _Row:
    """The calls of one conversation as one sequence. Position i predicts `tokens[i + 1]`."""

    def __init__(self, turns: Sequence[Sample]) -> None:
        self.tokens = np.concatenate([turns[-1].inputs(), turns[-1].call.output_ids[-1:]])
        self.targets = flat_pack([turns]).targets

    def datum(self, advantages: Floats) -> "tinker.Datum":
        import tinker

        inputs: dict[str, NDArray[np.generic]] = {
            "target_tokens": self.tokens[1:].astype(np.int64),
            "logprobs": self._spread(self.targets.sampled_logprobs),
            "advantages": self._spread(advantages * self.targets.weights),
        }
        return tinker.Datum(
            tinker.ModelInput.from_ints(self.tokens[:-1].tolist()),
            {name: tinker.TensorData.from_numpy(array) for name, array in inputs.items()},
        )

    def _spread(self, of_sampled: NDArray[np.floating]) -> Floats:
        values = np.zeros(len(self.tokens) - 1, np.float32)
        values[self.targets.sources] = of_sampled
        return values


def _drifts(reference: "tinker.SamplingClient", rows: Sequence[_Row]) -> list[Floats]:
    """The sampler's logprob minus the base model's, for each sampled token."""
    import tinker

    with service_errors("score tokens with the base model"):
        pending = [reference.compute_logprobs(tinker.ModelInput.from_ints(row.tokens.tolist())) for row in rows]
        # The first token has no logprob.
        scores = [np.array(_result(each)[1:], np.float32) for each in pending]
        drifts = [
            row.targets.sampled_logprobs - score[row.targets.sources] for row, score in zip(rows, scores, strict=True)
        ]
    if not all(np.isfinite(drift).all() for drift in drifts):
        raise RunError("The Tinker service gave no base-model logprob for some tokens. Set kl_penalty_coef to 0.")
    return drifts


def _output_metrics(output: "tinker.ForwardBackwardOutput", rows: Sequence[_Row]) -> Metrics:
    """The loss and the logprob gap, as far as the server returned what they need."""
    metrics: Metrics = {}
    if (loss := output.metrics.get("loss:sum")) is not None:
        if not math.isfinite(loss):  # the update has been applied, and must not reach a checkpoint
            raise RunError("The loss on the Tinker service is not finite. Lower learning_rate and resume.")
        metrics["train/loss"] = loss
    scored = [each["logprobs"].to_numpy() for each in output.loss_fn_outputs if "logprobs" in each]
    if len(scored) == len(rows):
        gaps = [
            each[row.targets.sources] - row.targets.sampled_logprobs for row, each in zip(rows, scored, strict=True)
        ]
        metrics["policy/logprob_gap"] = float(np.abs(np.concatenate(gaps)).mean())
    return {key: value for key, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN


def _training_client(
    service: "tinker.ServiceClient", settings: TinkerSettings, checkpoint: Path | None
) -> "tinker.TrainingClient":
    model = settings.model_name
    if checkpoint:
        path = _state_path(checkpoint)
        with service_errors(f"resume from {path}", fix="Use the account and model that saved it, or a new log_path."):
            return _result(service.create_training_client_from_state_with_optimizer(path, base_model=model))
    if start := settings.load_checkpoint_path:
        fix = f"Set load_checkpoint_path to the tinker:// state_path of a checkpoint of {model}."
        if not start.startswith("tinker://"):
            raise InputError(f"The Tinker service cannot load {start}. {fix}")
        with service_errors(f"load {start}", fix):
            return _result(service.create_training_client_from_state(start, base_model=model))
    rank = settings.lora_rank
    with service_errors(f"train {model} at rank {rank}", fix="Set model_name and lora_rank to ones that it offers."):
        return _result(service.create_lora_training_client(model, rank=rank, seed=settings.seed % SEED_RANGE))


def _state_path(checkpoint: Path) -> str:
    try:
        return str(json.loads((checkpoint / _PATHS_FILE).read_text())["state_path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{checkpoint} is not a Tinker checkpoint: it has no state_path in {_PATHS_FILE} ({error}). "
            "A run cannot move between the local learner and Tinker: use a new log_path."
        ) from error


def _unique(name: str) -> str:
    """Adds a random suffix to `name`: a name can be saved only once, and a step that is replayed saves again."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '-', name)}-{secrets.token_hex(4)}"


def _result(future: "tinker.APIFuture[T]") -> T:
    pending = future.future()
    if not wait([pending], _REQUEST_S).done:
        pending.cancel()
        raise TimeoutError(f"no answer within {_REQUEST_S} s")
    return pending.result()
