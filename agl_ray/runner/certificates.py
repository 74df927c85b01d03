"""Spares an agent that makes a client for each rollout from reading the machine's TLS certificates each time."""

import functools
import importlib
import os
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agl_ray.tracer.origin import HTTP_LIBRARIES

# An HTTP/2 client is left alone too, since each connection writes its protocols into the context.
_DEFAULTS = {"verify": True, "cert": None, "trust_env": True, "http2": False}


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
