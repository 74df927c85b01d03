"""The description of a run, which every command and the Trainer hand to the launcher, and the controls of a run."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

from agl_ray.config import Config
from agl_ray.llm_proxy import LLMProxy, ModelConfig
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, read_max_context, read_model
from agl_ray.model.images import FAMILY_NAMES
from agl_ray.runner.pool import WorkerSpec
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.training.backend import Backend, MemorySpec
from agl_ray.training.rl.objective import Objective
from agl_ray.training.sampler import EngineSettings
from agl_ray.training.sources.swarm import SwarmState
from agl_ray.types import InputError, NamedResources
from agl_ray.utils.access import LOOPBACK

if TYPE_CHECKING:
    from agl_ray.model.chat import ChatCodec


@dataclass(frozen=True)
class RunSpec:
    """Everything that a run is made of. What is unset is left to the config."""

    config: Config
    tasks: Any = None
    val_tasks: Any = None
    worker: WorkerSpec | None = None  # without one, only outside runners run the agent
    swarm: SwarmState | None = None  # its clients then bring the training episodes
    overrides: Mapping[str, Any] = field(default_factory=dict)  # config keys that the Trainer's arguments set
    folders: Sequence[Path] = ()  # where the modules that the config names are looked for
    samples: bool = True  # the launcher clears it if nothing is rolled out: there is then no sampler, proxy or worker

    store: LightningStore | None = None
    store_host: str = LOOPBACK
    store_port: int | None = None
    llm_proxy: LLMProxy | None = None  # gives the run's proxy its address, and further hosted models
    resources: NamedResources = field(default_factory=dict)  # published beside `main_llm`

    # The algorithm sets these, in `prepare_run`.
    objective: Objective | None = None
    memory: MemorySpec | None = None
    user_modules: Sequence[str] = ()  # where a user's algorithm is defined: those two may hold its code
    backend: Callable[["RunSpec", RunFolder], Backend] | None = None  # by default Ray
    notes: Sequence[str] = ()  # shown as the run starts
    shares_folder: bool = False  # whether `run.dir` may hold the user's own files

    # For rollouts without training, one of these may answer in place of the config's model.
    weights: str | None = None
    hosted_policy: ModelConfig | None = None

    @cached_property
    def codec(self) -> "ChatCodec":
        return read_model(self.config)

    @cached_property
    def max_context(self) -> int:
        return read_max_context(self.config.model.name, self.config.sampler.max_context)

    def check_images(self) -> None:
        """Only a config with keys for images needs a model that takes them."""
        settings, model = self.config.images, self.config.model
        if not (given := list(settings.model_dump(exclude_defaults=True))):
            return
        if self.codec.images is None:
            raise InputError(f"images.{given[0]}: {model.name} takes no images. Train {FAMILY_NAMES}.")
        if settings.train_tower and model.lora_rank:
            raise InputError("images.train_tower: LoRA trains only adapters of the text model. Leave one of them out.")
        try:
            self.codec.images.check_options()
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"images.processor: {str(error).rstrip('.')}.") from None

    def engine_settings(self, kind: Literal["vllm", "torch"], shares_gpu: bool) -> EngineSettings:
        model, sampler = self.config.model, self.config.sampler
        return EngineSettings(
            kind=kind,
            model=self.weights or model.name,
            precision=model.precision,
            max_context=self.max_context,
            gpu_memory=sampler.gpu_memory,
            shares_gpu=shares_gpu,
            tensor_parallel=sampler.tensor_parallel,
            frozen_model=model.name if self.config.has_frozen_model else None,
            lora_rank=model.lora_rank,
            adapters=1 + self.config.train.max_staleness,
            engine_args=sampler.engine_args or {},
            image_options=self.config.images.processor or {},
        )

    @cached_property
    def proxy(self) -> ProxySettings:
        given, config = self.llm_proxy, self.config
        if given is None:
            return ProxySettings().with_models_of(config)
        if given.is_running():
            raise InputError("llm_proxy: it is already running. Stop it: the run serves the model on its port.")
        settings = ProxySettings(given.host, given.port, given.hosted_settings())
        if config.model.name in settings.hosted.names:
            raise InputError(
                f"llm_proxy: its model_list sends {config.model.name} to another back end, which has neither the "
                "weights being trained nor their token ids. Remove that entry: the run serves this model itself."
            )
        return settings.with_models_of(config)


@dataclass(frozen=True)
class RunControls:
    """How the owner of a run stops it and follows it, from another thread."""

    stop: threading.Event = field(default_factory=threading.Event)  # ends the run as Ctrl-C does
    finish: threading.Event = field(default_factory=threading.Event)  # ends it as SIGTERM does, with a checkpoint
    began: threading.Event = field(default_factory=threading.Event)  # the run sets it once every component is up
    output: TextIO | None = None
