"""A language model as a function from a pack to the logprobs of its trained tokens."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl_ray.model.attention import OWN_ATTENTION, attention_in_use
from agl_ray.training.learner.token_scores import token_scores
from agl_ray.training.learner.tree_attention import TreeAttention, tree_masks
from agl_ray.training.rl.packs import Pack

LOGITS_PER_CHUNK = 2**26
_FLEX_BLOCK = 128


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
        return token_scores(self.logits(hidden), ids, temperatures, masks)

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
