"""The records that pass between sampler, proxy, store, loop and learner."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from agl_ray.types.rollouts import RolloutStatus

Ids = NDArray[np.int32]
Message = dict[str, str]
FinishReason = Literal["stop", "length"]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Weights:
    version: int  # the steps trained so far
    path: str | None  # a Hugging Face folder; None is the model that the run began with


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class Reply:
    """Sampled tokens, with the end token if one was sampled. Logprobs are taken after temperature."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason


@dataclass(frozen=True, eq=False)
class Call:
    """One model call, exactly as it was sampled."""

    prompt_ids: Ids
    output_ids: Ids
    logprobs: NDArray[np.float32]
    temperature: float
    version: int
    finish_reason: FinishReason


@dataclass(frozen=True)
class Transcript:
    """Identifies the text of a call's prompt and reply, so that a later call can continue from its ids."""

    length: int  # characters
    digest: str
    messages: int


@dataclass(frozen=True, eq=False)
class CallRecord:
    """A call together with what the agent sent and read."""

    sequence_id: int
    call: Call
    messages: list[Message]
    text: str
    transcript: Transcript
    forked: bool  # its history held a reply whose sampled ids could not be reused
    start_time: float
    end_time: float


@dataclass(frozen=True)
class CallTicket:
    """The store's leave for an attempt to make one call, and what the proxy must know to make it."""

    sequence_id: int
    training: bool
    group_id: str | None
    seed: int
    deadline: float | None
    weights: Weights
    earlier: dict[int, Transcript]  # by sequence id


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The calls of the attempt that counted."""

    rollout_id: str
    calls: list[Call]


@dataclass(frozen=True)
class Outcome:
    """How a rollout ended, without its tokens."""

    rollout_id: str
    status: RolloutStatus
    reward: float | None  # None unless it succeeded and earned one
    error: str | None  # why `reward` is None
    attempts: int
    second_chance: bool  # an earlier attempt failed, by the agent's own doing, after a reply from the model
    rewards_emitted: int
    calls: int
    truncated_calls: int
    forked_calls: int
    prompt_tokens: int
    sampled_tokens: int


@dataclass(frozen=True)
class Group:
    """The rollouts of one task in one step."""

    group_id: str
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Credit:
    """What each sampled token of one rollout adds to the loss."""

    advantage: float
    weight: float


@dataclass(frozen=True)
class Notice:
    """Something that was overridden, cut or dropped, and how often."""

    code: str
    message: str
    count: int


def shared_length(first: Ids, second: Ids) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
