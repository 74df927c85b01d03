"""The records of a model call, as they pass between sampler, proxy and store."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from agl_ray.types.images import ImagesById
from agl_ray.types.statuses import Role


@dataclass(frozen=True)
class _FromList:
    """Tells pydantic to read a numpy array from a JSON list."""

    dtype: type
    least: int = 0  # of an integer

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        item = core_schema.int_schema(ge=self.least, lt=2**31) if self.dtype is np.int32 else core_schema.float_schema()
        return core_schema.no_info_after_validator_function(
            lambda values: np.array(values, self.dtype), core_schema.list_schema(item)
        )


Ids = Annotated[NDArray[np.int32], _FromList(np.int32)]
PromptIds = Annotated[NDArray[np.int32], _FromList(np.int32, -(2**31))]  # a negative one is an image's
Logprobs = Annotated[NDArray[np.float32], _FromList(np.float32)]
Message = dict[str, Any]  # as in OpenAI's chat format, with text as its content. An image is a mark in it
FinishReason = Literal["stop", "length"]
TopLogprobs = list[tuple[int, float]]  # ids with their logprobs, likeliest first. None of them is impossible
MAX_TOP_LOGPROBS = 20
_IN_LEARNER = "learner://"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema

    def as_openai(self) -> dict[str, Any]:
        return {"type": "function", "function": vars(self)}


@dataclass(frozen=True)
class Weights:
    """One published version of the policy's weights."""

    version: int  # the steps trained so far
    path: str | None  # a folder, of a model or an adapter; None is the model that the run began with

    @classmethod
    def in_learner(cls, version: int) -> "Weights":
        """Weights that no file holds."""
        return cls(version, f"{_IN_LEARNER}{version}")

    @property
    def is_streamed(self) -> bool:
        return (self.path or "").startswith(_IN_LEARNER)


FROZEN = Weights(-1, None)  # asks a replica for the model that the run began with, however far the run has come


@dataclass(frozen=True)
class Channel:
    """The address at which the senders and the receivers of one broadcast of weights meet."""

    host: str
    port: int
    senders: int
    receivers: int
    timeout_s: float


@dataclass(frozen=True)
class Receiver:
    """A replica that waits for a broadcast."""

    name: str
    node: str
    gpus: int


@dataclass(frozen=True)
class Shaping:
    """Changes to the model's distribution, with vLLM's names and meanings. Training never makes any."""

    top_p: float = 1.0
    top_k: int = 0  # 0 is all
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampling:
    """How an engine is to sample one reply."""

    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop_ids: tuple[int, ...]
    grammar: str | None = None  # only tokens that it allows are sampled
    top_logprobs: int = 0  # how many of the likeliest ids to report for each token, up to MAX_TOP_LOGPROBS
    shaping: Shaping | None = None
    images: ImagesById = field(default_factory=dict)  # those of the prompt

    def __post_init__(self) -> None:
        if not 0 <= self.top_logprobs <= MAX_TOP_LOGPROBS:
            raise ValueError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {self.top_logprobs}.")


@dataclass(frozen=True)
class Reply:
    """Sampled tokens, with the end token if one was sampled. Logprobs are taken after temperature and grammar."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    top_logprobs: list[TopLogprobs] = field(default_factory=list)  # one for each token, if they were asked for
    versions: list[int] = field(default_factory=list)  # of the weights for each token, if the engine says

    def after(self, count: int) -> "Reply":
        """The reply without its first `count` tokens."""
        rest = slice(count, None)
        tops, versions = self.top_logprobs[rest], self.versions[rest]
        return Reply(self.ids[rest], self.logprobs[rest], self.finish_reason, tops, versions)

    @staticmethod
    def join(runs: Sequence["Reply"]) -> "Reply":
        """The reply that consecutive runs of tokens add up to."""
        return Reply(
            [token for run in runs for token in run.ids],
            [logprob for run in runs for logprob in run.logprobs],
            runs[-1].finish_reason,
            [top for run in runs for top in run.top_logprobs],
            [version for run in runs for version in run.versions],
        )


# Gets each run of newly sampled tokens, on the caller's event loop. No run is empty, and together they are the reply.
# The last has the reply's finish reason, and the others have "length". If it raises, so does the call, which stops.
OnTokens = Callable[[Reply], None]


@dataclass(frozen=True, eq=False)
class Call:
    """One model call, exactly as it was sampled."""

    prompt_ids: PromptIds
    output_ids: Ids
    logprobs: Logprobs
    temperature: float
    version: int  # of the weights that sampled its first token
    finish_reason: FinishReason
    grammar: str | None = None
    off_policy: bool = False  # `prompt_ids` are not those that it was sampled from, but those of `train_messages`
    later_versions: Ids | None = None  # one for each output token, if the weights changed in mid-reply

    @property
    def versions(self) -> Ids:
        """Of the weights that sampled each output token."""
        if self.later_versions is None:
            return np.full(len(self.output_ids), self.version, np.int32)
        return self.later_versions


@dataclass(frozen=True)
class Transcript:
    """Identifies the text of a call's prompt and reply, so that a later call can continue from its ids."""

    length: int  # characters
    digest: str
    messages: int


