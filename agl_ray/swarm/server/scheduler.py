"""Turns clients' jobs into training runs: makes the config of each, and starts and stops them.

A run has the main thread. Requests arrive on the server's thread.
"""

import hashlib
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl_ray.algorithm.weight_training import WeightTraining, algorithm_of_tree
from agl_ray.config import Config
from agl_ray.config.load import read_tree, search_folders, with_overrides, with_values
from agl_ray.config.schema import UNTIL_STOPPED
from agl_ray.llm_proxy.policy_endpoint import read_max_context
from agl_ray.runs.folder import lasting_folder
from agl_ray.swarm.job import AgentJetJob, JobValues
from agl_ray.training.run_models import base_model
from agl_ray.training.sources.swarm import ServedRun, SwarmState
from agl_ray.types import InputError, RunError

_CONFIG_KEYS = {  # by the name of the job's value
    "model": "model.name",
    "algorithm": "algorithm.name",
    "num_repeat": "algorithm.group_size",
    "batch_size": "train.batch_size",
    "max_env_worker": "swarm.max_episodes",
    "lr": "train.lr",
    "max_model_len": "sampler.max_context",
    "max_response_length_in_one_turn": "sampler.max_tokens",
    "mini_batch_num": "train.mini_batches",
    "lora_rank": "model.lora_rank",
    "lora_alpha": "model.lora_alpha",
    "gpu_memory_utilization": "sampler.gpu_memory",
    "swarm_mode_sample_collection_method": "swarm.batch_until",
}
_JOB_DEFAULTS = {"train.batch_size": 32, "model.lora_alpha": 16.0}  # the same as an AgentJetJob's


class Settings:
    """The config that the server was started with. A client's job overrides it, to make the config of a run."""

    def __init__(self, file: Path | None, overrides: Sequence[str]) -> None:
        """Checks everything but the model, which a job may name."""
        self.folders = search_folders(file or {})
        written = read_tree(file or {}, overrides, WeightTraining.schema())
        self._tree = {key: value for key, value in written.items() if value is not None}
        self.names_model = _get(self._tree, "model.name") is not None
        self.written = self._checked(_with_defaults(self._tree, {"model.name": "any"}))

    def config(self, job: JobValues | None) -> Config:
        """The job's config, before it is fitted to the machine and the model, which takes longer."""
        tree = _with_defaults(self._tree, {"train.steps": UNTIL_STOPPED})
        if job:
            tree = with_values(_with_defaults(tree, _JOB_DEFAULTS), _translate(job))
        if _get(tree, "model.name") is None:
            raise InputError("model: missing. Name it in the job, or start `agl serve` with model.name=...")
        return self._checked(tree)

    def fitted(self, job: JobValues | None, fresh: bool, gpus: int) -> Config:
        """The job's config, with GPU counts, a context length and a run folder filled in where they are unset."""
        config = self.config(job)
        unset: dict[str, Any] = {"run.dir": self._folder(config, job, fresh)}
        chosen: dict[str, Any] = {}
        for key in ("run.checkpoint_dir", "run.checkpoint_url"):
            if (place := _get(self._tree, key)) and _get(self._tree, "run.dir") is None:  # each run has its own
                chosen[key] = f"{place.rstrip('/')}/{Path(unset['run.dir']).name}"
        if job:
            if (job.n_gpu or 0) > max(gpus, 1):
                raise InputError(f"n_gpu: the job asks for {job.n_gpu}, and the server has {gpus}. Leave it out.")
            counts = _gpu_counts(config, job.n_gpu or max(gpus, 1))
            if job.n_gpu:
                chosen |= counts
            elif all(_get(self._tree, key) is None for key in counts):
                unset |= counts
            if job.max_model_len is None and job.max_prompt_length:
                limit = read_max_context(base_model(config.model.name), None)
                replies = job.max_response_length or AgentJetJob().max_response_length
                chosen["sampler.max_context"] = min(limit, job.max_prompt_length + replies)
        chosen |= {key: value for key, value in unset.items() if _get(self._tree, key) is None}
        return with_overrides(config, chosen)

    def _checked(self, tree: dict[str, Any]) -> Config:
        return algorithm_of_tree(tree, self.folders).config

    def _folder(self, config: Config, job: JobValues | None, fresh: bool) -> str:
        """A repeated job resumes its newest run. Its names come from a client, so the path has only their digest."""
        names = (job.project_name, job.experiment_name) if job else None
        algorithm = config.algorithm
        model = config.model.model_dump(exclude_none=True)
        identity = names, model, algorithm.name, algorithm.group_size, config.train.batch_size
        stem = f"runs/swarm-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"
        free = next(number for number in itertools.count(1) if not lasting_folder(f"{stem}-{number}").exists())
        return f"{stem}-{free if fresh else max(free - 1, 1)}"


