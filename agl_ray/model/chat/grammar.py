"""Replies that must follow a grammar. Sampler and learner mask the same tokens, so the probability ratio is exact."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # one bit a token, lowest first
# The spacing of a template's `tojson`, so that a forced call is rendered again as it was sampled.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


class Grammars:
    """Over one model's tokens. A grammar is in llguidance's Lark."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problem = functools.lru_cache(256)(self._problem)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer
        from transformers import AutoConfig, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False).get_text_config()
        return from_tokenizer(tokenizer, max(config.vocab_size, len(tokenizer)))

    def marker(self, text: str) -> str:
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        return f"<[{ids[0]}]>" if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]) else json.dumps(text)

    def _problem(self, grammar: str) -> str | None:
        return self.matcher(grammar).get_error().partition("\n")[0][:500] or None

    def matcher(self, grammar: str) -> Any:
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, grammar, log_level=0)

    def masks(self, grammar: str, ids: Iterable[int]) -> Mask:
        """What could be sampled before each of `ids`. The token that was sampled is always among it."""
        matcher, rows = self.matcher(grammar), []
        for token in map(int, ids):
            rows.append(mask := next_mask(matcher))
            mask[token // 8] |= 1 << token % 8
            matcher.consume_token(token)
        return np.stack(rows)


def next_mask(matcher: Any) -> Mask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
