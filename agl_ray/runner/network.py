"""The connections of an agent's HTTP clients: web proxies, TLS certificates, and our own proxy's outages."""

import asyncio
import functools
import http.client
import importlib
import json
import math
import os
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from agl_ray.tracer.active import HTTP_LIBRARIES
from agl_ray.types import NamedResources, ProxyLLM

_RESTART_S = 30  # far longer than the proxy takes to restart
# Only clients with these settings share a TLS context. With HTTP/2, each connection writes its protocols into it.
_DEFAULTS = {"verify": True, "cert": None, "trust_env": True, "http2": False}


def bypass_web_proxies() -> None:
    """With `http_proxy` set, HTTP clients would send even a call to loopback there, prompt and all."""
    proxies = urllib.request.getproxies_environment()
    listed = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in listed:
        hosts = dict.fromkeys([*listed, "127.0.0.1", "localhost"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


async def wait_for_proxies(resources: NamedResources) -> None:
    """Waits until each LLM proxy listens, for at most as long as a restart could take."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RESTART_S):
            for url in _proxies(resources):
                while not await _is_listening(url.hostname, url.port):
                    await asyncio.sleep(0.25)


async def had_trouble(resources: NamedResources, since: float) -> bool:
    """Whether a proxy is down, or has restarted or refused a call since the `time.monotonic` value `since`."""
    for url in _proxies(resources):
        passed_s = time.monotonic() - since
        if await asyncio.to_thread(_healthy_seconds, url) < passed_s:
            return True
    return False


def _healthy_seconds(url: SplitResult) -> float:
    try:
        with closing(http.client.HTTPConnection(url.hostname or "", url.port, timeout=_RESTART_S)) as connection:
            connection.request("GET", "/health")
            return float(json.loads(connection.getresponse().read())["steady_s"])
    except (OSError, http.client.HTTPException):
        return 0
    except (ValueError, LookupError, TypeError):  # it is no proxy of ours
        return math.inf


def _proxies(resources: NamedResources) -> list[SplitResult]:
    urls = (urlsplit(each.endpoint) for each in resources.values() if isinstance(each, ProxyLLM))
    return [url for url in urls if url.port and url.scheme == "http"]


async def _is_listening(host: str | None, port: int | None) -> bool:
    try:
        _, writer = await asyncio.open_connection(host, port)
    except OSError:
        return False
    writer.close()
    return True


def share_default_certificates() -> None:
    """Makes this process's HTTP clients share one TLS context. Loading certificates is most of what a client costs."""
    for name in HTTP_LIBRARIES:
        with suppress(ImportError):
            _share_context(importlib.import_module(name))


def _share_context(library: Any) -> None:
    create, lock = library.create_ssl_context, threading.Lock()
    context_for = functools.cache(lambda *certificate_paths: create())

    def sharing(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def init(self: Any, *args: Any, **options: Any) -> None:
            if not args and all(options.get(key, usual) is usual for key, usual in _DEFAULTS.items()):
                with lock:  # or each of the first rollouts would make its own
                    options["verify"] = context_for(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            original(self, *args, **options)

        return init

    for transport in (library.HTTPTransport, library.AsyncHTTPTransport):
        transport.__init__ = sharing(transport.__init__)
