"""A chat call, apart from any wire format."""

import asyncio
from dataclasses import dataclass, field

from agl_ray.types.training import Message, Reply


@dataclass(frozen=True)
class Caller:
    attempt: tuple[str, str] | None  # without one, the call is answered but not recorded
    hung_up: asyncio.Future[None]  # done once the agent has closed its connection
    traced_as: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    max_tokens: int | None = None
    temperature: float | None = None
    stops: list[str] = field(default_factory=list)
    overridden: list[str] = field(default_factory=list)  # settings that were asked for and would bias training


@dataclass(frozen=True)
class ChatResponse:
    id: str
    text: str
    reply: Reply
    prompt_tokens: int


class ChatError(Exception):
    """A call that gets no reply. SDKs retry a `status` of 500 or more."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def unknown_attempt_error() -> ChatError:
    return ChatError(404, "unknown_attempt", "The URL names no attempt. Use llm.endpoint as it is.")


def hung_up_error() -> ChatError:
    return ChatError(499, "agent_hung_up", "The agent closed the connection first, so the call is not trained on.")
