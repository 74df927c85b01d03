"""Losses of single tokens. Every argument and result has the shape [tokens]."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the driver declares these losses, and only the learner needs torch
    from torch import Tensor

_MAX_LOG_RATIO = 20.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss, capped where the advantage is negative. Also says which tokens a clip reached."""
    ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    loss = unclipped.maximum(-advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    loss = loss.minimum(-advantages * dual_clip).where(advantages < 0, loss)
    return loss, loss != unclipped


def sequence_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, calls: Tensor, *clips: float
) -> tuple[Tensor, Tensor]:
    """GSPO: the same, but every token has the geometric mean of the ratios in its call. `calls` numbers those."""
    totals = logprobs.new_zeros(int(calls.max()) + 1).index_add(0, calls, logprobs.detach() - old_logprobs)
    log_ratios = (totals / calls.bincount())[calls]
    return clipped_policy_loss(logprobs, logprobs.detach() - log_ratios, advantages, *clips)


def clipped_weight_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """CISPO: the ratio is only a clipped weight, so no token loses its gradient."""
    ratio = (logprobs.detach() - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    weight = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, weight != ratio


def truncated_importance(old_logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """How much likelier a token is as the step begins than when it was sampled. Also says which the cap reached."""
    ratio = (old_logprobs - sampled_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    return ratio.clamp(max=cap), ratio > cap


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    near = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * ((values - returns) ** 2).maximum((near - returns) ** 2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator of KL(policy || reference): never negative, and of low variance."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
