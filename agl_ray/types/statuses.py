"""The states of a rollout, an attempt and a worker."""

from typing import Literal

RolloutStatus = Literal["queuing", "preparing", "running", "requeuing", "succeeded", "failed", "cancelled"]
AttemptStatus = Literal["preparing", "running", "succeeded", "failed", "timeout", "unresponsive"]
WorkerStatus = Literal["idle", "busy", "unknown"]
