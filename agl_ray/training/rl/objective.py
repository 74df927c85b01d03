"""The loss, which an algorithm declares as terms and `compute_loss` computes. Tensors have the shape [tokens]."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from agl_ray.types import InputError, RunError
from agl_ray.utils.imports import import_named

if TYPE_CHECKING:  # the driver declares these losses without torch, and the learner computes them without pydantic
    from torch import Tensor

    from agl_ray.config.schema import AlgorithmConfig, Config
    from agl_ray.training.rl.samples import Floats
    from agl_ray.types.calls import Ids

Role = Literal["policy", "critic", "reference", "teacher"]  # of one of the learner's models
USER_LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "calls")
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of one pack. Every tensor has the shape [tokens]."""

    logprobs: Tensor  # under the weights being trained
    old_logprobs: Tensor  # under the weights that the step began with
    sampled_logprobs: Tensor  # as the sampler reported them
    reference_logprobs: Tensor | None  # under the starting model, if a term asks for them
    entropies: Tensor
    advantages: Tensor
    weights: Tensor  # each token's share of the loss, by `algorithm.aggregation`
    calls: Tensor  # numbers the call that each token belongs to
    values: Tensor | None  # the critic's, if there is one
    old_values: Tensor
    returns: Tensor
    is_fresh: Tensor  # sampled from the weights that the step began with
    is_stale: Tensor  # sampled from older weights
    is_off_policy: Tensor  # sampled after another prompt than it is trained after


@dataclass(frozen=True)
class LossTerm:
    """A term of the loss. `compute` gives each token's loss, and named values to log as means over the tokens."""

    compute: Callable[[Tokens], tuple[Tensor, dict[str, Tensor]]]
    needs_reference: bool = False
    needs_own_logprobs: bool = False  # `old_logprobs` must be the learner's, at the cost of a forward pass
    scales_with_advantage: bool = False  # then rollouts whose advantage is zero need not be computed


@dataclass(frozen=True)
class Teacher:
    """Each token's advantage gains `coef` times its logprob under the teacher, less that under the sampler."""

    coef: float
    is_in_learner: bool = False  # then it is the model `teacher.name`
    score: Callable[[Ids], Floats] | None = None  # or this gives the logprobs of all but the first of some tokens
    # With neither, the teacher is the policy, which differs only by the hints that it is shown.


@dataclass(frozen=True)
class Objective:
    """What an algorithm asks of the learner."""

    policy: LossTerm  # stale tokens get importance weights in this term
    extra: Sequence[LossTerm] = ()
    critic: LossTerm | None = None  # with this, the learner has a critic, and turns rewards into advantages
    imitates: bool = False  # the sampler's temperature, grammar and version then make no difference
    teacher: Teacher | None = None

    @property
    def needs_reference(self) -> bool:
        return any(term.needs_reference for term in (self.policy, *self.extra))

    def roles(self, config: Config) -> list[Role]:
        """The models that the learner holds. With LoRA, the reference is the policy without its adapters."""
        held: dict[Role, object] = {
            "policy": True,
            "reference": (self.needs_reference or config.algorithm.kl_coef) and not config.model.lora_rank,
            "critic": self.critic and config.critic.kind == "separate",
            "teacher": self.teacher and self.teacher.is_in_learner,
        }
        return [role for role, is_held in held.items() if is_held]

    @property
    def is_per_token(self) -> bool:
        """Whether the learner makes an advantage for each token."""
        return bool(self.critic or self.teacher)

    @property
    def computes_every_rollout(self) -> bool:
        return self.is_per_token or not all(term.scales_with_advantage for term in (self.policy, *self.extra))


