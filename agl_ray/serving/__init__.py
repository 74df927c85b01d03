"""What the store's and the proxy's HTTP servers share."""

from agl_ray.serving.bodies import BodyError, read_body
from agl_ray.serving.listener import LOOPBACK, HttpServer, listen, url_of

__all__ = ["LOOPBACK", "BodyError", "HttpServer", "listen", "read_body", "url_of"]
