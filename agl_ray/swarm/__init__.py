"""Train from any machine: begin an episode, run the agent against its URL and key, and end it with a reward."""

from agl_ray.swarm.client import Episode, PeriodicDrainThreadPoolExecutor, SwarmClient
from agl_ray.swarm.job import AgentJetJob
from agl_ray.swarm.records import (
    AjetTaskReader,
    JsonlDatasetFile,
    JsonlTrainingFp,
    OpenaiBaseUrlAndApiKey,
    RouterTaskReader,
    SwarmStopped,
    Task,
    WorkflowOutput,
)

__all__ = [
    "AgentJetJob",
    "AjetTaskReader",
    "Episode",
    "JsonlDatasetFile",
    "JsonlTrainingFp",
    "OpenaiBaseUrlAndApiKey",
    "PeriodicDrainThreadPoolExecutor",
    "RouterTaskReader",
    "SwarmClient",
    "SwarmStopped",
    "Task",
    "WorkflowOutput",
]
