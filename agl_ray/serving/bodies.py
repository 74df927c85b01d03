"""Reads a request's body, up to a limit."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.requests import Request

_READ_PAST_LIMIT = 8  # a client that is cut off while it writes sees a reset, not the refusal


class BodyError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def read_body(request: "Request", max_bytes: int) -> bytes:
    from starlette.requests import ClientDisconnect

    data, size = bytearray(), 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= max_bytes:
                data += chunk
            elif size > _READ_PAST_LIMIT * max_bytes:
                break
    except ClientDisconnect:
        raise BodyError(400, "The body ended early.") from None
    if size > max_bytes:
        raise BodyError(413, f"The body is larger than {max_bytes >> 20} MiB.")
    return bytes(data)
