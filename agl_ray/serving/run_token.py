"""The token of one launch of a run, which keeps other users of the machine out of its store and dashboard.

It lies in the run folder. A link named after the store's port lets the user's own clients find it from the URL alone.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from agl_ray.serving.listener import LOOPBACK


def leave_for_clients(url: str, token_file: Path) -> None:
    with suppress(OSError):  # clients then need AGL_TOKEN, and are told so
        _folder().mkdir(mode=0o700, exist_ok=True)
    if not _is_private():
        return
    for link in _folder().iterdir():
        if link.name == str(urlsplit(url).port) or not link.exists() or link.resolve() == token_file.resolve():
            link.unlink(missing_ok=True)
    (_folder() / str(urlsplit(url).port)).symlink_to(token_file)


def find(url: str) -> str | None:
    """That of this user's run whose store is at `url`."""
    parts = urlsplit(url)
    with suppress(OSError):
        if parts.hostname in (LOOPBACK, "localhost") and _is_private():
            return (_folder() / str(parts.port)).read_text()
    return None


def _folder() -> Path:
    # Neither HOME nor TMPDIR, which differ between a shell, a notebook and a Ray job.
    return Path(f"/tmp/agl-ray-{os.getuid()}")


def _is_private() -> bool:
    """Another user could have made the folder first."""
    with suppress(OSError):
        found = _folder().lstat()
        return found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700
    return False