@dataclass(frozen=True)
class Origin:
    """Who made a call, as far as its request says. Where a field is None, the attempt's spans decide."""

    role: Role = "policy"
    in_judge: bool | None = None
    agent: str | None = None  # empty outside all named agents

    @property
    def is_side_call(self) -> bool:
        """Whether the call is outside the agent's own work, such as a judge's or a simulated user's."""
        return self.role != "policy" or bool(self.in_judge)

    def is_of_other_agent(self, agent_match: str | None) -> bool:
        if agent_match is None or self.agent is None:
            return False
        return not (self.agent and re.search(agent_match, self.agent))


@dataclass(frozen=True)
class CallTry:
    """One sending of a request. An SDK that got no reply sends the same again, with a higher `retry`."""

    digest: str
    retry: int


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
    traced_as: str | None = None  # "trace id-span id-parent id", if the agent's tracer saw the call too
    reply: Message | None = None  # what the agent got, if `text` was read as reasoning or tool calls
    tools: list[Tool] = field(default_factory=list)
    train_prompt_ids: PromptIds | None = None  # of the request's `train_messages`
    origin: Origin = Origin()
    placeholder_id: int | None = None  # the token for which the ids of its images stand

    def as_tokens(self, prompt_ids: Ids) -> list[int]:
        """The ids as the model's own processor would give them."""
        return np.where(prompt_ids < 0, self.placeholder_id or 0, prompt_ids).tolist()

    @property
    def answer(self) -> Message:
        return self.reply or {"role": "assistant", "content": self.text}


@dataclass(frozen=True)
class Overlap:
    """How much of a call repeats its parent, an earlier call of the same attempt."""

    parent: int | None = None
    ids: int = 0  # of the parent's prompt and output
    messages: int = 0  # of the parent's messages and reply
    train_ids: int = 0
    tools: bool = True  # whether they are the parent's. Without a parent, whether there are none


@dataclass(frozen=True)
class CallReservation:
    """The sequence number, seed and weights that the store reserves for one call, and its attempt's settings."""

    sequence_id: int
    training: bool
    replica: int | None  # the one that serves its group. None is any
    seed: int
    deadline: float | None
    weights: Weights
    earlier: dict[int, Transcript]  # the attempt's longest calls, by sequence id
    keeps_temperature: bool = False  # the agent's own, in a swarm's evaluation
    agent_match: str | None = None
    policy_name: str | None = None  # the first undeclared name that the attempt called
    time_limit: float | None = None  # of the whole attempt, in seconds
    has_more_earlier: bool = False


@dataclass(frozen=True)
class Notice:
    """Something that was overridden, cut or dropped, and how often."""

    code: str
    message: str
    count: int


def context_after(record: CallRecord | None) -> tuple[Ids, list[Message]]:
    """The ids and messages of a conversation once a call has been answered."""
    if record is None:
        return np.empty(0, np.int32), []
    return np.concatenate([record.call.prompt_ids, record.call.output_ids]), [*record.messages, record.answer]


def train_ids_after(record: CallRecord | None) -> Ids:
    if record is None or record.train_prompt_ids is None:
        return context_after(record)[0]
    return np.concatenate([record.train_prompt_ids, record.call.output_ids])


def without_overlap(record: CallRecord, parent: CallRecord | None) -> tuple[CallRecord, Overlap]:
    """The record with only the ids, messages and tools that it adds to its parent."""
    (ids, messages), train_ids = context_after(parent), record.train_prompt_ids
    overlap = Overlap(
        parent=parent.sequence_id if parent else None,
        ids=shared_length(ids, record.call.prompt_ids),
        messages=count_shared(messages, record.messages),
        train_ids=0 if train_ids is None else shared_length(train_ids_after(parent), train_ids),
        tools=record.tools == (parent.tools if parent else []),
    )
    added = replace(
        record,
        call=replace(record.call, prompt_ids=record.call.prompt_ids[overlap.ids :]),
        messages=record.messages[overlap.messages :],
        train_prompt_ids=None if train_ids is None else train_ids[overlap.train_ids :],
        tools=[] if overlap.tools else record.tools,
    )
    return added, overlap


def shared_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def count_shared(first: list[Message], second: list[Message]) -> int:
    """How many messages two conversations begin with in common."""
    if second[: len(first)] == first:  # the usual case, and far quicker
        return len(first)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
