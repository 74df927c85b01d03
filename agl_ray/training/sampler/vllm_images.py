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
        ids, images, rest = list[int](), [], prompt
        while len(places := np.flatnonzero(rest < 0)):
            images.append(decoded[int(rest[places[0]])])
            text = self._processor.expansion(*images[-1].size).text
            core = self._encode(text.strip())
            start = places[0] - core.index(self._processor.placeholder_id)
            ids += rest[:start].tolist()
            rest = rest[start + len(core) :]
            # Gemma's expansion has line breaks at its ends, which share a token with those beside them.
            if leading := text.removesuffix(text.lstrip()):
                ids[-1:] = self._encode(self._tokenizer.decode(ids[-1:]).removesuffix(leading))
            if trailing := text.removeprefix(text.rstrip()):
                first = self._encode(self._tokenizer.decode(rest[:1].tolist()).removeprefix(trailing))
                rest = np.concatenate([np.array(first, np.int32), rest[1:]])
            ids += self._encode(self._processor.family.token)
        return {"prompt_token_ids": ids + rest.tolist(), "multi_modal_data": {"image": images}}

    def check_expansion(self, prompt: Ids, expanded: list[int]) -> None:
        """The learner trains on `prompt`, so vLLM must have sampled after exactly that."""
        if np.where(prompt < 0, self._processor.placeholder_id, prompt).tolist() != list(expanded):
            raise NotImplementedError(
                f"vLLM made other tokens of these images ({len(expanded)}, and not {len(prompt)}), "
                "so set sampler.engine=torch"
            )

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
