"""How an image is known: as a data URL, by a mark in the text of a message, and by its id among tokens.

The store gives each image a negative id. In a prompt, that id stands in place of each of its placeholder tokens.
So whatever compares ids, as a prefix tree or a cache does, also tells images apart.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

Json = dict[str, Any]
ImagesById = Mapping[int, str]  # data URLs
DATA_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,([A-Za-z0-9+/]{16,}={0,2})")
MARK = re.compile(r"\[image ([0-9a-f]{32})\]")


def data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def media_type_of(pillows_name: str | None) -> str:
    return "image/jpeg" if pillows_name == "MPO" else f"image/{str(pillows_name).lower()}"  # a camera's kind of JPEG


def bytes_of(url: str) -> bytes:
    """Raises ValueError, saying why, unless it is a data URL in base64."""
    head, _, encoded = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ValueError("it does not begin with data:image/png;base64, or the like. No file is read, so send its data")
    if encoded.startswith("data:"):
        raise ValueError("it has its prefix twice. Anthropic's `data` takes only what follows the comma")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ValueError("its data is not valid base64. In Python, write base64.b64encode(data).decode()") from None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def mark_of(digest: str) -> str:
    return f"[image {digest}]"


def with_marks(text: str) -> str:
    """The text with a mark in place of each data URL, for people to read."""

    def mark(url: re.Match[str]) -> str:
        with suppress(ValueError):
            return mark_of(digest_of(bytes_of(url[0])))
        return url[0]

    return DATA_URL.sub(mark, text)


def join_parts(parts: list[str]) -> str:
    """Two texts get a line break between them. An image's mark gets none, as in the models' own templates."""
    text = parts[0] if parts else ""
    for before, part in pairwise(parts):
        text += part if MARK.fullmatch(before) or MARK.fullmatch(part) else f"\n{part}"
    return text


def split_at_marks(text: str, digests: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """Each text, with the digest of the image that follows it. The mark of any other image is only text."""
    pieces: list[tuple[str, str | None]] = []
    start = 0
    for mark in (each for each in MARK.finditer(text) if each[1] in digests):
        pieces.append((text[start : mark.start()], mark[1]))
        start = mark.end()
    return [*pieces, (text[start:], None)]


def with_parts(message: Json, digests: Mapping[str, Any], parts_of: Callable[[str], list[Json]]) -> Json:
    """The message with a list of parts as its content, if it marks any of these images."""
    pieces = split_at_marks(message["content"], digests)
    parts: list[Json] = []
    for text, digest in pieces:
        parts += [{"type": "text", "text": text}] if text else []
        parts += parts_of(digest) if digest else []
    return message | {"content": parts} if pieces[1:] else message


def with_image_parts(message: Json, urls: Mapping[str, str]) -> Json:
    """A stored message as a client would send it. `urls` has the data URL of each digest."""
    return with_parts(message, urls, lambda digest: [{"type": "image_url", "image_url": {"url": urls[digest]}}])
