"""The proxy: an OpenAI-style endpoint that records every call."""

from agl_ray.llm_proxy.hosted import ModelConfig
from agl_ray.llm_proxy.proxy import LLMProxy

__all__ = ["LLMProxy", "ModelConfig"]
