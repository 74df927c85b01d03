"""Programs written for Tinker."""

from agl_ray.algorithm.tinker.algo import Tinker
from agl_ray.algorithm.tinker.config import Config
from agl_ray.algorithm.tinker.env import AGLDatasetBuilder
from agl_ray.algorithm.tinker.train import main, main_training_loop

__all__ = ["AGLDatasetBuilder", "Config", "Tinker", "main", "main_training_loop"]
