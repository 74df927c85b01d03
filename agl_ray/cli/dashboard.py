"""`agl dashboard`."""

from collections.abc import Sequence
from pathlib import Path

from agl_ray.dashboard import dashboard_app
from agl_ray.loop.view import FolderView
from agl_ray.serving import HttpServer


def serve_dashboard(paths: Sequence[Path], host: str, port: int) -> None:
    server = HttpServer(dashboard_app(list(map(FolderView, paths))), host, port, "dashboard")
    server.run_until_stopped(f"The dashboard is at {server.url}")
