"""The connections of an agent's HTTP clients: web proxies, TLS certificates, and our own proxy's outages."""

import asyncio
import functools
import http.client
import importlib
import json
import math
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from agl_ray.tracer.origin import HTTP_LIBRARIES
from agl_ray.types import NamedResources, ProxyLLM

_RESTART_S = 30  # far longer than the proxy takes to restart
# An HTTP/2 client is left alone too, since each connection writes its protocols into the context.
_DEFAULTS = {"verify": True, "cert": None, "trust_env": True, "http2": False}


def bypass_web_proxies() -> None:
    """With `http_proxy` set, HTTP clients would send even a call to loopback there, prompt and all."""
    proxies = urllib.request.getproxies_environment()
    listed = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in listed:
        hosts = dict.fromkeys([*listed, "127.0.0.1", "localhost"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


async def wait_for_proxies(resources: NamedResources) -> None:
    """Until each one listens, or for as long as a restart could take."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RESTART_S):
            for url in _proxies(resources):
                while not await _is_listening(url.hostname, url.port):
                    await asyncio.sleep(0.25)


async def had_trouble(resources: NamedResources, since: float) -> bool:
    """Whether a proxy is down, or has restarted or had to turn a call away since that moment of `time.monotonic`."""
    for url in _proxies(resources):
        passed_s = time.monotonic() - since
        if await asyncio.to_thread(_steady_s, url) < passed_s:
            return True
    return False


def _steady_s(url: SplitResult) -> float:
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
    """Among this process's clients with the default TLS settings. Reading them is nearly all that a client costs."""
    for name in HTTP_LIBRARIES:
        with suppress(ImportError):
            library = importlib.import_module(name)
            context = _remembered(library.create_ssl_context)
            for transport in (library.HTTPTransport, library.AsyncHTTPTransport):
                transport.__init__ = _defaulting_to(context, transport.__init__)


def _remembered(create: Callable[[], ssl.SSLContext]) -> Callable[[], ssl.SSLContext]:
    by_source, lock = functools.cache(lambda *source: create()), threading.Lock()

    def context() -> ssl.SSLContext:
        with lock:  # or each of the first rollouts would make its own
            return by_source(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    return context


def _defaulting_to(context: Callable[[], ssl.SSLContext], init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def sharing(self: Any, *unnamed: Any, **options: Any) -> None:
        if not unnamed and all(options.get(key, usual) is usual for key, usual in _DEFAULTS.items()):
            options["verify"] = context()
        init(self, *unnamed, **options)

    return sharing
