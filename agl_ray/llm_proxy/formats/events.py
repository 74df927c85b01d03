"""What the writers of server-sent events share."""

from collections.abc import Iterator
from typing import Protocol

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import Json


class EventWriter(Protocol):
    """Writes one stream. A hosted model's reply has no parts, so `finish` writes all of it."""

    def add(self, part: Json) -> Iterator[str]:
        """The events for a completion that holds only what is new in one choice."""

    def finish(self, whole: Json) -> Iterator[str]:
        """The events for whatever of the unstreamed response has not been sent."""

    def fail(self, error: ChatError) -> str:
        """The event that ends a stream which has begun."""


def unsent(whole: str, sent: str) -> str:
    if not whole.startswith(sent):
        raise ChatError(500, "proxy_error", "The text that was streamed is not the start of the recorded reply.")
    return whole[len(sent) :]


def token_logprobs(choice: Json) -> list[Json]:
    return (choice.get("logprobs") or {}).get("content") or []
