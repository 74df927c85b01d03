"""Engines turn prompt ids into sampled ids. A `Replica` keeps one on the right weights."""

from agl_ray.engines.base import Engine, EngineSettings
from agl_ray.engines.choose import start_engine, start_replica
from agl_ray.engines.replica import Replica

__all__ = ["Engine", "EngineSettings", "Replica", "start_engine", "start_replica"]
