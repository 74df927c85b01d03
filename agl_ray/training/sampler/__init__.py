"""Engines turn prompt ids into sampled ids. A `Replica` keeps one on the right weights."""

from agl_ray.training.sampler.base import Engine, EngineSettings
from agl_ray.training.sampler.replica import Replica, start_engine, start_replica

__all__ = ["Engine", "EngineSettings", "Replica", "start_engine", "start_replica"]
