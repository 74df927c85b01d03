"""Images. Each is stored once, however many calls, tasks and spans hold it."""

from collections.abc import Sequence

from agl_ray.store.database import Database
from agl_ray.types.calls import Ids
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.images import DATA_URL, bytes_of, data_url


def add_image(db: Database, url: str) -> int:
    """Returns the id that stands for the image in prompts. The same content always gets the same id."""
    if not (parts := DATA_URL.fullmatch(url)):
        raise ValueError("url: it must be the data URL of a PNG, JPEG, GIF or WebP image.")
    return db.value("SELECT image_id FROM images WHERE digest = ?", db.keep_image(bytes_of(url), parts[1]))


def get_images(db: Database, digests: Sequence[str]) -> dict[str, str]:
    """The data URLs of those that the store has."""
    rows = (db.one("SELECT * FROM images WHERE digest = ?", digest) for digest in dict.fromkeys(digests))
    return {row["digest"]: data_url(row["data"], row["media_type"]) for row in rows if row}


def image_ids_in(ids: Ids) -> list[int]:
    return sorted(set(ids[ids < 0].tolist()))


def check_images_exist(db: Database, ids: Ids | None) -> None:
    for image_id in image_ids_in(ids) if ids is not None else ():
        if not db.one("SELECT 1 FROM images WHERE image_id = ?", image_id):
            raise UnknownIdError(f"record.call: the store has no image {image_id}.")


def read_image(db: Database, image_id: int) -> str:
    (row,) = db.all("SELECT data, media_type FROM images WHERE image_id = ?", image_id)
    return data_url(row["data"], row["media_type"])
