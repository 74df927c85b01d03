"""The proxy as an actor."""

from agl_ray.cluster.process import enter_run, serve_http
from agl_ray.config import Config
from agl_ray.loop.run_folder import RunFolder
from agl_ray.store import LightningStore


class ProxyActor:
    def __init__(self, run: RunFolder, config: Config, store: LightningStore, sampler_name: str) -> None:
        enter_run(run, "proxy")
        from agl_ray.chat import ChatCodec
        from agl_ray.cluster.sampler import Sampler
        from agl_ray.llm_proxy import Recorder, proxy_app
        from agl_ray.model.files import model_folder

        codec = ChatCodec(model_folder(config.model.name, weights=False), config.sampler.max_context)
        serve_http(run, "proxy", proxy_app(Recorder(store, codec, Sampler(sampler_name).generate, config.sampler)))

    def ready(self) -> list[str]:
        return []
