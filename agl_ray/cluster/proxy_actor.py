"""The proxy as an actor. Each node that runs agents has one, so that none listens beyond loopback."""

from agl_ray.cluster.memory_actor import ActorMemory
from agl_ray.cluster.process import serve_http
from agl_ray.cluster.pulse import Pulse
from agl_ray.cluster.site import Site
from agl_ray.config import Config
from agl_ray.llm_proxy.policy_endpoint import ProxySettings, policy_app
from agl_ray.serving import access
from agl_ray.store import LightningStore
from agl_ray.utils.collector import collector_paused


class ProxyActor:
    def __init__(
        self,
        site: Site,
        index: int,
        config: Config,
        settings: ProxySettings,
        store: LightningStore,
        memory: ActorMemory | None,
        token: str | None,
    ) -> None:
        pulse = Pulse(site, "proxy", index)
        access.adopt(token)
        site.adopt_model(weights=False)
        with collector_paused():
            from agl_ray.cluster.sampler import Sampler

            sampler, recall = Sampler(site, config.sampler.replicas), memory.recall if memory else None
            app = policy_app(config, settings, store, site.run_id, sampler.generate, recall, sampler.last_outage)
        self._url = serve_http(pulse, "proxy", app, settings.host, settings.port, "/health")

    def ready(self) -> str:
        return self._url
