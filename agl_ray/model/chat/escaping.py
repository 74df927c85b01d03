"""Keeps the text of a message from becoming a control token, such as the one that ends a turn.

A chat template joins its own tokens and the messages into one string. So before that, a `BREAK` is put into each place
where a message spells a control token, and the tokenizer gets the text on either side of it separately.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

BREAK = "\ud800"  # half of a surrogate pair, which no valid text has


class Escaper:
    """Escapes one model's control tokens."""

    def __init__(self, control_tokens: Collection[str]) -> None:
        self._pattern = re.compile(_any_of(sorted(token for token in control_tokens if len(token) > 1)) or "(?!)")

    def escaped(self, value: Any) -> Any:
        """Escapes a string, or every string inside a message or a tool."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escaped(each) for each in value]
        while isinstance(value, str) and self._pattern.search(value):  # again, for a token inside another
            value = self._pattern.sub(lambda token: f"{token[0][0]}{BREAK}{token[0][1:]}", value)
        return value


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def after(text: str, length: int) -> str:
    """What follows the first `length` characters of an escaped text, which are counted without its breaks."""
    place = text.find(BREAK)
    while 0 <= place <= length:
        length, place = length + 1, text.find(BREAK, place + 1)
    return text[length:]


def _any_of(words: list[str]) -> str:
    """A regex for the sorted words, nested by common prefix for speed: some models have a thousand control tokens."""
    if "" in words or not words:
        return ""
    groups = groupby(words, key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
