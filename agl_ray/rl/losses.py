"""Losses of single tokens. Every argument and result has the shape [tokens]."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0


def clipped_policy_loss(
    logprobs: Tensor, sampled_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, capped where the advantage is negative. Also says which tokens a clip reached."""
    ratio = (logprobs - sampled_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    loss = torch.maximum(unclipped, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, loss != unclipped


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator of KL(policy || reference): never negative, and of low variance."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
