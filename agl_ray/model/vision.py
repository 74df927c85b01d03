"""Puts images into a forward pass: their features, and their effect on positions and on what each token sees.

A pass is a row of tokens, in which an image's id stands for each of its placeholders. Sequences that share one
placeholder share the whole image, so a row never holds a part of one.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoConfig

from agl_ray.model.images import ImageProcessor, decode_image
from agl_ray.types.images import bytes_of

Row = NDArray[np.integer]
_NEVER = -1e9  # a logit. It is finite, so that an entropy is too


class Features(NamedTuple):
    """What the vision tower makes of one image."""

    # [placeholders, layers, width]. The first layer is the embedding. Qwen3-VL adds the others after its first blocks.
    values: Tensor
    columns: int  # of its placeholders, for a family with positions on a grid


class Vision:
    """The images' side of a model. It holds no weights, so it serves every copy of that model."""

    def __init__(self, processor: ImageProcessor) -> None:
        self._processor, self._family = processor, processor.family

    @classmethod
    def of(cls, folder: Path, options: Mapping[str, Any] | None = None) -> "Vision | None":
        """None for a model that takes no images."""
        processor = ImageProcessor.of(folder, AutoConfig.from_pretrained(folder), options)
        return cls(processor) if processor else None

    def encode(self, model: Any, url: str) -> Features:
        pixels = self._processor.pixels(decode_image(bytes_of(url)))
        device = model.get_input_embeddings().weight.device
        inputs = {key: torch.as_tensor(value, device=device) for key, value in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.get_input_embeddings().weight.dtype)
        output = model.base_model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        values = torch.stack([torch.cat(list(each)).flatten(0, -2) for each in layers], 1)
        if not self._family.has_grid_positions:
            return Features(values, 0)
        return Features(values, int(pixels["image_grid_thw"][0, 2]) // model.config.vision_config.spatial_merge_size)

    def forbid_placeholders(self, logits: Tensor) -> Tensor:
        """In place. The sampler and the learner both do this, so their logprobs agree."""
        logits[..., [each for each in self._processor.unsampled_ids if each < logits.shape[-1]]] = _NEVER
        return logits

    def positions(self, row: Row, depths: Row, subtree_end: Row, features: Mapping[int, Features]) -> Row:
        """[tokens], or on a grid [time, row and column, tokens]. There an image takes as many as its longer side."""
        images = list(_images_in(row, features))  # for every family, since that checks them
        if not self._family.has_grid_positions:
            return depths
        positions = np.tile(depths, (3, 1))
        for image_id, places in images:
            rows, columns = np.divmod(np.arange(len(places)), features[image_id].columns)
            positions[:, places] = positions[0, places[0]] + np.stack([0 * rows, rows, columns])
            positions[:, places[-1] + 1 : subtree_end[places[0]]] -= len(places) - 1 - max(rows[-1], columns[-1])
        return positions

    def lookahead(self, row: Row) -> Row | None:
        """How many of the tokens after it each token sees. None if every token sees only what came before."""
        if not (self._family.sees_whole_image and row.min() < 0):
            return None
        places = np.arange(len(row))
        ends_run = (row >= 0) | np.append(row[1:] >= 0, True)
        return np.minimum.accumulate(np.where(ends_run, places, len(row))[::-1])[::-1] - places

    def embed(
        self,
        model: Any,
        tokens: Row,
        features: Mapping[int, Features],
        own_part: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> dict[str, Any]:
        """The text decoder's inputs for `tokens` [rows, width], of which this process may compute only a part."""
        embedding = model.get_input_embeddings()
        ids = torch.tensor(tokens, dtype=torch.long, device=embedding.weight.device)
        inputs = {"inputs_embeds": embedding(own_part(ids).clamp(min=0))}
        if not (images := [features[image_id].values for image_id, _ in _images_in(tokens.ravel(), features)]):
            return inputs
        is_image, numbers = own_part(ids < 0), own_part((ids < 0).flatten().cumsum(0).view_as(ids) - 1)
        values = torch.cat(images).to(inputs["inputs_embeds"])[numbers[is_image]]
        inputs["inputs_embeds"] = inputs["inputs_embeds"].masked_scatter(is_image[..., None], values[:, 0])
        if values.shape[1] > 1:
            inputs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": values[:, 1:].unbind(1)}
        return inputs


def tower_parameters(model: Any) -> list[nn.Parameter]:
    """Those of the vision tower, and of the layers that connect it to the text."""
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [each for each in model.parameters() if each not in of_text]


def _images_in(row: Row, features: Mapping[int, Features]) -> Iterator[tuple[int, Row]]:
    """Each image in the row, with the places of its placeholders."""
    places = np.flatnonzero(row < 0)
    while len(places):
        image_id = int(row[places[0]])
        own, places = np.split(places, [count := len(features[image_id].values)])
        if len(own) < count or (row[own] != image_id).any():
            raise RuntimeError(f"An image has {count} features, and fewer placeholders. Was images.processor changed?")
        yield image_id, own
