"""The images of the torch engine's batch. Like the KV cache, their features last only as long as the weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agl_ray.model.vision import Features, Row, Vision
from agl_ray.training.sampler.decoding import Request

_IDLE_FEATURE_BYTES = 2**31  # of images that no running request has. A later turn will probably bring them again


class BatchImages:
    """Encodes each image once, and runs a pass whose tokens may be placeholders."""

    def __init__(self, model: Any, vision: Vision) -> None:
        self._model, self._vision = model, vision
        self._features: dict[int, Features] = {}  # least recently used first
        self._positions: dict[Request, Row] = {}  # of all its tokens, and of those to come

    def prepare(self, request: Request) -> None:
        for image_id, url in request.sampling.images.items():
            is_known = image_id in self._features
            self._features[image_id] = self._features.pop(image_id) if is_known else self._encode(url)
        places = np.arange(request.max_length)
        ends = np.full_like(places, len(places))
        self._positions[request] = self._vision.positions(request.ids, places, ends, self._features)

    def release(self, request: Request) -> None:
        del self._positions[request]
        if request.sampling.images:
            used = {image_id for each in self._positions for image_id in each.sampling.images}
            idle = [image_id for image_id in self._features if image_id not in used]
            surplus = sum(self._features[each].values.nbytes for each in idle) - _IDLE_FEATURE_BYTES
            while surplus > 0:
                surplus -= self._features.pop(idle.pop(0)).values.nbytes

    def lookahead(self, tokens: Row) -> Row | None:
        return self._vision.lookahead(tokens)

    def logits(self, requests: Sequence[Request], starts: Sequence[int], last: Tensor, attend: Any) -> Tensor:
        """The pass has each request's tokens from its start on. `last` are the places of those that get logits."""
        spans = [(each, slice(start, len(each.ids))) for each, start in zip(requests, starts, strict=True)]
        tokens = np.concatenate([request.ids[span] for request, span in spans])
        positions = np.concatenate([self._positions[request][..., span] for request, span in spans], -1)
        hidden = self._model.get_decoder()(
            **self._vision.embed(self._model, tokens[None], self._features),
            position_ids=torch.tensor(positions, device=last.device).unsqueeze(-2),
            use_cache=False,
            agl_attend=attend,
        ).last_hidden_state
        return self._model.get_output_embeddings()(hidden[0, last])

    def _encode(self, url: str) -> Features:
        """They wait in host memory, since the device's is the KV cache's."""
        features = self._vision.encode(self._model, url)
        return features._replace(values=features.values.cpu())
