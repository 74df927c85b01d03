"""`agl dashboard`."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from agl_ray.dashboard import dashboard_app
from agl_ray.runs.view import FolderView
from agl_ray.utils import access
from agl_ray.utils.http import HttpServer


def serve_dashboard(paths: Sequence[Path], host: str, port: int) -> None:
    own_token = None if access.token() else secrets.token_hex(24)
    server = HttpServer(
        dashboard_app(list(map(FolderView, paths)), access.token() or own_token), host, port, "dashboard"
    )
    server.run_until_stopped(f"The dashboard is at {access.link(server.url, own_token)}")
