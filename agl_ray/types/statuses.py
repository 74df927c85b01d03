"""The states of a rollout, an attempt and a worker, and the kinds of endings, calls and batches."""

from typing import Literal

RolloutStatus = Literal["queuing", "preparing", "running", "requeuing", "succeeded", "failed", "cancelled"]
AttemptStatus = Literal["preparing", "running", "succeeded", "failed", "timeout", "unresponsive"]
WorkerStatus = Literal["idle", "busy", "unknown"]

# How an attempt ended, for training. store/endings.py decides it.
Ending = Literal[
    "finished",  # with a reward
    "failed",  # by the episode's own doing: trained on, and counted in every score
    "no_reward",  # a fault in the reward's code: counted as a failure, but not trained on
    "lost",  # by our doing: tried again, and otherwise missing from the scores
]
# What a runner or a swarm client knows of an error, beyond its text.
Fault = Literal["infrastructure", "reward"]
# What answers to a model's name: the policy, the policy without being trained on, or the model that the run began with.
Role = Literal["policy", "untrained", "frozen"]
# What a swarm's batch waits to have enough of.
Until = Literal["tasks", "episodes", "non_dummy_tasks"]
