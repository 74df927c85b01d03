"""Prompts with images, for vLLM. It expands an image's token itself, so it gets our expansion undone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from agl_ray.model.images import ImageProcessor, decode_image
from agl_ray.types.calls import Ids
from agl_ray.types.images import ImagesById, bytes_of

_NEVER = -100.0  # the lowest bias that vLLM takes


class VllmImages:
    def __init__(self, folder: Path, processor: ImageProcessor) -> None:
        self._processor, self._tokenizer = processor, AutoTokenizer.from_pretrained(folder)
        self.logit_bias = dict.fromkeys(processor.unsampled_ids, _NEVER)

    @classmethod
    def of(cls, folder: Path, options: Mapping[str, Any]) -> "VllmImages | None":
        """None for a model that takes no images."""
        processor = ImageProcessor.of(folder, AutoConfig.from_pretrained(folder), options)
        return cls(folder, processor) if processor else None

    def vllm_prompt(self, prompt: Ids, urls: ImagesById) -> dict[str, Any]:
        decoded = {image_id: decode_image(bytes_of(url)) for image_id, url in urls.items()}
        ids, images, rest = list[int](), [], prompt.tolist()
        while (place := next((place for place, token in enumerate(rest) if token < 0), None)) is not None:
            images.append(decoded[rest[place]])
            text = self._processor.expansion(*images[-1].size).text
            core = self._encode(text.strip())
            start = place - core.index(self._processor.placeholder_id)
            # Gemma's expansion has line breaks at its ends, which may share a token with those beside them.
            ids = self._without_end(ids + rest[:start], text.removesuffix(text.lstrip()))
            ids += self._encode(self._processor.family.token)
            rest = self._without_start(rest[start + len(core) :], text.removeprefix(text.rstrip()))
        return {"prompt_token_ids": ids + rest, "multi_modal_data": {"image": images}}

    def check_expansion(self, prompt: Ids, expanded: list[int]) -> None:
        """The learner trains on `prompt`, so vLLM must have sampled after exactly that."""
        if np.where(prompt < 0, self._processor.placeholder_id, prompt).tolist() != list(expanded):
            raise NotImplementedError(
                f"vLLM made other tokens of these images ({len(expanded)}, and not {len(prompt)}), "
                "so set sampler.engine=torch"
            )

    def _without_end(self, ids: list[int], end: str) -> list[int]:
        removed = ""
        while ids and len(removed) < len(end):
            ids, removed = ids[:-1], self._tokenizer.decode(ids[-1:]) + removed
        return ids + self._encode(removed.removesuffix(end))

    def _without_start(self, ids: list[int], start: str) -> list[int]:
        removed = ""
        while ids and len(removed) < len(start):
            ids, removed = ids[1:], removed + self._tokenizer.decode(ids[:1])
        return self._encode(removed.removeprefix(start)) + ids

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
