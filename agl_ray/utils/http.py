"""What all our HTTP servers share: listening, serving an app from a thread, and reading bodies."""

import errno
import ipaddress
import json
import os
import resource
import signal
import socket
import threading
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from agl_ray.types import InputError
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.concurrency import untraced

if TYPE_CHECKING:
    from starlette.requests import Request

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_READ_PAST_LIMIT = 8  # a client that is cut off while it writes sees a reset, not the refusal


def _close_listeners() -> None:
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)  # or a forked runner would keep the port taken


def listen(host: str, port: int, name: str) -> socket.socket:
    """Opens a listening socket. Port 0 takes any free port. An address other than loopback needs a token."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4][0]
        if not (access.token() or ipaddress.ip_address(address).is_loopback):
            raise InputError(f"On {host}, other machines could use the {name}, so it needs a token. {access.MAKE_ONE}")
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use, so the {name} cannot have it. Choose another port.") from None
        raise InputError(f"The {name} cannot listen on {host}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _listeners.add(listener)
    return listener


def url_of(host: str, port: int) -> str:
    """The URL by which others reach a server that listens there."""
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """Serves an ASGI app from a thread. It accepts connections as soon as it is made."""

    def __init__(self, app: Any, host: str, port: int, name: str) -> None:
        import uvicorn

        self._listener = listen(host, port, name)
        self.port = self._listener.getsockname()[1]
        self.url = url_of(host, self.port)
        with suppress(ValueError, OSError):  # each call in flight is an open file, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=600,  # longer than any client's, so that none is closed just as it is reused
            timeout_graceful_shutdown=2,
        )
        config.load()  # does its imports on this thread, so that a fork cannot catch them half done
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._run, name=f"agl-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    def run_until_stopped(self, greeting: str) -> None:
        """Prints `greeting`, and serves until Ctrl-C or SIGTERM."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print(greeting, flush=True)
            threading.Event().wait()
        self.stop()

    def _run(self) -> None:
        with untraced():
            self._server.run([self._listener])


async def read_body(request: "Request", max_bytes: int) -> bytes:
    from starlette.requests import ClientDisconnect

    data, size = bytearray(), 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= max_bytes:
                data += chunk
            elif size > _READ_PAST_LIMIT * max_bytes:
                break
    except ClientDisconnect:
        raise Refusal(400, "The body ended early.") from None
    if size > max_bytes:
        raise Refusal(413, f"The body is larger than {max_bytes >> 20} MiB.")
    return bytes(data)


async def wait_for_disconnect(request: "Request") -> None:
    """Returns when the client hangs up. Read the body first."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def strict_json(text: str) -> str:
    """Python writes NaN and Infinity, which are not JSON. For readers in other languages they become text."""
    return json.dumps(json.loads(text, parse_constant=str)) if "NaN" in text or "Infinity" in text else text
