"""Text for a terminal."""

import re

# Control characters but newline and tab, surrogates, and the marks that turn the direction of text round.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Errors may quote a model or a task. Their control characters must not drive the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
