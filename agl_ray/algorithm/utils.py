"""Helpers for algorithms that drive the store themselves."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agl_ray.algorithm.base import Algorithm


@asynccontextmanager
async def proxy_running(algorithm: Algorithm) -> AsyncIterator[None]:
    """Starts the algorithm's proxy, if it has one that is not running."""
    proxy = algorithm.get_llm_proxy()
    if proxy is None or proxy.is_running():
        yield
        return
    await proxy.start()
    try:
        yield
    finally:
        await proxy.stop()
