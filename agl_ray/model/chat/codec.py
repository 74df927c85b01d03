"""Renders a model's chat template, and keeps the sampled ids of earlier turns in later prompts.

Tokenising a conversation afresh may split an earlier reply differently from how it was sampled. So when the rendered
text begins with the text of an earlier call, that call's ids are reused and only the rest is tokenised.
"""

import bisect
import copy
import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from agl_ray.model.chat.grammar import Grammars
from agl_ray.model.chat.images import NO_IMAGES, PromptImages, expanded, with_image_ids
from agl_ray.model.chat.template import BREAK, ChatTemplate, unescaped
from agl_ray.model.images import ImageProcessor
from agl_ray.types import InputError
from agl_ray.types.calls import Ids, Message, Reply, Transcript

_JOIN_CHECK_IDS = 4
_CHUNK = 2**15  # characters
_USUAL_TOKEN_LENGTH = 6
_DIGEST_BYTES = 16


@dataclass(frozen=True, eq=False)
class Prompt:
    """Messages as the model gets them: rendered by the chat template, and tokenised."""

    text: str
    ids: Ids
    messages: list[Message]


class ChatCodec:
    """Converts between one model's messages, text and token ids."""

    def __init__(
        self, folder: Path, max_context: int | None = None, image_options: Mapping[str, Any] | None = None
    ) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            whole_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"model.name: transformers cannot read the model in {folder}: {error}") from None
        if not self._tokenizer.chat_template:
            raise InputError(
                f"model.name: the model in {folder} has no chat template. "
                "Use its instruct version, or put a chat_template.jinja in the folder."
            )
        config, self.images = whole_config.get_text_config(), ImageProcessor.of(folder, whole_config, image_options)
        image_tokens = []
        if self.images:
            image_tokens = [self.images.family.token, *self._tokenizer.convert_ids_to_tokens(self.images.unsampled_ids)]
        try:
            self.template = ChatTemplate(self._tokenizer, list(filter(None, image_tokens)))
        except ValueError as error:
            raise InputError(f"model.name: {error} Fix the template in {folder}.") from None
        ends = list(self.template.traits.end_tokens)
        declared = self._tokenizer.eos_token_id, getattr(config, "eos_token_id", None)
        self.stop_ids = _end_ids(folder, *declared, self._tokenizer.convert_tokens_to_ids(ends))
        self.end_token: str = self._tokenizer.eos_token or self.decode(self.stop_ids[:1])
        self.max_context = _context_length(_usable_positions(config), max_context)
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        self.vocabulary = len(self._tokenizer)
        self.grammars = Grammars(folder)

    def save(self, folder: Path, temperature: float, max_tokens: int | None) -> None:
        """Writes the tokenizer, template and sampling settings, so that other programs sample as we do."""
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.chat_template = self.template.source
        tokenizer.save_pretrained(folder)
        if self.images:
            self.images.save(folder)
        # Each is spelt out, since transformers would otherwise keep only the 50 likeliest tokens.
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        GenerationConfig(
            do_sample=bool(temperature),
            repetition_penalty=1.0,
            max_new_tokens=max_tokens,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=list(self.stop_ids),
            pad_token_id=tokenizer.pad_token_id,
            suppress_tokens=self.images.unsampled_ids if self.images else None,
            **sampling,
        ).save_pretrained(folder)
        if not temperature:  # vLLM does not read `do_sample`, and transformers refuses to write this
            file = folder / "generation_config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | {"temperature": 0.0}, indent=2))

    def with_start(self, text: str) -> str:
        """`text` with the start token in front, if the tokenizer normally adds one."""
        adds_one = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
        return self._tokenizer.bos_token + text.removeprefix(self._tokenizer.bos_token) if adds_one else text

    def encode(self, text: str, images: PromptImages = NO_IMAGES) -> Ids:
        """Tokenises text that may be escaped. No start token is added, since the template writes its own."""
        if images:
            assert self.images
            ids = self.encode(expanded(text, images, self.template.image_frame))
            return with_image_ids(ids, text, images, self.images.placeholder_id)
        first, *others = text.split(BREAK)
        ids = self._tokenizer.encode(first, add_special_tokens=False, verbose=False)
        if others:  # after a token, since SentencePiece would put a space at the start of a text
            lead = self._tokenizer.eos_token or ""
            pieces = self._tokenizer([lead + each for each in others], add_special_tokens=False, verbose=False)
            skip = 1 if lead else 0
            ids += [token for piece in pieces["input_ids"] for token in piece[skip:]]
        return np.array(ids, np.int32)

    def is_far_too_long(self, text: str) -> bool:
        """Whether `text` clearly overflows the context. Little more than one context of it is tokenised."""
        if len(text) <= max(_CHUNK, _USUAL_TOKEN_LENGTH * self.max_context):
            return False
        if len(text) // self.longest_token >= self.max_context:
            return True
        counts = (
            len(self.encode(text[start : start + _CHUNK])) - _JOIN_CHECK_IDS for start in range(0, len(text), _CHUNK)
        )
        return any(total >= self.max_context for total in accumulate(counts))

    def encode_after(self, before: Ids, text: str) -> Ids:
        """The ids of `text` as it follows `before`. Tokenised alone, SentencePiece may put a space in front of it."""
        ids = self.encode(text)
        return ids if self.decode_after(before, ids.tolist()) == unescaped(text) else self.encode(BREAK + text)

    def decode(self, ids: Sequence[int] | Ids) -> str:
        tokens = [self.images.placeholder_id if each < 0 else each for each in ids] if self.images else list(ids)
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def decode_after(self, before: Ids, ids: Sequence[int] | Ids) -> str:
        """The text that `ids` add to `before`. Decoded alone, SentencePiece would drop a leading space."""
        context = before[-_JOIN_CHECK_IDS:].tolist()
        head, whole = self.decode(context), self.decode([*context, *ids])
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def is_byte(self, token: int) -> bool:
        """Whether it is a byte of SentencePiece, which decodes a run of those as a whole or not at all."""
        return str(self._tokenizer.convert_ids_to_tokens(token)).startswith("<0x")

    def find_continued(self, text: str, earlier: Mapping[int, Transcript]) -> int | None:
        """The longest of the earlier calls whose prompt and reply `text` begins with."""
        hashed, length, found = hashlib.blake2b(digest_size=_DIGEST_BYTES), 0, None
        for call in sorted(earlier, key=lambda call: (earlier[call].length, call)):  # so the text is hashed only once
            hashed.update(text[length : earlier[call].length].encode())
            length = earlier[call].length
            if hashed.hexdigest() == earlier[call].digest:
                found = call
        return found

    def extend(self, ids: Ids, tail: str, images: PromptImages = NO_IMAGES) -> Ids | None:
        """`ids` followed by the tokens of `tail`, or None if the tokenizer would change the text at the join."""
        tail_ids = self.encode(tail, images)
        plain = unescaped(expanded(tail, images, self.template.image_frame) if images else tail)
        exact = self.decode_after(ids, tail_ids) in (plain, unicodedata.normalize("NFC", plain))
        return np.concatenate([ids, tail_ids]) if exact else None

    def transcript(self, prompt: Prompt, reply: Reply) -> Transcript:
        text = prompt.text + self.decode_after(prompt.ids, reply.ids)
        return Transcript(len(text), _digest(text), len(prompt.messages) + 1)

    def read_reply(self, prompt: Prompt, reply: Reply, stops: Sequence[str]) -> tuple[Reply, str, str | None]:
        """The reply up to the token that completes a stop string, its text before that string, and the string."""

        def text_of(count: int) -> str:
            ids = reply.ids[:count]
            return self.decode_after(prompt.ids, ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

        def stop_in(text: str) -> str | None:
            return min((stop for stop in stops if stop in text), key=text.index, default=None)

        text = text_of(len(reply.ids))
        if stop_in(text) is None:
            return reply, text, None
        count = bisect.bisect_left(range(len(reply.ids)), True, key=lambda count: stop_in(text_of(count)) is not None)
        text = text_of(count)
        stop = stop_in(text) or ""
        return Reply(reply.ids[:count], reply.logprobs[:count], "stop"), text[: text.index(stop)], stop


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()


def _end_ids(folder: Path, *declared: int | list[int] | None) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    if generation.is_file():
        declared += (json.loads(generation.read_text()).get("eos_token_id"),)
    return tuple(sorted({int(token) for ids in declared if ids is not None for token in np.atleast_1d(ids)}))


def _usable_positions(config: Any) -> int | None:
    """Past its first length, LongRoPE changes every position in a pass, and so the logprobs of the other calls too."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return getattr(config, "max_position_embeddings", None)


def _context_length(of_model: int | None, wanted: int | None) -> int:
    if of_model and wanted and wanted > of_model:
        raise InputError(
            f"sampler.max_context: {wanted} is over the {of_model} tokens that this model can train on. Lower it."
        )
    if length := wanted or of_model:
        return length
    raise InputError("sampler.max_context: the model does not state its context length. Set this key.")
