"""The memory, disk and traffic of a run, in bytes."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from agl_ray.config import Config
from agl_ray.model import adapters
from agl_ray.model.attention import layer_kinds
from agl_ray.model.loading import meta_model, read_config
from agl_ray.training.learner.costs import Costs
from agl_ray.training.learner.footprint import Footprint
from agl_ray.training.learner.network import FROZEN_ROLES, empty_policy, folder_of
from agl_ray.training.learner.policy import Policy
from agl_ray.training.rl.objective import Role
from agl_ray.training.rl.planning import PackPlan
from agl_ray.training.sizing import ASSUMED_TOKENS


@dataclass(frozen=True)
class Needs:
    """What a run needs with one layout."""

    tokens: int  # of the longest call
    rank_weights: float  # with their gradient and the optimiser's state, and those that a pass gathers
    rank_least: float  # on its device, with the longest call alone in a pack
    rank_peak: float  # with the packs that it would choose
    rank_host: float
    replica_weights: float  # on each of its GPUs
    replica_least: float  # with the KV cache of the longest call
    replica_host: float
    checkpoint: float
    disk: float  # at the most checkpoints that there ever are
    sent_to_replica: float  # in a step
    sent_among_ranks: float  # by each, for a pack


class Models:
    """A run's models, without weights. Their shapes do not depend on its layout."""

    def __init__(self, folder: Path, config: Config, roles: list[Role], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.policies = [self._policy(folder, config, role) for role in roles]
        self.config = self.policies[0].config
        named = dict(self.policies[0].named_parameters())
        self.parameters = sum(each.numel() for name, each in named.items() if not adapters.is_adapter(name))
        self._adapter = sum(each.numel() for name, each in named.items() if adapters.is_adapter(name))
        every = [each for policy in self.policies for each in policy.parameters()]
        self._all = sum(each.numel() for each in every)
        self._trained = sum(each.numel() for each in every if each.requires_grad)

    @staticmethod
    def _policy(folder: Path, config: Config, role: Role) -> Policy:
        folder = folder_of(config, role, weights=False) if role == "teacher" else folder
        policy, settings = empty_policy(meta_model(read_config(folder)), role, config, folder), config.model
        if settings.lora_rank and role not in FROZEN_ROLES:
            described = adapters.adapter_settings(policy.model, settings.name, settings.lora_rank, settings.lora_alpha)
            with torch.device("meta"):
                adapters.add_adapters(policy.model, described)
        return policy

    @functools.cached_property
    def heads(self) -> int:
        return getattr(self.config, "num_attention_heads", 1)

    @property
    def takes_trees(self) -> bool:
        return set(layer_kinds(self.config)) <= {"full_attention", "sliding_attention"}

    def needs(self, config: Config, device: str, memory: float, shares: bool) -> Needs:
        learner, sampler, size = config.learner, config.sampler, self._dtype.itemsize
        limit = getattr(self.config, "max_position_embeddings", None) or ASSUMED_TOKENS
        tokens = sampler.max_context or min(limit, ASSUMED_TOKENS)
        footprint = Footprint(self.policies, learner, learner.ranks, self._dtype)
        costs, weights = (
            Costs(learner, footprint, learner.ranks, device, memory),
            footprint.resident + footprint.gathered,
        )

        def with_pack(count: int) -> float:
            recomputed = costs.recomputed_blocks(PackPlan([[0]], count, count, count, is_tree=True))
            return weights + footprint.activations(count, count, recomputed)

        largest = max(tokens, *costs.pack_sizes(tokens))
        least = weights + footprint.activations(tokens, tokens, footprint.layers)
        if learner.pack_tokens or learner.activation_checkpointing is False:  # the learner then has no choice
            least = with_pack(max(tokens, learner.pack_tokens or 0))
        # AdamW's moments, and the master weights in one piece or two. A separate critic's head is counted as trained.
        checkpoint = 12 * self._trained
        parked = (footprint.resident - footprint.gradients) * shares
        copied = 0 if device == "cpu" else checkpoint / learner.ranks / (3 if learner.offload_optimizer else 1)
        model = self.parameters * size * (1 + config.has_frozen_model) + self._adapter * size
        of_replica, others = model / sampler.tensor_parallel, (learner.ranks - 1) / learner.ranks
        # vLLM refuses to start without room for one call of the whole context.
        cached = tokens if sampler.engine == "torch" else sampler.max_context or limit
        return Needs(
            tokens=tokens,
            rank_weights=weights,
            rank_least=least,
            rank_peak=max(least, with_pack(largest)),
            rank_host=footprint.offloaded + copied + max(parked, footprint.offloaded_activations(largest)),
            replica_weights=of_replica,
            replica_least=of_replica + self._cache_bytes(cached, sampler.tensor_parallel),
            replica_host=of_replica * shares,  # they wait there during a step that will not replace them
            checkpoint=checkpoint,
            disk=checkpoint * most_checkpoints(config),
            sent_to_replica=4 * self._adapter or self.parameters * size,
            sent_among_ranks=others * (2 * self._all * size + 4 * self._trained),
        )

    def _cache_bytes(self, tokens: int, split: int) -> float:
        config = self.config
        kv_heads = getattr(config, "num_key_value_heads", None) or self.heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        seen = {"full_attention": tokens, "sliding_attention": min(tokens, getattr(config, "sliding_window", 0) or 0)}
        held = sum(seen.get(kind, 0) for kind in layer_kinds(config))
        return held * 2 * math.ceil(kv_heads / split) * dim * self._dtype.itemsize


def most_checkpoints(config: Config) -> int:
    """Those that are kept, the best, and the one being written."""
    train = config.train
    saves = sum(math.ceil(train.steps / every) if every else 1 for every in {train.save_every, train.val_every})
    return min(saves, train.steps, train.keep_checkpoints + 2)
