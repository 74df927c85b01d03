"""At start-up: checks that the learner's logprobs are the model's own, and chooses the attention that keeps them so.

It runs on the loaded model, on its device and with the kernel that training will use.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from agl_ray.model.attention import OWN_ATTENTION, attention_windows, supports_flex_attention
from agl_ray.model.loading import ORDINARY_ID
from agl_ray.training.learner.policy import FLEX_ATTENTION, Policy
from agl_ray.training.learner.sequence_parallel import sequence_group
from agl_ray.training.rl.packs import flat_pack, tree_pack
from agl_ray.training.rl.samples import Sample
from agl_ray.types import InputError
from agl_ray.types.calls import Call

if TYPE_CHECKING:
    from agl_ray.config.schema import LearnerConfig

_WINDOW = 4  # a real window is thousands of tokens long, so the check narrows it to a third of its own calls


@torch.no_grad()
def choose_attention(policies: Sequence[Policy], config: LearnerConfig, device: torch.device) -> tuple[bool, list[str]]:
    """Sets it in all the models, the first of which is the policy. Returns whether they take trees, and notices."""
    policy, notices = policies[0], []
    with _narrow_window(policy):
        expected = _flat_logprobs(policy)
        if config.packing != "tree":
            return False, []
        stock, sparse = policy.attention, OWN_ATTENTION if device.type == "cpu" else FLEX_ATTENTION
        why_dense = _why_not(policy, sparse, expected)
        if config.sequence_parallel > 1:
            policy.sequence_group = sequence_group(config.sequence_parallel)
            if reason := why_dense or _why_not(policy, sparse, expected):
                raise InputError(f"learner.sequence_parallel: this model cannot be split, since {reason}. Set it to 1.")
        if why_dense and (why_flat := _why_not(policy, stock, expected)):
            return False, [f"The learner packs flat rows, not prefix trees, for this model: {why_flat}."]
    if why_dense and device.type == "cuda":
        notices.append(f"Trees get dense masks, whose memory grows with the square of a pack, since {why_dense}.")
    for other in policies[1:]:
        other.use_attention(policy.attention)
        other.sequence_group = policy.sequence_group
    return True, notices


def _samples(policy: Policy) -> list[Sample]:
    """Two replies to one prompt, in tree order. They end alike, so a model that sees the first would copy from it."""
    ids = np.arange(13, dtype=np.int32) + min(ORDINARY_ID, policy.config.vocab_size - 13)
    replies = (np.concatenate([ids[[first]], ids[6:]]) for first in (4, 5))
    return [Sample("", Call(ids[:4], reply, np.zeros(8, np.float32), 1.0, 0, "stop"), 0, 0) for reply in replies]


def _flat_logprobs(policy: Policy) -> Tensor:
    """Refuses a model that does something to its logits that `Policy.logits` does not."""
    rows = flat_pack([[sample] for sample in _samples(policy)])
    own = policy(rows)
    if _gap(own.logprobs, policy(rows, stock_head=True).logprobs) > _tolerance(own.hidden.dtype):
        raise InputError(
            f"model.name: the learner cannot reproduce the output layer of {type(policy.model).__name__}, or its "
            "weights are not finite. Choose another model."
        )
    return own.logprobs


def _why_not(policy: Policy, attention: str, expected: Tensor) -> str | None:
    """Tries a tree with this attention. Returns why that does not give the model's logprobs, or None."""
    try:
        attention_windows(policy.config)
        if attention == FLEX_ATTENTION and not supports_flex_attention(policy.model):
            return "it does not support FlexAttention"
        policy.use_attention(attention)
        scores = policy(tree_pack(_samples(policy)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each architecture objects in its own way
        if isinstance(policy, FSDPModule):
            policy.reset_iter_state()
        return str(error) if isinstance(error, NotImplementedError) else f"it rejects a tree's mask ({error!r:.200})"
    gap = _gap(scores.logprobs, expected)
    return None if gap < _tolerance(scores.hidden.dtype) else f"a tree changes its logprobs by {gap:.2g}"


def _gap(first: Tensor, second: Tensor) -> float:
    """The largest of all ranks, which must come to the same choice. Rounding alone can throw a token or two far off."""
    gaps = (first - second).abs().nan_to_num(torch.inf, torch.inf).sort().values.cpu()
    gap = gaps[:-2].mean() if gaps.isfinite().all() else gaps[-1]
    dist.all_reduce(gap, dist.ReduceOp.MAX)
    return float(gap)


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 0.2  # in bf16, two right answers of a real model differ by 0.07


@contextmanager
def _narrow_window(policy: Policy) -> Iterator[None]:
    if not (window := getattr(policy.config, "sliding_window", None)):
        yield
        return
    policy.config.sliding_window = min(window, _WINDOW)
    try:
        yield
    finally:
        policy.config.sliding_window = window
