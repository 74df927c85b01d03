"""Replies that must follow a grammar. Sampler and learner mask the same tokens, so the probability ratio is exact."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoConfig, AutoTokenizer

if TYPE_CHECKING:  # the proxy compiles grammars, and has no torch
    from torch import Tensor

Mask = NDArray[np.uint8]  # one bit for each token of the vocabulary, lowest first
Marker = Callable[[str], str]  # turns text into grammar symbols; parts of it may be special tokens
# The spacing of a template's `tojson`, so that a forced call is rendered again as it was sampled.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_FORBIDDEN = -1e9  # finite, so that an entropy is too


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def text_until(name: str, end: str, marker: Marker) -> str:
    """A rule for any text up to and including `end`."""
    plain, token, rest = marker(end).partition("<[")
    if not token:  # plain text, unlike a special token, could run on
        return f"{name}[lazy]: /(.|\\n)*/ {plain}"
    return f"{name}: {name.upper()} {token}{rest}\n{name.upper()}: /(.|\\n)*/ {plain}"


class Grammars:
    """Compiles grammars, written in llguidance's Lark syntax, for one model's vocabulary."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problem = functools.lru_cache(256)(self._problem)

    @functools.cached_property
    def _plain_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    @functools.cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        tokens = sorted(self._plain_tokenizer.get_added_vocab(), key=len, reverse=True)
        return re.compile(f"({'|'.join(re.escape(token) for token in tokens if token.strip()) or '(?!)'})")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        tokenizer = self._plain_tokenizer
        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False).get_text_config()
        return from_tokenizer(tokenizer, max(config.vocab_size, len(tokenizer)))

    def marker(self, text: str) -> str:
        """The grammar symbols for exactly this text."""
        symbols = []
        for place, piece in enumerate(self._added_tokens.split(text)):
            token = self._plain_tokenizer.convert_tokens_to_ids(piece) if place % 2 else None
            if token is not None and self._tokenizer.is_special_token(token):
                symbols.append(f"<[{token}]>")
            elif piece:
                symbols.append(json.dumps(piece, ensure_ascii=False))
        return " ".join(symbols)

    def _problem(self, grammar: str) -> str | None:
        return self.matcher(grammar).get_error().partition("\n")[0][:500] or None

    def matcher(self, grammar: str) -> Any:
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, grammar, log_level=0)

    def masks(self, grammar: str, ids: Iterable[int]) -> Mask:
        """The mask of allowed tokens at each position of `ids`. The token that was sampled is always allowed."""
        matcher, rows = self.matcher(grammar), []
        for token in map(int, ids):
            rows.append(next_mask(matcher))
            rows[-1][token // 8] |= 1 << token % 8
            matcher.consume_token(token)
        return np.stack(rows)


def next_mask(matcher: Any) -> Mask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()


def mask_logits(logits: "Tensor", masks: "Tensor") -> "Tensor":
    """Rules out the tokens that `masks` forbid. `logits` is [rows, vocabulary] in fp32, with a `Mask` for each row."""
    bits = masks[:, :, None] >> masks.new_tensor(range(8)) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, _FORBIDDEN)
