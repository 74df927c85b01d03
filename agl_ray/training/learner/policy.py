"""A language model as a function from a pack to logprobs."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from agl_ray.model.attention import OWN_ATTENTION, attention_in_use, own_attention, set_text_attention
from agl_ray.model.vision import Vision
from agl_ray.training.learner.pack_images import PackImages
from agl_ray.training.learner.sequence_parallel import SequenceGroup
from agl_ray.training.learner.token_scores import TokenScores
from agl_ray.training.learner.tree_attention import FlexTreeAttention, Tree, TreeAttention, dense_masks
from agl_ray.training.rl.packs import Indices, Pack, pad_tree
from agl_ray.types import InputError

LOGITS_PER_CHUNK = 2**26
FLEX_ATTENTION = "flex_attention"
_FLEX_BLOCK = 128


class Scores(NamedTuple):
    """What the model computes for each trained token of a pack."""

    logprobs: Tensor  # [targets], in fp32
    entropies: Tensor
    hidden: Tensor  # [targets, width of the model]; what the head read


class Policy(nn.Module):
    """Wraps a model as the root FSDP module. The head runs inside `forward`, while a tied embedding is gathered."""

    def __init__(self, model: Any, vision: Vision | None = None) -> None:
        super().__init__()
        self.model = model.eval()  # no dropout: the learner must reproduce the sampler
        self.config, self.images = model.config.get_text_config(), PackImages(model, vision) if vision else None
        times, over = (getattr(self.config, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        self._scale, self._cap = times / over, getattr(self.config, "final_logit_softcapping", None)
        self.alters_logits = self._scale != 1 or bool(self._cap)
        self.blocks = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]
        self.recomputed_blocks = 0  # this many blocks, from the first, keep no activations; if any, nor does the head
        self.offloads_activations = False  # whether those blocks keep their input in host memory
        self.attention = attention_in_use(self.config)
        self.sequence_group: SequenceGroup | None = None  # the ranks that each compute a part of every pack
        # transformers' own checkpointing needs training mode, and so brings dropout.
        for index, block in enumerate(self.blocks):
            block.forward = functools.partial(self._run_block, index, block.forward)

    @property
    def has_dense_masks(self) -> bool:
        return self.attention not in (OWN_ATTENTION, FLEX_ATTENTION)

    def use_attention(self, name: str) -> None:
        """Ours and FlexAttention take only trees."""
        self.attention = name
        set_text_attention(self.model, name if self.has_dense_masks else OWN_ATTENTION)

    def _run_block(
        self, index: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if index >= self.recomputed_blocks or not torch.is_grad_enabled():
            return forward(hidden_states, *args, **kwargs)
        with save_on_cpu(pin_memory=hidden_states.is_cuda) if self.offloads_activations else nullcontext():
            return checkpoint(lambda kept: forward(kept, *args, **kwargs), hidden_states, use_reentrant=False)

    def forward(
        self, pack: Pack, masks: Tensor | None = None, only_hidden: bool = False, stock_head: bool = False
    ) -> Scores:
        """Scores each of the pack's targets, among the tokens that the grammar's `masks` allow.

        With `stock_head`, flat rows are scored by transformers' own forward pass, to check ours against.
        """
        device, targets = self.model.get_input_embeddings().weight.device, pack.targets
        sources, ids, temperatures = (
            torch.from_numpy(array).to(device) for array in (targets.sources, targets.ids, targets.temperatures)
        )
        if stock_head:
            logits = self.model(input_ids=torch.from_numpy(pack.tokens).to(device), use_cache=False).logits
            logits = self._without_placeholders(logits.flatten(0, 1)[sources])
            logprobs, entropies = TokenScores.apply(logits, ids[:, None], temperatures[:, None], masks)
            return Scores(logprobs, entropies, logits.new_empty(0))
        hidden = self._hidden_states(pack)
        if self.sequence_group is None:
            return self._score_targets(hidden[sources], ids, temperatures, masks, only_hidden)
        first = self.sequence_group.index * len(hidden)
        own = (sources >= first) & (sources < first + len(hidden))
        own_masks = None if masks is None else masks[own]
        scores = self._score_targets(hidden[sources[own] - first], ids[own], temperatures[own], own_masks, only_hidden)
        return Scores(*(self.sequence_group.join(each, own) for each in scores))

    def _score_targets(
        self, hidden: Tensor, ids: Tensor, temperatures: Tensor, masks: Tensor | None, only_hidden: bool
    ) -> Scores:
        if only_hidden:
            return Scores(hidden.new_zeros(len(hidden)), hidden.new_zeros(len(hidden)), hidden)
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
        return self._without_placeholders(logits)

    def _without_placeholders(self, logits: Tensor) -> Tensor:
        return self.images.vision.forbid_placeholders(logits) if self.images else logits

    def _score(self, hidden: Tensor, ids: Tensor, temperatures: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        return TokenScores.apply(self.logits(hidden), ids[:, None], temperatures[:, None], masks)

    def _hidden_states(self, pack: Pack) -> Tensor:
        """The last layer's output for each of this rank's nodes: [nodes, width of the model]."""
        embedding, group = self.model.get_input_embeddings().weight, self.sequence_group
        own_part = group.own_part if group else lambda whole: whole
        inputs: dict[str, Any] = {}
        if pack.subtree_end is not None:
            pack = pad_tree(pack, math.lcm(self._size_step(len(pack.subtree_end)), group.size if group else 1))
            assert pack.subtree_end is not None
            tree = self._tree(pack.tokens[0], pack.subtree_end, pack.positions[0])
            inputs = self._attention_inputs(tree, embedding.dtype) | {"position_ids": own_part(tree.depths[None])}
        elif self.images and self.images.vision.lookahead(pack.tokens.ravel()) is not None:
            inputs["attention_mask"] = self._masks_of_rows(pack, embedding.dtype)
        if self.images:
            inputs |= self.images.decoder_inputs(pack, own_part)
            return self.model.get_decoder()(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        if pack.tokens.min() < 0:
            raise InputError(f"A prompt has an image, and {type(self.model).__name__} reads only text.")
        inputs["input_ids"] = own_part(torch.from_numpy(pack.tokens).to(embedding.device))
        return self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)

    def _tree(self, tokens: Indices, subtree_end: Indices, depths: Indices) -> Tree:
        lookahead = self.images.vision.lookahead(tokens) if self.images else None
        arrays = subtree_end, depths, np.arange(len(tokens)) + (0 if lookahead is None else lookahead)
        return Tree(*(torch.tensor(each, device=self.model.get_input_embeddings().weight.device) for each in arrays))

    def _masks_of_rows(self, pack: Pack, dtype: torch.dtype) -> Any:
        """For flat rows in which an image's tokens see each other. A row is a tree without forks."""
        ends = np.full_like(pack.positions[0], pack.tokens.shape[1])
        rows = [dense_masks(self.config, self._tree(row, ends, pack.positions[0]), dtype) for row in pack.tokens]
        if isinstance(rows[0], dict):
            return {kind: torch.cat([masks[kind] for masks in rows]) for kind in rows[0]}
        return torch.cat(rows)

    def _size_step(self, size: int) -> int:
        """FlexAttention may be compiled for each size that it meets, so it gets few. That wastes at most a quarter."""
        return max(_FLEX_BLOCK, 1 << max(size.bit_length() - 3, 0)) if self.attention == FLEX_ATTENTION else 1

    def _attention_inputs(self, tree: Tree, dtype: torch.dtype) -> dict[str, Any]:
        if self.has_dense_masks:
            return {"attention_mask": dense_masks(self.config, tree, dtype)}
        kernel: Callable[..., Tensor]
        if self.attention == FLEX_ATTENTION:
            kernel = FlexTreeAttention(self.config, tree)
        elif self.sequence_group:
            kernel = functools.partial(_own_kernel, TreeAttention(self.config, tree))
        else:
            return {"agl_attend": TreeAttention(self.config, tree)}
        return {"agl_kernel": functools.partial(self.sequence_group.attend, kernel) if self.sequence_group else kernel}


def _own_kernel(
    attend: TreeAttention, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    return own_attention(module, query, key, value, None, agl_attend=attend, **options)[0]
