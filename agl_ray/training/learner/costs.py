"""Estimates a pack's memory and compute, to pick the pack size and activation checkpointing that suit the device."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from agl_ray.config.schema import LearnerConfig
from agl_ray.model.attention import attention_in_use
from agl_ray.model.loading import device_memory
from agl_ray.training.learner.network import Network
from agl_ray.training.learner.policy import LOGITS_PER_CHUNK
from agl_ray.training.rl.packs import Pack, Sample, plan_packs

_ACTIVATIONS_SHARE = {"cpu": 0.15, "cuda": 0.6}  # of what the weights leave; a CPU also holds the sampler and Ray
_LARGEST_PACK = {"cpu": 4096, "cuda": 32768}  # larger ones are no quicker
_PACK_COST = 256  # gathering weights and adding up gradients take about as long as this many tokens


class Costs:
    """The learner's cost model. `oom_retries` counts out-of-memory errors; each halves the memory for activations."""

    def __init__(
        self, config: LearnerConfig, networks: list[Network], dtype: torch.dtype, device: torch.device, oom_retries: int
    ) -> None:
        self._config, self._ranks, self._oom_retries = config, dist.get_world_size(), oom_retries
        self._may_recompute = config.activation_checkpointing is not False
        model = networks[0].module.config
        self._layers = max(1, len(networks[0].module.blocks))
        width = model.hidden_size
        inner = getattr(model, "moe_intermediate_size", None) or getattr(model, "intermediate_size", None)
        inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(model, "num_experts_per_tok", None) or 1)
        trained = sum(network.optimizer is not None for network in networks)
        # What the backward pass keeps: norms in fp32, attention's inputs and output, and the gated feed-forward.
        self._block_bytes = trained * (8 * width + (8 * width + 4 * inner) * dtype.itemsize)
        self._pair_bytes = 0
        if attention_in_use(model) == "eager":  # which keeps a score and a weight for each pair of tokens
            self._pair_bytes = trained * getattr(model, "num_attention_heads", 0) * (4 + 2 * dtype.itemsize)
        # Logits that are scaled or capped are kept in fp32, before and after.
        self._logit_bytes = 8 if networks[0].module.alters_logits else dtype.itemsize
        self._target_bytes = model.vocab_size * self._logit_bytes
        held = sum(network.bytes_held for network in networks) / self._ranks
        spare = torch.tensor(max(0.0, device_memory(device) - held) * _ACTIVATIONS_SHARE[device.type])
        dist.all_reduce(spare, dist.ReduceOp.MIN)  # every rank must arrive at the same plan
        self._budget = float(spare) / 2**oom_retries / (self._ranks if device.type == "cpu" else 1)
        self._largest = max(1, (config.pack_tokens or _LARGEST_PACK[device.type]) >> oom_retries)
        # The tokens that fit when every block is recomputed: each keeps its input, an eighth or less of the rest.
        self._most = max(1, int(self._budget / (self._block_bytes * (2 + self._layers / 8))))

    def plan(self, samples: Sequence[Sample], tree: bool, dense: bool) -> list[list[Pack]]:
        """Each rank's packs. Small ones repeat their prefix, large ones recompute. `dense` masks cost every pair."""
        longest = max((len(sample.inputs) for sample in samples), default=0)
        fitting = max(1, int(self._budget / (self._layers * self._block_bytes + self._target_bytes)))
        if self._config.pack_tokens:
            sizes = {self._largest}
        elif dense:
            sizes = {min(max(512, 2 * longest), self._largest, self._most if self._may_recompute else fitting)}
        elif not self._may_recompute:
            sizes = {min(fitting, self._largest)}
        else:
            least = min(fitting, self._largest)
            most = max(self._most, longest + (longest // 16 >> self._oom_retries))  # the longest must be held anyway
            sizes = {least, *(max(least, min(each * longest, most)) for each in (2, 4))}
        plans = [plan_packs(samples, tree=tree, pack_tokens=size, ranks=self._ranks) for size in sorted(sizes)]
        return min(plans, key=lambda plan: sum(map(self._cost, plan[0])))

    def recomputed_blocks(self, pack: Pack) -> int:
        """How many of the model's blocks must compute their activations again for the pack to fit."""
        if self._config.activation_checkpointing != "auto":
            return self._layers if self._config.activation_checkpointing else 0
        block = pack.tokens.size * (self._block_bytes + pack.tokens.shape[1] * self._pair_bytes)
        excess, logits = self._layers * block - self._budget, len(pack.targets.ids) * self._target_bytes
        if excess + logits <= 0:
            return 0
        excess += min(logits, LOGITS_PER_CHUNK * self._logit_bytes)  # only one chunk of them is then kept
        needed = max(1, math.ceil(excess / block))
        return needed if needed < 0.8 * self._layers else self._layers  # the last few would cost much and save little

    def _cost(self, pack: Pack) -> float:
        return _PACK_COST + pack.tokens.size * (1 + self.recomputed_blocks(pack) / self._layers / 3)
