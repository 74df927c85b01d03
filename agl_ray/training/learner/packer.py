"""Lays samples out in packs, shares them among the ranks, and scores them where no gradient is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from agl_ray.model.chat.grammar import Grammars
from agl_ray.training.learner.costs import Costs
from agl_ray.training.learner.meter import Meter
from agl_ray.training.learner.policy import Policy
from agl_ray.training.rl.packs import Pack
from agl_ray.training.rl.planning import PackPlan
from agl_ray.training.rl.samples import Floats, Sample


@dataclass
class Packer:
    """For one model. Every rank gets the same calls, in the same order."""

    model: Policy
    takes_trees: bool
    costs: Costs
    meter: Meter
    grammars: Grammars
    sampled_vocab_size: int
    device: torch.device
    # Ranks that split their packs work as one team. Without sequence parallelism, each rank is a team.
    team: int
    leads_team: bool
    done: int = 0  # packs so far, as a sign of life

    def plan(self, samples: Sequence[Sample]) -> list[list[PackPlan]]:
        """The packs of each team. Rank 0 plans them for all."""
        plans: list[list[list[PackPlan]]] = [[]]
        with self.meter.timing("packing"):
            self.costs.refuse_if_too_long(max((sample.length for sample in samples), default=0))
            if dist.get_rank() == 0:
                dense = self.takes_trees and self.model.has_dense_masks
                plans = [self.costs.plan(samples, self.takes_trees, dense=dense)]
            dist.broadcast_object_list(plans, 0)
        return plans[0]

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], score: Callable[[Pack], list[Tensor]]) -> list[list[Floats]]:
        """Runs `score` over the samples, and splits each tensor that it returns by sample. Every rank gets them all."""
        ends = np.cumsum([len(sample.call.output_ids) for sample in samples])
        columns = dict(zip(samples, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        table = None
        for pack in (plan.build(samples) for plan in self.plan(samples)[self.team]):
            with self.meter.timing("forward_backward"):
                figures = torch.stack(score(pack)).float().cpu()
            self.done += 1
            table = torch.zeros(len(figures), ends[-1]) if table is None else table
            if pack.nodes and self.leads_team:
                table[:, np.concatenate([columns[sample] for sample in pack.targets.samples])] = figures
        assert table is not None
        dist.all_reduce(table)
        return [np.split(row, ends[:-1]) for row in table.numpy()]

    def logprobs(self, samples: Sequence[Sample]) -> list[Floats]:
        return self.score(samples, lambda pack: [self.model(pack, self.masks(pack)).logprobs])[0]

    def masks(self, pack: Pack) -> Tensor | None:
        """The tokens that the sampler was allowed at each target, or None if no call had a grammar."""
        calls = [sample.call for sample in pack.targets.samples]
        if not any(call.grammar for call in calls):
            return None
        width = math.ceil(self.sampled_vocab_size / 8)
        rows = [
            self.grammars.masks(call.grammar, call.output_ids)[:, :width]
            if call.grammar
            else np.full((len(call.output_ids), width), 255, np.uint8)
            for call in calls
        ]
        further = math.ceil(self.model.config.vocab_size / 8) - width  # a teacher's, which nothing allows
        return torch.from_numpy(np.pad(np.concatenate(rows), ((0, 0), (0, further)))).to(self.device)
