"""The `agl` command."""

from agl_ray.cli.main import app

__all__ = ["app"]
