"""The proxy as an actor, and its handle. Each node that runs agents has one, so that none listens beyond loopback."""

from collections.abc import Callable
from typing import Any

import ray

from agl_ray.config import Config
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_app
from agl_ray.model.without_torch import import_tokenizers_only
from agl_ray.store import LightningStore
from agl_ray.training.backend import MemorySpec, memory_routes
from agl_ray.training.backends.ray.actor_process import serve_http
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat
from agl_ray.training.backends.ray.memory import ActorMemory
from agl_ray.training.backends.ray.watchdog import as_run_error
from agl_ray.utils import access
from agl_ray.utils.imports import lasting_objects


class ProxyActor:
    """Serves the proxy's app on its node."""

    def __init__(
        self,
        context: ActorContext,
        index: int,
        config: Config,
        settings: ProxySettings,
        store: LightningStore,
        memory: MemorySpec | None,
        token: str | None,
    ) -> None:
        heartbeat = Heartbeat(context, "proxy", index)
        access.adopt(token)
        context.adopt_model(weights=False)
        with lasting_objects():
            from agl_ray.training.backends.ray.sampler import Sampler

            import_tokenizers_only()
            sampler = Sampler(context, config.sampler.replicas)
            routes = memory_routes(memory, ActorMemory(context)) if memory else None
            app = policy_app(config, settings, store, context.run_id, sampler.generate, routes, sampler.last_outage)
        self._url = serve_http(heartbeat, "proxy", app, settings.host, settings.port, "/health")

    def ready(self) -> str:
        return self._url


class Proxies:
    """The handle of all proxies: one on the driver's node, and one on each other node that has a worker."""

    def __init__(self, start_actor: Callable[[int, str], Any], driver_node: str) -> None:
        """`start_actor` takes an index and a node."""
        self._start_actor, self._driver_node = start_actor, driver_node
        self._actors: dict[str, Any] = {}

    def start(self) -> None:
        self._actors[self._driver_node] = self._start_actor(0, self._driver_node)

    async def driver_node_url(self) -> str:
        with as_run_error("The proxy"):
            return await self._actors[self._driver_node].ready.remote()

    async def nearer_urls(self, node: str) -> dict[str, str]:
        """Raises RayError if the node is lost meanwhile."""
        if node not in self._actors:
            self._actors[node] = self._start_actor(len(self._actors), node)
        url = await self._actors[node].ready.remote()
        return {await self.driver_node_url(): url}

    def end(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
