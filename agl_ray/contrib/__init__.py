"""Agents for text environments, under the names that the launchers of Agent Lightning's recipes use."""

from agl_ray.contrib.env_agent import EnvAgent
from agl_ray.contrib.environments import ScienceWorld

__all__ = ["EMPO2Agent", "EnvAgent", "EnvAgentLightningTrainer", "EnvAgentModeDaemon", "ScienceWorld", "reset_memory"]


class EMPO2Agent(EnvAgent):
    """Another name for `EnvAgent`, which reads and writes tips whenever its task has a `train_mode`."""


class EnvAgentLightningTrainer:
    """A marker that `VERL` accepts as `trainer_cls`."""


class EnvAgentModeDaemon:
    """A marker that `VERL` accepts as `daemon_cls`."""


def reset_memory(buckets: int = 5) -> None:
    """Does nothing: each new run starts with an empty tip memory, which makes buckets as it needs them."""
