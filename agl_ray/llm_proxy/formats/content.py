"""Turns the content of a message into the text that the model reads, with a mark for each image."""

import base64
import re
from typing import Any

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import Json, Notices, invalid
from agl_ray.types.calls import Message
from agl_ray.types.images import bytes_of, digest_of, mark_of

_TEXT_FILE = re.compile(r"data:(text/[\w.+-]+|application/(json|xml|yaml))(;[\w=-]+)*?;base64,")
_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^{_BILLING}.*\n?", re.MULTILINE)


def part_text(part: Json, param: str, images: dict[str, bytes] | None) -> str:
    """An image's file is added to `images`, by its digest. They are None for a message that cannot have one."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if images is not None:
            data = _image_file(url, f"{param}.content")
            images[digest := digest_of(data)] = data
            return mark_of(digest)
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "file", "file": {"file_data": str(url), **others}} if head := _TEXT_FILE.match(url):
            try:
                text = base64.b64decode(url[head.end() :]).decode()
            except ValueError:
                raise invalid(f"{param}.content", "a text file must be UTF-8, in base64") from None
            return document(text, title=others.get("filename"))
    kind = str(part.get("type")).removesuffix("_url")  # each format has its own name for an image
    reason = f"a message can hold only text parts, images and inline text files, and not {kind!r:.40}. Leave it out."
    if kind == "image" and images is None:
        reason = "this role's messages cannot hold an image. Move it to a user's message or a tool's result."
    elif kind == "image":
        reason = 'an image part must be {"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}.'
    raise ChatError(400, "unsupported_content", f"{param}.content: {reason}", param)


def _image_file(url: str, param: str) -> bytes:
    if url.startswith(("http://", "https://")):
        reason = "an image's URL is not fetched. Add its host to images.hosts, with its port, or send a data URL"
        raise invalid(param, reason)
    try:
        return bytes_of(url)
    except ValueError as error:
        raise invalid(param, f"an image cannot be used: {error}") from None


def document(text: str, **labels: Any) -> str:
    """A document between tags, so that the model can tell it from the message around it."""
    lines = [f"<{name}>{value}</{name}>" for name, value in labels.items() if value]
    return "\n".join(["<document>", *lines, text, "</document>"])


def without_bookkeeping(messages: list[Message], notices: Notices) -> list[Message]:
    """Removes Claude Code's billing header. It can differ in every call, and each turn would then be a fork."""
    first = messages[0]
    if first["role"] != "system" or _BILLING not in first["content"]:
        return messages
    text, count = _BILLING_LINE.subn("", first["content"])
    if count:
        notices["billing_header"] = "The client's x-anthropic-billing-header is left out of the prompt."
    return messages[1:] if not text and len(messages) > 1 else [first | {"content": text}, *messages[1:]]
