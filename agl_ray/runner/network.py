"""Keeps an agent's calls on their way to the proxy."""

import asyncio
import os
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from agl_ray.types import NamedResources, ProxyLLM

_RESTART_S = 30  # far longer than the proxy takes to restart


def bypass_web_proxies() -> None:
    """With `http_proxy` set, HTTP clients would send even a call to loopback there, prompt and all."""
    proxies = urllib.request.getproxies_environment()
    listed = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in listed:
        hosts = dict.fromkeys([*listed, "127.0.0.1", "localhost"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


async def wait_for_proxies(resources: NamedResources) -> None:
    """Tried again at once, a rollout would use up its attempts while the proxy restarts."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RESTART_S):
            for url in [urlsplit(each.endpoint) for each in resources.values() if isinstance(each, ProxyLLM)]:
                while url.port and not await _is_listening(url.hostname, url.port):
                    await asyncio.sleep(0.25)


async def _is_listening(host: str | None, port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(host, port)
    except OSError:
        return False
    writer.close()
    return True
