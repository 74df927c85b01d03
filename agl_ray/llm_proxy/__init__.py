"""The proxy: an OpenAI-style endpoint that records the exact tokens of every call."""

from agl_ray.llm_proxy.recorder import Recorder
from agl_ray.llm_proxy.routes import proxy_app

__all__ = ["Recorder", "proxy_app"]
