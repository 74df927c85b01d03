"""Takes in the images of a request: fetches those at allowed URLs, checks them, and gets each its id."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import httpx

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.formats.fields import Json
from agl_ray.model.chat.images import MAX_IMAGES, PromptImage, read_images
from agl_ray.model.images import FAMILY_NAMES, MAX_IMAGE_BYTES, ImageProcessor
from agl_ray.types.images import data_url

_REMEMBERED_BYTES = 2**28
_FETCH_S = 30
_FETCHED_BYTES = 2**26  # for one request


class ImageIntake:
    """It remembers the newest images, since each turn of an episode sends all the earlier ones again."""

    def __init__(self, processor: ImageProcessor | None, id_of: Callable[[str], Awaitable[int]]) -> None:
        self._processor, self._id_of = processor, id_of
        self._known: OrderedDict[str, PromptImage] = OrderedDict()
        self._bytes = 0

    async def admit(self, files: Mapping[str, bytes], keep: bool = True) -> dict[str, PromptImage]:
        """`files` are by digest. Unless it is to `keep` them, new ones get no id."""
        if not files:
            return {}
        if (processor := self._processor) is None:
            reason = f"the model reads only text. Leave the image out, or train {FAMILY_NAMES}."
            raise ChatError(400, "unsupported_content", f"messages: {reason}", "messages")
        images = {digest: self._known[digest] for digest in files if digest in self._known}
        try:
            new = await asyncio.to_thread(read_images, processor, files, images.keys())
        except ValueError as error:
            raise ChatError(400, "invalid_image", f"messages: {error}.", "messages") from None
        if not keep:
            return images | new
        images |= {digest: image._replace(id=await self._id_of(image.url)) for digest, image in new.items()}
        self._remember(images)
        return images

    def _remember(self, images: Mapping[str, PromptImage]) -> None:
        for digest, image in images.items():
            self._bytes += 0 if self._known.pop(digest, None) else len(image.url)
            self._known[digest] = image
        while self._bytes > _REMEMBERED_BYTES:
            self._bytes -= len(self._known.popitem(last=False)[1].url)


async def with_fetched_images(body: Json, hosts: Collection[str]) -> Json:
    """A chat request with data URLs in place of those at `hosts`. What is malformed is left for its parser."""
    fetched: dict[str, str] = {}

    async def inlined(value: Any, client: httpx.AsyncClient) -> Any:
        match value:
            case {"type": "image_url", "image_url": {"url": str(url)} as image} if _is_at(url, hosts):
                if url not in fetched:
                    fetched[url] = await _fetch(client, url)
                if len(fetched) > MAX_IMAGES or sum(map(len, fetched.values())) > _FETCHED_BYTES:
                    raise _unfetched(f"a request may name {MAX_IMAGES} of them, with {_FETCHED_BYTES >> 20} MiB in all")
                return value | {"image_url": image | {"url": fetched[url]}}
            case {"content": list(parts)}:
                return value | {"content": await inlined(parts, client)}
            case list():
                return [await inlined(each, client) for each in value]
        return value

    async with httpx.AsyncClient(follow_redirects=False) as client:  # one might lead to a host that is not allowed
        return body | {key: await inlined(body[key], client) for key in body.keys() & {"messages", "train_messages"}}


def _is_at(url: str, hosts: Collection[str]) -> bool:
    if not url.startswith(("http://", "https://")):
        return False
    try:
        return httpx.URL(url).netloc.decode() in hosts
    except httpx.InvalidURL:
        return False


async def _fetch(client: httpx.AsyncClient, url: str) -> str:
    data = bytearray()
    try:
        async with (
            asyncio.timeout(_FETCH_S),
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as reply,
        ):
            if reply.status_code != 200:
                raise _unfetched(f"its server answers with status {reply.status_code}")
            async for chunk in reply.aiter_raw():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    raise _unfetched(f"it is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    except (httpx.HTTPError, TimeoutError) as error:
        message = f"messages: an image cannot be fetched ({type(error).__name__})."
        raise ChatError(502, "image_unavailable", message, "messages") from None
    return data_url(bytes(data), "image/*")  # its real type is read from the file


def _unfetched(reason: str) -> ChatError:
    return ChatError(400, "invalid_image_url", f"messages: an image cannot be fetched: {reason}.", "messages")
