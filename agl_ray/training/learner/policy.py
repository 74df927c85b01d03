"""A language model as a function from a pack to logprobs, and the checks that these are the model's own."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl_ray.model.attention import OWN_ATTENTION, attention_in_use, attention_windows, supports_flex_attention
from agl_ray.model.chat.grammar import mask_logits
from agl_ray.training.learner.tree_attention import TreeAttention, tree_masks
from agl_ray.training.rl.packs import Pack, Sample, flat_pack, tree_pack
from agl_ray.types import InputError
from agl_ray.types.calls import Call

LOGITS_PER_CHUNK = 2**26
_FLEX_BLOCK = 128
CPU_LOGITS_AT_ONCE = 2**19  # they stay in the processor's cache


class Scores(NamedTuple):
    """What the model computes for each trained token of a pack."""

    logprobs: Tensor  # [targets], in fp32
    entropies: Tensor
    hidden: Tensor  # [targets, width of the model]; what the head read


class Policy(nn.Module):
    """Wraps a model as the root FSDP module. The head runs inside `forward`, while a tied embedding is gathered."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()  # no dropout: the learner must reproduce the sampler
        self.config = model.config.get_text_config()
        times, over = (getattr(self.config, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        self._scale, self._cap = times / over, getattr(self.config, "final_logit_softcapping", None)
        self.alters_logits = self._scale != 1 or bool(self._cap)
        self.blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.recomputed_blocks = 0  # this many blocks, from the first, keep no activations; if any, nor does the head
        # transformers' own checkpointing needs training mode, and so brings dropout.
        for index, block in enumerate(self.blocks):
            block.forward = functools.partial(self._run_block, index, block.forward)

    @property
    def attention(self) -> str:
        return attention_in_use(self.config)

    @property
    def has_dense_masks(self) -> bool:
        return self.attention not in (OWN_ATTENTION, "flex_attention")

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index < self.recomputed_blocks and torch.is_grad_enabled():
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)

    def forward(self, pack: Pack, masks: Tensor | None = None, only_hidden: bool = False) -> Scores:
        """Scores each of the pack's targets, among the tokens that the grammar's `masks` allow."""
        hidden = self._hidden_states(pack)
        targets = pack.targets
        sources, ids, temperatures = (
            torch.from_numpy(array).to(hidden.device) for array in (targets.sources, targets.ids, targets.temperatures)
        )
        hidden = hidden[sources]
        if only_hidden:
            return Scores(hidden.new_empty(0), hidden.new_empty(0), hidden)
        # Only nodes that predict a trained token get logits.
        rows = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        parts = hidden.split(rows), ids.split(rows), temperatures.split(rows)
        chunks = list(zip(*parts, repeat(None) if masks is None else masks.split(rows), strict=False))
        score = self._score
        if self.recomputed_blocks:
            score = functools.partial(checkpoint, self._score, use_reentrant=False)
        scores = [*(score(*chunk) for chunk in chunks[:-1]), self._score(*chunks[-1])]
        logprobs, entropies = zip(*scores, strict=True)
        return Scores(torch.cat(logprobs), torch.cat(entropies), hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden)
        if self._scale != 1:
            logits = logits.float() * self._scale
        if self._cap:
            logits = (logits.float() / self._cap).tanh() * self._cap
        return logits

    def _score(self, hidden: Tensor, ids: Tensor, temperatures: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        return _TokenScores.apply(self.logits(hidden), ids[:, None], temperatures[:, None], masks)

    def _hidden_states(self, pack: Pack) -> Tensor:
        """The last layer's output for each node: [nodes, width of the model]."""
        embedding = self.model.get_input_embeddings().weight
        if self.attention == "flex_attention":
            pack = _pad_to_bucket(pack)
        inputs: dict[str, Any] = {"input_ids": torch.from_numpy(pack.tokens).to(embedding.device)}
        if pack.subtree_end is not None:
            inputs["position_ids"] = depths = torch.from_numpy(pack.positions).to(embedding.device)
            subtree_end = torch.from_numpy(pack.subtree_end).to(embedding.device)
            if self.attention == OWN_ATTENTION:
                inputs["agl_attend"] = TreeAttention(self.config, subtree_end, depths[0])
            else:
                inputs["attention_mask"] = tree_masks(self.config, subtree_end, depths[0], embedding.dtype)
        return self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)


def _pad_to_bucket(pack: Pack) -> Pack:
    """Pads a tree with lone nodes to one of a few sizes, since FlexAttention is compiled for each size it meets."""
    if pack.subtree_end is None:
        return pack
    size = len(pack.subtree_end)
    step = max(_FLEX_BLOCK, 1 << max(size.bit_length() - 3, 0))  # wastes at most a quarter
    padding = -size % step
    return replace(
        pack,
        tokens=np.pad(pack.tokens, ((0, 0), (0, padding))),
        positions=np.pad(pack.positions, ((0, 0), (0, padding))),
        subtree_end=np.concatenate([pack.subtree_end, np.arange(size, size + padding) + 1]),
    )


def _distributions(logits: Tensor, temperatures: Tensor, masks: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    count = max(1, len(logits) if logits.is_cuda else CPU_LOGITS_AT_ONCE // logits.shape[1])
    for rows in (slice(first, first + count) for first in range(0, len(logits), count)):
        scaled = logits[rows].to(torch.float32, copy=True).div_(temperatures[rows])
        yield rows, (scaled if masks is None else mask_logits(scaled, masks[rows])).log_softmax(-1)


class _TokenScores(torch.autograd.Function):
    """Each sampled token's logprob and entropy, computed without keeping an fp32 copy of the logits."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, ids: Tensor, temperatures: Tensor, masks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        chosen, entropies = (logits.new_empty(len(ids), dtype=torch.float32) for _ in range(2))
        for rows, logprobs in _distributions(logits, temperatures, masks):
            chosen[rows] = logprobs.gather(1, ids[rows])[:, 0]
            entropies[rows] = -logprobs.exp().mul_(logprobs).sum(-1)
        context.save_for_backward(logits, ids, temperatures, masks, entropies)
        context.set_materialize_grads(False)
        return chosen, entropies

    @staticmethod
    def backward(
        context: Any, of_chosen: Tensor | None, of_entropies: Tensor | None
    ) -> tuple[Tensor, None, None, None]:
        """With p the distribution, a logprob's gradient is onehot - p, and the entropy's is -p (log p + entropy)."""
        logits, ids, temperatures, masks, entropies = context.saved_tensors
        of_chosen = (torch.zeros_like(entropies) if of_chosen is None else of_chosen)[:, None] / temperatures
        gradient = torch.empty_like(logits)
        for rows, logprobs in _distributions(logits, temperatures, masks):
            factor = of_chosen[rows]
            if of_entropies is not None:
                factor = factor + (logprobs + entropies[rows, None]) * (of_entropies[rows, None] / temperatures[rows])
            gradient[rows] = logprobs.exp_().mul_(-factor).scatter_add_(1, ids[rows], of_chosen[rows])
        return gradient, None, None, None


def _check_samples() -> list[Sample]:
    """Two replies to one prompt, already in tree order."""
    prompt = np.arange(5, 9, dtype=np.int32)
    replies = [np.arange(start, start + 8, dtype=np.int32) for start in (10, 20)]
    return [Sample("", Call(prompt, ids, np.zeros(8, np.float32), 1.0, 0, "stop"), 0, 0) for ids in replies]


@torch.no_grad()
def check_head(policy: Policy) -> None:
    """Refuses a model that does something to its logits that `Policy.logits` does not."""
    ids = torch.from_numpy(_check_samples()[0].inputs).long()[None]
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
    samples = _check_samples()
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
