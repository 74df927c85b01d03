"""The config tree, and the files that it names."""

from agl_ray.config.load import ConfigSource, load_config
from agl_ray.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
