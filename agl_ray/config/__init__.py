"""The config tree, and the files that it names. `algorithm.weight_training.load_algorithm` loads a whole one."""

from agl_ray.config.load import ConfigSource
from agl_ray.config.schema import Config

__all__ = ["Config", "ConfigSource"]