def _differences(job: JobValues, config: Config) -> list[str]:
    """The settings in which the run differs from what the job asks for."""
    tree = config.model_dump()
    return [f"{key} is {_get(tree, key)}" for key, value in _translate(job).items() if value != _get(tree, key)]


def _gpu_counts(config: Config, gpus: int) -> dict[str, int]:
    """Ranks and replicas share every GPU, unless the config forbids that: then the replicas get up to half."""
    sampler = config.sampler
    if sampler.share_gpus is not False:
        return {"learner.ranks": gpus, "sampler.replicas": max(1, gpus // sampler.tensor_parallel)}
    replicas = max(1, gpus // 2 // sampler.tensor_parallel)
    return {"learner.ranks": max(1, gpus - replicas * sampler.tensor_parallel), "sampler.replicas": replicas}


def _translate(job: JobValues) -> dict[str, Any]:
    given = job.model_dump(exclude_none=True)
    if method := job.swarm_mode_sample_collection_method:
        given["swarm_mode_sample_collection_method"] = method.removeprefix("rollout_until_finish_enough_")
    if job.max_response_length:
        given.setdefault("max_response_length_in_one_turn", job.max_response_length)
    return {key: given[name] for name, key in _CONFIG_KEYS.items() if name in given}


def _with_defaults(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return with_values(tree, {key: value for key, value in defaults.items() if _get(tree, key) is None})


def _get(tree: dict[str, Any], key: str) -> Any:
    section, name = key.split(".")
    return tree[section].get(name) if isinstance(tree.get(section), dict) else None


@dataclass
class RunRequest:
    """A run that has been asked for."""

    job: JobValues | None
    config: Config
    fresh: bool  # start anew, even if there is an earlier run of the same job
    request_id: str | None
    state: SwarmState = field(default_factory=SwarmState)


class RunScheduler:
    """Runs the requested runs one after another."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ending: str | None = None  # why the last run is over
        self.run_request: RunRequest | None = None  # the newest; None while offline
        self.synced: JobValues | None = None
        self._waiting: queue.Queue[RunRequest] = queue.Queue()
        self._lock = threading.Lock()

    @property
    def served_run(self) -> ServedRun | None:
        run_request = self.run_request
        return run_request.state.run if run_request else None

    @property
    def job(self) -> dict[str, Any] | None:
        """The running job. Clients keep it, so that any of them can start the same run on a restarted server."""
        run_request = self.run_request
        return run_request.job.model_dump(exclude_none=True) if run_request and run_request.job else None

    def sync(self, job: JobValues) -> list[str]:
        """Keeps a job for the next start. Returns what the client should be told."""
        self.settings.config(job)
        self.synced = job
        return ["A run has started already, so the job applies only to the next one."] if self.run_request else []

    def start(self, job: JobValues | None, force_restart: bool = False, request_id: str | None = None) -> list[str]:
        """Asks for a run, unless one is going. Returns what the client should be told."""
        job = job or self.synced
        with self._lock:
            running = self.run_request
            resent = running and request_id and running.request_id == request_id
            if running and (resent or not (force_restart or running.state.closing.is_set())):
                different = ", ".join(_differences(job, running.config)) if job else ""
                return [f"A run has started already, so the job is ignored: {different}."] if different else []
            run_request = RunRequest(job, self.settings.config(job), force_restart, request_id)
            self.stop()
            self.run_request, self.ending = run_request, None
            self._waiting.put(run_request)
        return []

    def stop(self) -> None:
        if run_request := self.run_request:
            run_request.state.closing.set()

    def run(self, train: Callable[[RunRequest], bool]) -> None:
        """Serves runs until `train` returns True, as it does after a last step. Only a run without a job may raise."""
        while True:
            run_request = self._waiting.get()
            ending = "The run was stopped."
            try:
                if not run_request.state.closing.is_set() and train(run_request):
                    ending = "The run has done all its steps."
                    return
            except Exception as error:
                ending = f"The run failed: {error if isinstance(error, InputError | RunError) else repr(error)}"
                if run_request.job is None:
                    raise
            finally:
                with self._lock:
                    if self.run_request is run_request:
                        self.run_request, self.ending = None, ending
            print(f"{ending} Waiting for a job.", flush=True)
