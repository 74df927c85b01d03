"""The path by which Tinker programs import the data set builder."""

from agl_ray.algorithm.tinker.config import AGLDatasetBuilder

__all__ = ["AGLDatasetBuilder"]
