"""What a Trainer hands to an algorithm that trains weights: the runners, the store and the proxy that it was given."""

import threading
from dataclasses import dataclass, field
from typing import Any, TextIO

from agl_ray.adapter import LlmProxyTraceToTriplet, TracerTraceToTriplet
from agl_ray.config import Config
from agl_ray.config.load import check_tree
from agl_ray.llm_proxy import LLMProxy
from agl_ray.llm_proxy.policy_endpoint import ProxySettings
from agl_ray.runner.pool import WorkerSpec
from agl_ray.store import LightningStore
from agl_ray.training.sources.swarm import SwarmState
from agl_ray.types import InputError, NamedResources
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import listen


@dataclass(frozen=True)
class Hosting:
    """What is unset is left to the config."""

    worker_spec: WorkerSpec | None = None
    workers: int | None = None
    store: LightningStore | None = None
    store_host: str = LOOPBACK
    store_port: int | None = None
    proxy: LLMProxy | None = None
    agent_match: str | None = None
    resources: NamedResources = field(default_factory=dict)  # published beside `main_llm`
    stop: threading.Event = field(default_factory=threading.Event)  # ends the run as Ctrl-C does
    finish: threading.Event = field(default_factory=threading.Event)  # ends it as SIGTERM does, with a checkpoint
    began: threading.Event = field(default_factory=threading.Event)  # the run sets it once every part is up
    output: TextIO | None = None
    state: SwarmState | None = None  # swarm clients then bring the training tasks

    def applied_to(self, config: Config, store_url: str | None) -> Config:
        tree: dict[str, Any] = config.model_dump()
        changes = {
            ("rollout", "workers"): self.workers if self.worker_spec else 0,
            ("store", "url"): store_url,
            ("store", "port"): None if store_url or config.store.url else self.store_port,
            ("algorithm", "agent_match"): self.agent_match,
        }
        for (section, key), value in changes.items():
            if value is not None:
                tree[section][key] = value
        return check_tree(tree, [])

    def proxy_settings(self, config: Config) -> ProxySettings:
        """Also checks that the ports are free, before anything costly starts."""
        if config.store.port and not config.store.url:
            listen(self.store_host, config.store.port, "store").close()
        if self.proxy is None:
            return ProxySettings().with_models_of(config)
        if self.proxy.is_running():
            raise InputError("llm_proxy: it is already running. Stop it: the run serves the model on its port.")
        settings = ProxySettings(self.proxy.host, self.proxy.port, self.proxy.hosted_settings())
        if config.model.name in settings.hosted.names:
            raise InputError(
                f"llm_proxy: its model_list sends {config.model.name} to another back end, which has neither the "
                "weights being trained nor their token ids. Remove that entry: the run serves this model itself."
            )
        listen(settings.host, settings.port, "proxy").close()
        return settings.with_models_of(config)


def agent_match_of(adapter: Any) -> str | None:
    """Training reads calls and rewards from the store, so nothing else of an adapter can be honoured."""
    if adapter is None or getattr(type(adapter), "adapt", None) is LlmProxyTraceToTriplet.adapt:
        return None
    usual, settings = TracerTraceToTriplet(), ("llm_call_match", "exclude_llm_call_in_reward", "reward_match")
    stock = getattr(type(adapter), "adapt", None) is TracerTraceToTriplet.adapt
    if not stock or any(getattr(adapter, name) != getattr(usual, name) for name in settings):
        raise InputError(
            f"adapter: this {type(adapter).__name__} would have no effect: an algorithm that trains weights uses only "
            "a TracerTraceToTriplet's agent_match. Shape rewards in the agent, or override `advantages`."
        )
    return adapter.agent_match
