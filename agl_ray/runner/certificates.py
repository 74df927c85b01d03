"""Spares an agent that makes a client for each rollout from reading the machine's TLS certificates each time."""

import os
import ssl
import sys
import threading
from collections.abc import Callable

_TRANSPORTS = "httpx._transports.default", "httpx2._transports.default"  # under the OpenAI and Anthropic clients
_Create = Callable[..., ssl.SSLContext]


def share_default_certificates() -> None:
    """Among the HTTP clients of the libraries imported so far. Reading them is nearly all that a new client costs."""
    for name in _TRANSPORTS:
        if create := getattr(sys.modules.get(name), "create_ssl_context", None):
            vars(sys.modules[name])["create_ssl_context"] = _remembering(create)


def _remembering(create: _Create) -> _Create:
    contexts: dict[object, ssl.SSLContext] = {}
    lock = threading.Lock()

    def shared(*unnamed: object, **options: object) -> ssl.SSLContext:
        if unnamed or options != {"verify": True, "cert": None, "trust_env": True}:
            return create(*unnamed, **options)
        source = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        with lock:
            if source not in contexts:
                contexts[source] = create(**options)
            return contexts[source]

    return shared
