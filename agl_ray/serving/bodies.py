"""Reads a request's body, up to a limit."""

import json
from typing import TYPE_CHECKING

from agl_ray.serving.access import Refusal

if TYPE_CHECKING:
    from starlette.requests import Request

_READ_PAST_LIMIT = 8  # a client that is cut off while it writes sees a reset, not the refusal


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
        raise Refusal(400, "The body ended early.") from None
    if size > max_bytes:
        raise Refusal(413, f"The body is larger than {max_bytes >> 20} MiB.")
    return bytes(data)


async def wait_for_disconnect(request: "Request") -> None:
    """Call it once the body has been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def strict_json(text: str) -> str:
    """Python writes NaN and Infinity, which are not JSON. For readers in other languages they become text."""
    return json.dumps(json.loads(text, parse_constant=str)) if "NaN" in text or "Infinity" in text else text
