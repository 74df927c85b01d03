"""Checks at start-up, on a small case, that the learner computes what the model itself computes."""

import numpy as np
import torch

from agl_ray.model.attention import OWN_ATTENTION, attention_windows, supports_flex_attention
from agl_ray.training.learner.policy import Policy
from agl_ray.training.rl.packs import Sample, flat_pack, tree_pack
from agl_ray.types import InputError
from agl_ray.types.calls import Call


def _samples() -> list[Sample]:
    """Two replies to one prompt, already in tree order."""
    prompt = np.arange(5, 9, dtype=np.int32)
    replies = [np.arange(start, start + 8, dtype=np.int32) for start in (10, 20)]
    return [Sample("", Call(prompt, ids, np.zeros(8, np.float32), 1.0, 0, "stop"), 0, 0) for ids in replies]


@torch.no_grad()
def check_head(policy: Policy) -> None:
    """Refuses a model that does something to its logits that `Policy.logits` does not."""
    ids = torch.from_numpy(_samples()[0].inputs).long()[None]
    hidden = []
    hook = policy.model.base_model.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
    with hook:
        expected = policy.model(input_ids=ids, use_cache=False).logits.float()
    tolerance = 1e-4 if policy.model.dtype == torch.float32 else 0.02
    if not hidden or not (policy.logits(hidden[0]) - expected).abs().max() <= tolerance * expected.abs().max():
        raise InputError(
            f"model.name: the learner cannot reproduce the output layer of {type(policy.model).__name__}, or its "
            "weights are not finite. Choose another model."
        )


@torch.no_grad()
def why_no_trees(policy: Policy, attention: str | None = None) -> str | None:
    """Why this model cannot be trained on prefix trees, or None if it can. `attention`, if given, is set first."""
    samples = _samples()
    flat = policy(flat_pack([[sample] for sample in samples])).logprobs
    try:
        attention_windows(policy.config)
        if attention:
            policy.model.set_attn_implementation(attention)
        tree = policy(tree_pack(samples)).logprobs
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # each architecture objects in its own way
        return f"it does not accept a tree's mask ({error!r:.200})"
    gap = float((tree - flat).abs().mean())
    tolerance = 1e-4 if policy.model.dtype == torch.float32 else 0.1
    return None if gap < tolerance else f"a tree changes its logprobs by {gap:.2g}"


def skip_empty_blocks(policy: Policy, device: torch.device) -> None:
    """Switches to an attention that skips masked blocks, if the model can. If not, a tree gets a dense mask."""
    original = policy.attention
    if device.type == "cpu":
        if why_no_trees(policy, OWN_ATTENTION):
            policy.model.set_attn_implementation(original)
    elif supports_flex_attention(policy.model):
        policy.model.set_attn_implementation("flex_attention")
