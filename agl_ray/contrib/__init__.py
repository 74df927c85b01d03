"""Agents for text environments and environment packages, and names from the recipes of Agent Lightning."""

from agl_ray.contrib.env_agent import EnvAgent
from agl_ray.contrib.environments import ScienceWorld
from agl_ray.contrib.openenv_agent import OpenEnvAgent
from agl_ray.contrib.reasoning_gym_agent import ReasoningGymAgent
from agl_ray.contrib.verifiers_agent import VerifiersAgent

__all__ = [
    "EMPO2Agent",
    "EnvAgent",
    "EnvAgentLightningTrainer",
    "EnvAgentModeDaemon",
    "OpenEnvAgent",
    "ReasoningGymAgent",
    "ScienceWorld",
    "VerifiersAgent",
    "reset_memory",
]


class EMPO2Agent(EnvAgent):
    """Another name for `EnvAgent`, which reads and writes tips whenever its task has a `train_mode`."""


class EnvAgentLightningTrainer:
    """A marker that `VERL` accepts as `trainer_cls`."""


class EnvAgentModeDaemon:
    """A marker that `VERL` accepts as `daemon_cls`."""


def reset_memory(buckets: int = 5) -> None:
    """Does nothing: each new run starts with an empty tip memory, which makes buckets as it needs them."""
