"""Training from Python."""

from agl_ray.trainer.trainer import Trainer

__all__ = ["Trainer"]
