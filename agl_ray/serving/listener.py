"""Runs an ASGI app on a thread."""

import errno
import logging
import os
import socket
import threading
import weakref
from typing import Any

from agl_ray.tracer.active import untraced
from agl_ray.types import InputError

logger = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_listeners() -> None:
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)  # or a forked runner would keep the port taken


def listen(host: str, port: int, whose: str) -> socket.socket:
    """Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use, so the {whose} cannot have it. Choose another port.") from None
        raise InputError(f"The {whose} cannot listen on {host}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _listeners.add(listener)
    return listener


def url_of(host: str, port: int) -> str:
    """The URL by which others reach a server that listens there."""
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """Accepts connections as soon as it is made."""

    def __init__(self, app: Any, host: str, port: int, whose: str) -> None:
        import uvicorn

        self._listener = listen(host, port, whose)
        address, self.port = self._listener.getsockname()[:2]
        self.url = url_of(host, self.port)
        if not address.startswith(("127.", "::1")):
            logger.warning("The %s at %s asks for no key: anyone who can reach it can use it.", whose, self.url)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=600,  # longer than any client's, so that none is closed just as it is reused
            timeout_graceful_shutdown=2,
        )
        config.load()  # its imports, here and now: a fork must not catch them half done
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._run, name=f"agl-{whose}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    def _run(self) -> None:
        with untraced():
            self._server.run([self._listener])
