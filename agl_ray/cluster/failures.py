"""Turns Ray's errors into one that names the part."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayError

from agl_ray.types import RunError


@contextmanager
def as_run_error(part: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        detail = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
        raise RunError(
            f"{part} failed: {detail}\n\nThe run's logs/ folder has more. The same command resumes the run."
        ) from None
