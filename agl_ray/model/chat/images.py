"""The images of one prompt, and their way through a chat template to token ids."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agl_ray.model.images import Expansion, ImageProcessor, decode_image, open_image
from agl_ray.types.calls import Ids, Message
from agl_ray.types.images import data_url, mark_of, media_type_of, split_at_marks, with_parts

MAX_IMAGES = 256  # in one prompt
MAX_PIXELS = 2**29  # of all of them


class PromptImage(NamedTuple):
    """An image that a model can be shown."""

    url: str
    expansion: Expansion
    id: int = -1  # until the store has given it one


PromptImages = Mapping[str, PromptImage]  # by digest
NO_IMAGES: PromptImages = {}


def read_images(
    processor: ImageProcessor, files: Mapping[str, bytes], known: Collection[str] = ()
) -> dict[str, PromptImage]:
    """Those of a prompt's `files` that are not `known`, by digest. Raises ValueError, saying which and why."""

    def read(number: int, step: Callable[[bytes], Any], data: bytes) -> Any:
        try:
            return step(data)
        except ValueError as error:
            raise ValueError(f"image {number} of {len(files)} cannot be used: {error}") from None

    if len(files) > MAX_IMAGES:
        raise ValueError(f"there are more than {MAX_IMAGES} images. Leave out the oldest")
    headers = (read(number, open_image, data) for number, data in enumerate(files.values(), 1))
    if sum(each.width * each.height for each in headers) > MAX_PIXELS:
        raise ValueError(f"the images together have more than {MAX_PIXELS:,} pixels. Scale them down")
    return {
        digest: read(number, partial(read_image, processor), data)
        for number, (digest, data) in enumerate(files.items(), 1)
        if digest not in known
    }


def read_image(processor: ImageProcessor, data: bytes) -> PromptImage:
    """It decodes the whole file, so that an engine never meets a damaged one. Raises ValueError, saying why."""
    width, height = decode_image(data).size
    url = data_url(data, media_type_of(open_image(data).format))
    return PromptImage(url, processor.expansion(width, height))


def as_template_parts(message: Message, images: PromptImages) -> Message:
    """The message as a template expects one with images. Each mark stays, after its image, to say which that is."""
    return with_parts(message, images, lambda digest: [{"type": "image"}, {"type": "text", "text": mark_of(digest)}])


def placeholders_in(text: str, images: PromptImages) -> int:
    return sum(text.count(mark_of(digest)) * image.expansion.placeholders for digest, image in images.items())


def expanded(text: str, images: PromptImages, frame: tuple[str, str]) -> str:
    """With each image's placeholders in place of its mark. `frame` is what the template writes round those."""
    pieces = split_at_marks(text, images)
    return "".join(each + (images[digest].expansion.text.join(frame) if digest else "") for each, digest in pieces)


def with_image_ids(ids: Ids, text: str, images: PromptImages, placeholder_id: int) -> Ids:
    """`ids` are those of the expanded `text`."""
    shown = [images[digest] for _, digest in split_at_marks(text, images) if digest]
    ids[ids == placeholder_id] = np.repeat([each.id for each in shown], [each.expansion.placeholders for each in shown])
    return ids
