"""The images of the learner's packs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agl_ray.model.vision import Features, Vision, tower_parameters
from agl_ray.training.rl.packs import Pack

_FEATURE_BYTES = 2**32  # kept for a step. Packs come in tree order, so one that is dropped is seldom needed again


class PackImages:
    """Gives a model's text decoder the features of a pack's images. A frozen tower encodes each once in a step."""

    def __init__(self, model: Any, vision: Vision) -> None:
        self._model, self.vision = model, vision
        self.frozen_features: dict[int, Features] = {}  # in host memory. Models with the same tower may share them
        self._encoded = 0

    def forget(self) -> int:
        """Ends a step. Returns how many images the tower encoded in it."""
        encoded, self._encoded = self._encoded, 0
        self.frozen_features.clear()
        return encoded

    def decoder_inputs(self, pack: Pack, own_part: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Embeddings and positions. It must run inside the policy's forward pass, while its weights are gathered."""
        urls = {image_id: url for sample in pack.targets.samples for image_id, url in sample.images.items()}
        wanted = np.unique(pack.tokens[pack.tokens < 0]).tolist()
        if missing := set(wanted) - urls.keys():
            raise RuntimeError(
                f"A prompt has the placeholders of image {min(missing)}, and the learner lacks its file."
            )
        trained = [each for each in tower_parameters(self._model) if each.requires_grad]
        features = {
            each: self._with_gradient(urls[each]) if trained else self._frozen(each, urls[each]) for each in wanted
        }
        inputs = self.vision.embed(self._model, pack.tokens, features, own_part)
        if trained and torch.is_grad_enabled():  # FSDP needs a gradient for each weight on every rank, images or none
            inputs["inputs_embeds"] = inputs["inputs_embeds"] + 0 * sum(each.flatten()[0] for each in trained)
        ends = np.full(pack.tokens.shape[1], pack.tokens.shape[1]) if pack.subtree_end is None else pack.subtree_end
        rows = [self.vision.positions(*row, ends, features) for row in zip(pack.tokens, pack.positions, strict=True)]
        positions = torch.from_numpy(np.stack(rows, -2)).to(inputs["inputs_embeds"].device)
        return inputs | {"position_ids": own_part(positions)}

    def _frozen(self, image_id: int, url: str) -> Features:
        if image_id not in self.frozen_features:
            self._encoded += 1
            with torch.no_grad():
                features = self.vision.encode(self._model, url)
            while sum(each.values.nbytes for each in self.frozen_features.values()) > _FEATURE_BYTES:
                del self.frozen_features[next(iter(self.frozen_features))]
            self.frozen_features[image_id] = features._replace(values=features.values.cpu())
        return self.frozen_features[image_id]

    def _with_gradient(self, url: str) -> Features:
        """The tower's activations are computed again for the backward pass, one image at a time."""
        self._encoded += 1
        return checkpoint(self.vision.encode, self._model, url, use_reentrant=False)
