"""Turns the images in the rows of a table into data URLs, which an agent can put into a message as they are."""

import io
from pathlib import Path
from typing import Any

from agl_ray.types import InputError
from agl_ray.types.images import data_url, media_type_of


def columns_with_images(dataset: Any) -> list[str]:
    """Those of `datasets`' type Image, also inside lists and records."""
    return [name for name, feature in (getattr(dataset, "features", None) or {}).items() if "Image(" in repr(feature)]


def with_data_urls(value: Any) -> Any:
    """Arrow holds an image as its bytes, or else as the path of its file."""
    if isinstance(value, list):
        return list(map(with_data_urls, value))
    if not isinstance(value, dict):
        return value
    if value.keys() != {"bytes", "path"}:
        return {key: with_data_urls(each) for key, each in value.items()}
    try:
        return as_data_url(value["bytes"] or Path(value["path"]).read_bytes())
    except OSError as error:
        raise InputError(f"A task's image {value['path']} cannot be read: {error.strerror}. Put it back.") from None


def as_data_url(data: bytes) -> str | bytes:
    """Bytes that are no image stay as they are, and their task is refused. A rare format becomes PNG."""
    try:
        from PIL import Image
    except ImportError:
        raise InputError(
            "The tasks hold bytes. If those are images, run `scripts/setup images` to read them."
        ) from None
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"))
        if image.format in ("BMP", "TIFF"):
            image.convert("RGBA").save(converted := io.BytesIO(), "PNG")
            return data_url(converted.getvalue(), "image/png")
    except (OSError, Image.DecompressionBombError):
        return data
    return data_url(data, media_type_of(image.format))
