"""The policy loss that a config asks for."""

from collections.abc import Callable

import torch
from torch import Tensor

from agl_ray.config.schema import AlgorithmConfig
from agl_ray.training.rl.losses import clipped_policy_loss, clipped_weight_loss, sequence_policy_loss
from agl_ray.types import RunError
from agl_ray.utils.imports import import_named

# (logprobs, old logprobs, advantages, the number of each token's call) -> (losses, whether a clip was reached)
PolicyLoss = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def policy_loss(config: AlgorithmConfig) -> PolicyLoss:
    low, high, dual = config.clip_low, config.clip_high, config.dual_clip
    own = import_named("algorithm.loss", config.loss) if ":" in config.loss else None

    def loss(logprobs: Tensor, old: Tensor, advantages: Tensor, calls: Tensor) -> tuple[Tensor, Tensor]:
        if own:
            losses = own(logprobs=logprobs, old_logprobs=old, advantages=advantages, calls=calls)
            if not (isinstance(losses, Tensor) and losses.shape == logprobs.shape):
                raise RunError(f"algorithm.loss: {config.loss} must return a tensor with one loss for each token.")
            return losses, torch.zeros_like(logprobs)
        if config.name == "sft":
            return -advantages * logprobs, torch.zeros_like(logprobs)
        if config.loss == "gspo":
            return sequence_policy_loss(logprobs, old, advantages, calls, low, high, dual)
        if config.loss == "cispo":
            return clipped_weight_loss(logprobs, old, advantages, low, high)
        return clipped_policy_loss(logprobs, old, advantages, low, high, dual)

    return loss
