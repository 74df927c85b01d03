"""The proxy's own form of a request, a response and an error, which every wire format is converted to or from."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from agl_ray.types.calls import CallTry, Message, Reply, Shaping, Tool

T = TypeVar("T")


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and the state of their connection."""

    attempt: tuple[str, str] | None  # without one, the call is answered but not recorded
    hung_up: asyncio.Future[None]  # done once the agent has closed its connection
    accepted: asyncio.Event  # set once the request is known to be sound: a stream may then begin
    traced_as: str | None = None
    in_judge: bool | None = None  # these two as in `Origin`
    agent: str | None = None
    sent: CallTry | None = None
    is_large: bool = False
    notices: dict[str, str] = field(default_factory=dict)  # from reading and translating the body
    body: dict[str, Any] = field(default_factory=dict)  # as it was sent, in its own format
    on_part: Callable[[dict[str, Any]], None] | None = None  # of a stream: gets completions that hold what is new

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs `work`, on a thread if the request is large enough to hold up other calls."""
        return await asyncio.to_thread(work, *arguments) if self.is_large else work(*arguments)


@dataclass(frozen=True)
class ChatRequest:
    """A checked request for one reply."""

    messages: list[Message] = field(default_factory=list)
    train_messages: list[Message] | None = None  # the reply is trained as the answer to these
    images: dict[str, bytes] = field(default_factory=dict)  # the files that those mark, by digest
    bare_prompt: str | list[int] | None = None  # in place of messages: no chat template, and the reply is not parsed
    continues: bool = False  # the last message is the start of the reply
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    forced_tool: str | None = None
    several_calls: bool = True
    schema: dict[str, Any] | None = None  # of a JSON reply
    template_options: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    temperature: float | None = None
    shaping: Shaping | None = None  # only `agl host` sets this and the next
    seed: int | None = None
    stops: list[str] = field(default_factory=list)
    top_logprobs: int = 0
    skips_special_tokens: bool = False
    notices: dict[str, str] = field(default_factory=dict)  # what was asked for and is not applied

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.tool_choice != "none" and self.forced_tool in (None, tool.name)]


@dataclass(frozen=True)
class ChatResponse:
    """One reply, cut at its stop string: as the tokens that were sampled, as text and as a message."""

    reply: Reply
    text: str
    message: Message
    stop_string: str | None
    prompt_tokens: int
    id: str = ""  # this and the next are set once it is recorded
    reasoning_tokens: int = 0


class ChatError(Exception):
    """A call that gets no reply. SDKs retry a `status` of 429, or of 500 or more."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def unknown_attempt_error() -> ChatError:
    return ChatError(404, "unknown_attempt", "The URL names no attempt. Use llm.endpoint as it is.")


def hung_up_error() -> ChatError:
    return ChatError(499, "agent_hung_up", "The agent closed the connection first, so the call is not trained on.")
