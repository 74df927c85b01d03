"""Reads text files as editors and spreadsheets save them."""

import codecs
import gzip
import io
import logging
import re
import zlib
from pathlib import Path

from agl_ray.types import InputError

logger = logging.getLogger(__name__)

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows saves in. The Baltic page is left out, because a few accents in English text are often taken for it.
_CODE_PAGES = (*(f"cp{page}" for page in (874, 932, 949, 1250, 1251, 1252, 1253, 1254, 1255, 1256)), "gb18030", "big5")
_CHUNK_BYTES = 2**20


def read_as_utf8(path: Path, max_bytes: int, fix: str) -> bytes:
    """The file's text, without a byte-order mark. `fix` says what to do about a file over `max_bytes`.

    It is returned as bytes: in a string, one emoji would make the text four times as large.
    """
    import chardet

    data = _read_bytes(path, max_bytes, fix)
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False
    )["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not text: it holds binary data or control characters. "
            "If it is text, save it as UTF-8 with a byte-order mark."
        )
    data = _to_utf8(path, data, encoding)
    if b"\0" in data:
        raise InputError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8 text.")
    if encoding not in _UNICODE and (odd := re.search(rb"[\x80-\xff]", data)):
        sample = data[max(odd.start() - 20, 0) : odd.start() + 40].decode(errors="ignore")
        logger.warning(f"{path} is not UTF-8. As {encoding}, it reads {sample!r}. If that is wrong, save it as UTF-8.")
    return data


def _read_bytes(path: Path, max_bytes: int, fix: str) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than {max_bytes >> 20} MiB. {fix}")
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            # Seeking decompresses without keeping anything, and stops at the end.
            if (size := file.seek(max_bytes + 1)) > max_bytes:
                raise InputError(f"{path} is larger than {max_bytes >> 20} MiB once decompressed. {fix}")
            file.seek(0)
            return file.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is no whole gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _to_utf8(path: Path, data: bytes, encoding: str) -> bytes:
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    unchanged, converted, line = encoding in ("ascii", "utf-8"), io.BytesIO(), 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            if not unchanged:
                converted.write(text.encode())
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: this is not {error.encoding.upper()}. Save it as UTF-8.") from None
    return data if unchanged else converted.getvalue()
