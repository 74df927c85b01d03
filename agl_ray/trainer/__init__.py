"""Training from Python."""

from agl_ray.trainer.background import BackgroundRun
from agl_ray.trainer.trainer import Trainer

__all__ = ["BackgroundRun", "Trainer"]
