"""The proxy of a training run: the policy, beside any hosted models."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agl_ray.config import Config
from agl_ray.config.schema import HostedModelConfig
from agl_ray.llm_proxy.formats.fields import ExtraRoute
from agl_ray.llm_proxy.hosted import HostedModels, HostedSettings, ModelConfig
from agl_ray.model.files import model_folder
from agl_ray.model.without_torch import context_length
from agl_ray.store import LightningStore
from agl_ray.types import InputError, ProxyLLM
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.imports import collector_paused

if TYPE_CHECKING:
    from agl_ray.llm_proxy.recorder import Generate
    from agl_ray.model.chat import ChatCodec


@dataclass(frozen=True)
class ProxySettings:
    """The proxy's address and hosted models. They hold API keys, so they stay out of the config, which is saved."""

    host: str = LOOPBACK
    port: int = 0
    hosted: HostedSettings = field(default_factory=HostedSettings)

    def with_models_of(self, config: Config) -> "ProxySettings":
        """Adds the hosted models that the config declares. Their keys are read here, where the user's are."""
        if config.models.get(config.model.name, "policy") != "policy":
            raise InputError(f"models: {config.model.name} is the name of the policy. Choose another for this model.")
        if twice := config.models.keys() & set(self.hosted.names):
            raise InputError(f"models.{min(twice)}: the llm_proxy's model_list has this name too. Remove one.")
        declared = [_entry(name, each) for name, each in config.models.items() if isinstance(each, HostedModelConfig)]
        return replace(self, hosted=replace(self.hosted, model_list=[*self.hosted.model_list, *declared]))


def _entry(name: str, model: HostedModelConfig) -> ModelConfig:
    parameters = {"model": model.hosted}
    if model.api_base:
        parameters["api_base"] = model.api_base
    if model.api_key_env:
        if not os.environ.get(model.api_key_env):
            raise InputError(f"models.{name}: the variable that api_key_env names is not set. Put the key in it.")
        parameters["api_key"] = os.environ[model.api_key_env]
    return {"model_name": name, "litellm_params": parameters}


def read_model(config: Config) -> "ChatCodec":
    """Fetches all of the model but its weights."""
    folder = model_folder(config.model.name, weights=False)
    with collector_paused():
        from agl_ray.model.chat import ChatCodec

        return ChatCodec(folder, config.sampler.max_context, config.images.processor)


def read_max_context(name: str, max_context: int | None) -> int:
    """What `read_model` would give as `max_context`, or raise. It spares this process the import of torch."""
    return context_length(model_folder(name, weights=False), max_context)


def policy_app(
    config: Config,
    settings: ProxySettings,
    store: LightningStore,
    run_id: str,
    generate: "Generate | None",
    extra_routes: Mapping[str, ExtraRoute] | None = None,
    last_outage: Callable[[], float] = lambda: 0.0,
) -> Any:
    """Without `generate`, hosted models answer every call."""
    from agl_ray.llm_proxy.routes import Endpoint, proxy_app

    recorder = None
    if generate:
        from agl_ray.llm_proxy.recorder import Recorder

        codec = read_model(config)
        running = max(config.rollout.workers * config.rollout.concurrency, config.swarm.max_episodes)
        recorder = Recorder(store, run_id, codec, generate, config.sampler, config.model.name, config.roles, running)
    hosted = HostedModels(store, settings.hosted) if settings.hosted.model_list else None
    return proxy_app(
        Endpoint(recorder, hosted, extra_routes, config.images.hosts), config.sampler.max_calls, last_outage
    )


def policy_resource(config: Config, url: str) -> ProxyLLM:
    advice = {"temperature": config.sampler.temperature}
    return ProxyLLM(endpoint=f"{url}/v1", model=config.model.name, api_key="unused", sampling_parameters=advice)
