"""The text of each token, for people to read. It loads neither torch nor transformers, and downloads nothing."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

_CHARACTER_BYTES = 4


def token_texts(model: str, ids: Sequence[int]) -> list[str] | None:
    """One string for each id, or None without a local tokenizer. A multi-token character goes to its last token."""
    if (tokenizer := _tokenizer(model)) is None:
        return None
    texts, start = [], 0
    for end in range(1, len(ids) + 1):
        context = max(0, start - _CHARACTER_BYTES)  # decoded alone, a token may lose its leading space
        before, after = (tokenizer.decode(ids[context:stop], skip_special_tokens=False) for stop in (start, end))
        if after.endswith("\ufffd") and end - start < _CHARACTER_BYTES and end < len(ids):
            texts.append("")
        else:
            texts.append(after[len(before) :])
            start = end
    return texts


@functools.lru_cache(maxsize=4)
def _tokenizer(model: str) -> Tokenizer | None:
    with suppress(Exception):  # the library raises nothing narrower
        file = Path(model, "tokenizer.json")
        return Tokenizer.from_file(str(file if file.is_file() else try_to_load_from_cache(model, file.name)))
    return None