def compute_loss(
    objective: Objective, tokens: Tokens, config: AlgorithmConfig
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the losses to minimise, and the values to average for each metric. Both are keyed by metric name."""
    masked = tokens.is_off_policy & (tokens.logprobs < (config.off_policy_floor or -math.inf))
    tokens = replace(tokens, advantages=tokens.advantages * ~masked)
    sampled = tokens.sampled_logprobs
    importance, capped = truncated_importance(
        tokens.old_logprobs.where(tokens.is_stale, sampled), sampled, config.importance_cap
    )
    metrics = {"policy/entropy": tokens.entropies, "policy/masked_fraction": masked, "policy/capped_fraction": capped}

    def computed(term: LossTerm) -> Tensor:
        given = term.compute(tokens)
        losses, named = given if isinstance(given, tuple) and len(given) == 2 else (None, None)
        if not isinstance(named, dict) or any(
            getattr(each, "shape", None) != sampled.shape for each in (losses, *named.values())
        ):
            name = getattr(term.compute, "__qualname__", term.compute)
            raise RunError(
                f"The loss term {name} must return (losses, metrics): a tensor with one loss for each token, "
                "and a dict of tensors of that shape."
            )
        metrics.update(named)
        return given[0]

    per_token = sum(map(computed, objective.extra), start=importance * computed(objective.policy))
    losses = {"train/loss": (tokens.weights * per_token).sum()}
    if objective.critic:
        losses["critic/loss"] = (tokens.weights * computed(objective.critic)).sum()
    counted = tokens.weights > 0  # not the filler that keeps the ranks in step
    gaps = (tokens.logprobs - sampled).abs()[counted & tokens.is_fresh]
    return losses, {name: values[counted] for name, values in metrics.items()} | {"policy/logprob_gap": gaps}


def try_objective(objective: Objective, config: AlgorithmConfig) -> None:
    """Raises InputError if a term returns the wrong thing for three made-up tokens."""
    import torch

    numbers, flags = torch.full((3,), -0.5), torch.zeros(3, dtype=torch.bool)
    made_up: dict[str, Any] = {each.name: flags if each.name.startswith("is_") else numbers for each in fields(Tokens)}
    try:
        compute_loss(objective, Tokens(**made_up | {"calls": flags.long(), "weights": -numbers}), config)
    except RunError as error:
        raise InputError(str(error)) from None


def policy_term(config: AlgorithmConfig) -> LossTerm:
    """The policy loss that `algorithm.loss` names."""
    kind, low, high, dual = config.loss, config.clip_low, config.clip_high, config.dual_clip
    delta = config.dppo_delta

    def built_in(tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        given = tokens.logprobs, tokens.old_logprobs, tokens.advantages
        if kind == "gspo":
            losses, clipped = sequence_policy_loss(*given, tokens.calls, low, high, dual)
        elif kind == "cispo":
            losses, clipped = clipped_weight_loss(*given, low, high)
        elif kind == "dppo":
            losses, clipped = divergence_masked_loss(*given, tokens.sampled_logprobs, delta)
        else:
            losses, clipped = clipped_policy_loss(*given, low, high, dual)
        return losses, {"policy/clip_fraction": clipped}

    def user_defined(tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        function = import_named("algorithm.loss", kind)
        losses = function(**{name: getattr(tokens, name) for name in USER_LOSS_ARGUMENTS})
        if getattr(losses, "shape", None) != tokens.logprobs.shape:
            raise RunError(f"algorithm.loss: {kind} must return a tensor with one loss for each token.")
        return unclipped(losses)

    if ":" in kind:
        return LossTerm(user_defined)
    # GSPO's clip is narrower than the rounding by which the sampler differs from the learner.
    return LossTerm(built_in, needs_own_logprobs=kind == "gspo", scales_with_advantage=True)


def unclipped(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    return losses, {"policy/clip_fraction": losses.new_zeros(losses.shape)}


def kl_term(coefficient: float) -> LossTerm:
    def compute(tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        assert tokens.reference_logprobs is not None
        kl = kl_estimate(tokens.logprobs, tokens.reference_logprobs)
        return coefficient * kl, {"policy/kl": kl}

    return LossTerm(compute, needs_reference=True)


def entropy_term(coefficient: float) -> LossTerm:
    return LossTerm(lambda tokens: (-coefficient * tokens.entropies, {}))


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
    """GSPO: PPO's loss, with the geometric mean of a call's ratios for each token. `calls` has each token's call."""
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


def divergence_masked_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sampled_logprobs: Tensor, delta: float
) -> tuple[Tensor, Tensor]:
    """DPPO: a token stops once its probability, and not its ratio, has moved far enough the way it is pushed."""
    ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    masked = advantages.sign() * (logprobs.detach().exp() - sampled_logprobs.exp()) > delta
    return -advantages * ratio * ~masked, masked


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
