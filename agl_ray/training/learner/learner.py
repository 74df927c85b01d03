"""One rank of the learner. Every rank gets the same calls, with the same arguments, in the same order."""

from __future__ import annotations

import gc
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoTokenizer

from agl_ray.model import broadcast
from agl_ray.model.chat.grammar import Grammars
from agl_ray.model.cpu.library import kernel_notices
from agl_ray.model.files import model_folder
from agl_ray.model.loading import pick_device
from agl_ray.model.tensor_files import OpenFile, open_local
from agl_ray.training.learner.checkpoint import Saved, nested
from agl_ray.training.learner.costs import costs_on_all_ranks
from agl_ray.training.learner.meter import Meter, useful_flops
from agl_ray.training.learner.network import Critic, Network
from agl_ray.training.learner.packer import Packer
from agl_ray.training.learner.self_check import choose_attention
from agl_ray.training.learner.sharding import Rank, join_ranks
from agl_ray.training.learner.teacher import teachers_logprobs
from agl_ray.training.rl.advantages import with_advantages
from agl_ray.training.rl.objective import Objective, Tokens, compute_loss
from agl_ray.training.rl.packs import Pack
from agl_ray.training.rl.planning import PackPlan
from agl_ray.training.rl.samples import Sample, samples_of
from agl_ray.training.rl.schedule import learning_rate
from agl_ray.training.rl.teaching import taught
from agl_ray.training.rl.updates import Update, combine_metrics
from agl_ray.types.calls import Channel
from agl_ray.types.training import Metrics, Trajectory

if TYPE_CHECKING:  # the learner runs without pydantic
    from agl_ray.config import Config

_PackTotals = tuple[Metrics, dict[str, tuple[float, int]]]  # its losses, and the sum and count of each metric


class Learner:
    """Holds one rank's shard of the policy, the reference and the critic, and updates them from trajectories."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        rank: Rank,
        checkpoint: Path | None = None,
        oom_retries: int = 0,
        open_file: OpenFile = open_local,
    ) -> None:
        """`oom_retries` is how often the run's learner has run out of memory. `open_file` reads the checkpoint."""
        self._config, self._objective, self._rank = config, objective, rank
        self._device, self._base = pick_device(), model_folder(config.model.name)
        self.version = 0  # tokens from older weights get importance weights, and do not count in the logprob gap
        self._writing: list[Future[None]] = []
        join_ranks(rank, self._device)
        saved = Saved(checkpoint, open_file) if checkpoint else None
        self.actor = Network(config, "policy", saved)
        self.policy = self.actor.module
        self._reference = Network(config, "reference") if "reference" in objective.roles(config) else None
        self.critic = None
        if objective.critic:
            width = self.policy.model.get_output_embeddings().in_features
            self.critic = Critic(config, width, saved.within("critic") if saved else None)
        networks = self.actor, self._reference, self.critic.network if self.critic else None
        self._networks = [network for network in networks if network]
        takes_trees, notices = choose_attention([each.module for each in self._networks], config.learner, self._device)
        self.notices = [*kernel_notices(self._device), *notices, *(self.actor.lora.notices if self.actor.lora else ())]
        for network in self._networks if not config.images.train_tower else ():
            if network.module.images and self.policy.images:  # they all have the starting model's tower
                network.module.images.frozen_features = self.policy.images.frozen_features
        teacher, teacher_takes_trees = self.policy, takes_trees
        if "teacher" in objective.roles(config):  # it may be of another architecture
            self._networks.append(Network(config, "teacher"))
            teacher = self._networks[-1].module
            teacher_takes_trees, notices = choose_attention([teacher], config.learner, self._device)
            self.notices += [f"For the teacher: {notice}" for notice in notices]
        self._costs = costs_on_all_ranks(config.learner, self._networks, self._device, oom_retries)
        self._meter = Meter(self._device, self.actor.dtype, rank.count)
        team, place_in_team = divmod(rank.index, config.learner.sequence_parallel)
        self._packer = Packer(
            model=self.policy,
            takes_trees=takes_trees,
            costs=self._costs,
            meter=self._meter,
            grammars=Grammars(self._base),
            sampled_vocab_size=self.policy.config.vocab_size,
            device=self._device,
            team=team,
            leads_team=place_in_team == 0,
        )
        self._teachers_packer = replace(self._packer, model=teacher, takes_trees=teacher_takes_trees)

    @property
    def packs_done(self) -> int:
        return self._packer.done + self._teachers_packer.done

    def learn(self, trajectories: Mapping[str, Trajectory], updates: Sequence[Update]) -> Metrics:
        """A step: one optimiser update for each of `updates`, all measured against the weights before the first."""
        # Seeded for each step, so that a replayed step draws the same numbers and a checkpoint needs no random state.
        torch.manual_seed(int(np.random.SeedSequence([self._config.run.seed, self.version]).generate_state(1)[0]))
        self._meter.reset()
        batches, metrics = self.prepare(trajectories, updates)
        metrics["train/lr"] = learning_rate(self._config.train, self.version + 1)
        self.actor.set_learning_rate(metrics["train/lr"])
        metrics |= combine_metrics([self._update(batch) for batch in batches])
        return metrics | self._meter.metrics() | self._forget_images(trajectories)

    def prepare(
        self, trajectories: Mapping[str, Trajectory], updates: Sequence[Update]
    ) -> tuple[list[list[Sample]], Metrics]:
        """The samples of each update, with whatever must be computed before the weights move."""
        algorithm, metrics = self._config.algorithm, Metrics()
        batches = {id(update): samples_of(trajectories, update) for update in updates}  # epochs repeat an update
        if self.critic and (every := [sample for batch in batches.values() for sample in batch]):
            values, penalties = self._packer.score(every, self._values_and_penalties)
            estimated, metrics = with_advantages(every, values, penalties, algorithm.gamma, algorithm.lam)
            if algorithm.kl_in_reward and algorithm.kl_coef:
                metrics["policy/kl"] = float(np.concatenate(penalties).mean()) / algorithm.kl_coef
            batches = _with_replacements(batches, dict(zip(every, estimated, strict=True)))
        if (teacher := self._objective.teacher) and (every := [each for batch in batches.values() for each in batch]):
            distinct = {id(update): update for update in updates}.values()
            teachers = teachers_logprobs(teacher, self._teachers_packer, trajectories, distinct)
            changed, of_teacher = taught(every, teachers, teacher.coef)
            batches, metrics = _with_replacements(batches, dict(zip(every, changed, strict=True))), metrics | of_teacher

        def own_baseline(sample: Sample) -> np.ndarray:
            """The tokens that need a pass for it. With only one update, `_forward` gets those of stale ones free."""
            is_fresh, is_stale = self._ages(sample.call.versions, np.bool_(sample.call.off_policy))
            needed = (is_fresh & self._objective.policy.needs_own_logprobs) | (is_stale & (len(updates) > 1))
            return needed | is_stale if needed.any() else needed

        for batch in list(batches.values()):
            if wanted := [sample for sample in self._worth_computing(batch) if own_baseline(sample).any()]:
                rescored = {
                    sample: replace(sample, old_logprobs=np.where(own_baseline(sample), own, sample.call.logprobs))
                    for sample, own in zip(wanted, self._packer.logprobs(wanted), strict=True)
                }
                batches = _with_replacements(batches, rescored)
        return [batches[id(update)] for update in updates], metrics

    def backward(self, every: Sequence[Sample]) -> Metrics:
        """Leaves the gradient of an update's loss in the parameters."""
        samples = self._worth_computing(every)
        flat = sum(sample.length for sample in samples)
        metrics: Metrics = {"tokens/flat": flat, "tokens/skipped": sum(sample.length for sample in every) - flat}
        # With nothing to learn from, one call is still scored, so that stale weights would show in the gap.
        if not samples:
            return metrics | self._run_packs(_newest_sample(every), learn=False) | {"tokens/computed": 0}
        altered = any(sample.call.temperature != 1 or sample.call.grammar for sample in samples)
        if self._objective.imitates and altered:
            # The loss ignores temperature and grammar, but the logprob gap must be measured with them.
            gap = self._run_packs(_newest_sample(samples), learn=False).get("policy/logprob_gap", math.nan)
            plain = [replace(sample, call=replace(sample.call, temperature=1.0, grammar=None)) for sample in samples]
            return metrics | self._run_packs(plain, learn=True) | {"policy/logprob_gap": gap}
        return metrics | self._run_packs(samples, learn=True)

    def export(self, folder: Path, as_stored: bool = False) -> None:
        """Writes the policy for the sampler: with LoRA its adapter, and else the model in its precision."""
        self.actor.policy_snapshot(as_stored)(folder)

    def stream(self, channel: Channel, listener: int | None, as_stored: bool) -> str | None:
        """Sends the policy to the replicas. Returns what went wrong, since a lost replica is no fault of the ranks."""
        buckets, failure = self.actor.buckets(as_stored), None
        if self._rank.index < channel.senders:
            try:
                broadcast.send(buckets, channel, self._rank.index, listener, self._device)
            except broadcast.LostMemberError as error:
                failure = str(error)
        deque(buckets, maxlen=0)  # every rank takes part in gathering each
        return failure

    def start_saving(self, destination: AbstractContextManager[Path]) -> Future[None]:
        """Writes a checkpoint on a thread. Only the next update waits for that, since it changes what is written."""
        parts = {".": self.actor.snapshot()} | ({"critic": self.critic.snapshot()} if self.critic else {})

        def write() -> None:
            with destination as folder:
                nested(parts)(folder)
                parts.clear()
                if self._rank.index == 0 and not self.actor.lora:
                    AutoTokenizer.from_pretrained(self._base).save_pretrained(folder / "model")

        thread = ThreadPoolExecutor(1, "agl-checkpoint")
        self._writing = [thread.submit(write)]
        thread.shutdown(wait=False)
        return self._writing[0]

    def save(self, folder: Path) -> None:
        self.start_saving(nullcontext(folder)).result()

    def offload(self) -> None:
        """Leaves the GPU to the sampler."""
        for network in self._networks:
            network.move(torch.device("cpu"))
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def onload(self) -> None:
        for network in self._networks:
            network.move(self._device)

    def _forget_images(self, trajectories: Mapping[str, Trajectory]) -> Metrics:
        """Frees the step's features, and counts its images."""
        if not (distinct := {image_id for each in trajectories.values() for image_id in each.images}):
            return {}
        encoded = torch.zeros((), dtype=torch.long)
        for images in filter(None, (network.module.images for network in self._networks)):
            encoded += images.forget()
        dist.all_reduce(encoded)
        return {"images/distinct": len(distinct), "images/encoded": int(encoded)}

    @property
    def _warming_up(self) -> bool:
        return bool(self.critic) and self.version < self._config.critic.warmup_steps

    def _ages(self, versions: np.ndarray, off_policy: np.ndarray | np.bool_) -> tuple[np.ndarray, np.ndarray]:
        """Which tokens are fresh, and which need importance weights. Imitation needs none, and nor does an off-policy
        call, which has its own ratio.
        """
        is_old = versions < self.version
        return ~is_old & ~off_policy, is_old & ~off_policy & (not self._objective.imitates)

    def _worth_computing(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if self._objective.computes_every_rollout or sample.advantage]

    def _update(self, samples: Sequence[Sample]) -> Metrics:
        """One optimiser update. `train/updated` is 0 if the policy had no gradient, or no finite one."""
        metrics, norms = self.backward(samples), {}
        with self._meter.timing("optimizer"):
            wait(self._writing if metrics["tokens/computed"] else [])
            if metrics["tokens/computed"] and not self._warming_up:
                before = self.actor.some_weights()
                norms["train/grad_norm"] = self.actor.update()
                if math.isfinite(norms["train/grad_norm"]):
                    changed = self.actor.some_weights() != before
                    metrics["train/weights_changed"] = float(changed.float().mean())
            if metrics["tokens/computed"] and self.critic:
                norms["critic/grad_norm"] = self.critic.update()
        metrics |= norms | {"train/updated": int(math.isfinite(norms.get("train/grad_norm", math.nan)))}
        if not all(map(math.isfinite, norms.values())):
            metrics["train/nonfinite_gradient"] = 1
        if self._warming_up:
            metrics["critic/warming_up"] = 1
        return {key: value for key, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN

    def _run_packs(self, samples: Sequence[Sample], *, learn: bool) -> Metrics:
        """Runs this rank's packs. The metrics are those of all ranks."""
        plans = self._packer.plan(samples)
        with torch.set_grad_enabled(learn), self._meter.timing("forward_backward"):
            totals = [self._run_pack(plan, samples) for plan in plans[self._packer.team]]
            losses, metrics = _totals_over_ranks(totals if self._packer.leads_team else [])
        if not any(sample.call.off_policy for sample in samples):
            metrics.pop("policy/masked_fraction", None)
        if not any(self._ages(np.array(each.call.version), np.bool_(each.call.off_policy))[1] for each in samples):
            metrics.pop("policy/capped_fraction", None)
        if not learn:
            return metrics

        every_plan = list(itertools.chain(*plans))
        self._meter.recomputed_blocks += map(self._costs.recomputed_blocks, every_plan)
        if not self._warming_up and self._rank.index == 0:
            self._meter.flops += useful_flops(self.policy, samples)
        if self.critic and self.critic.network and self._rank.index == 0:
            self._meter.flops += useful_flops(self.critic.network.module, samples, head=False)
        return {"tokens/computed": sum(plan.nodes for plan in every_plan), **losses, **metrics}

    def _run_pack(self, plan: PackPlan, samples: Sequence[Sample]) -> _PackTotals:
        """Computes the pack's losses and metrics, and adds its gradient if gradients are on."""
        for network in self._networks:
            network.module.recomputed_blocks = self._costs.recomputed_blocks(plan)
        losses, metrics = compute_loss(self._objective, self._forward(plan.build(samples)), self._config.algorithm)
        if torch.is_grad_enabled():
            # FSDP averages over ranks, but the weights already make it a mean.
            (torch.stack(list(losses.values())).sum() * self._rank.count).backward()
        self._packer.done += 1
        sums = {name: (float(values.detach().sum()), len(values)) for name, values in metrics.items()}
        return {name: loss.item() for name, loss in losses.items()}, sums

    def _forward(self, pack: Pack) -> Tokens:
        targets, masks = pack.targets, self._packer.masks(pack)
        reference = self._reference_logprobs(pack, masks) if self._objective.needs_reference else None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._warming_up):
            logprobs, entropies, hidden = self.policy(pack, masks)

        off_policy = np.array([sample.call.off_policy for sample in targets.samples])[targets.owners]
        is_fresh, is_stale = self._ages(targets.versions, off_policy)
        # In a step of one update the weights have not moved yet, so a stale token's old logprob is the current one.
        lacks_baseline = np.array([sample.old_logprobs is None for sample in targets.samples])[targets.owners]
        is_own_baseline = self._tensor(is_stale & lacks_baseline)
        return Tokens(
            logprobs=logprobs,
            old_logprobs=torch.where(is_own_baseline, logprobs.detach(), self._tensor(targets.old_logprobs)),
            sampled_logprobs=self._tensor(targets.sampled_logprobs),
            reference_logprobs=reference,
            entropies=entropies,
            advantages=self._tensor(targets.advantages),
            weights=self._tensor(targets.weights),
            calls=self._tensor(targets.owners),
            values=self.critic.values(pack, hidden) if self.critic else None,
            old_values=self._tensor(targets.old_values),
            returns=self._tensor(targets.returns),
            is_fresh=self._tensor(is_fresh),
            is_stale=self._tensor(is_stale),
            is_off_policy=self._tensor(off_policy),
        )

    def _values_and_penalties(self, pack: Pack) -> list[Tensor]:
        assert self.critic
        algorithm = self._config.algorithm
        if not (algorithm.kl_in_reward and algorithm.kl_coef):
            hidden = None if self.critic.network else self.policy(pack, only_hidden=True).hidden
            values = self.critic.values(pack, hidden)
            return [values, torch.zeros_like(values)]
        masks = self._packer.masks(pack)
        logprobs, _, hidden = self.policy(pack, masks)
        values = self.critic.values(pack, hidden)
        return [values, algorithm.kl_coef * (logprobs - self._reference_logprobs(pack, masks))]

    @torch.no_grad()
    def _reference_logprobs(self, pack: Pack, masks: Tensor | None) -> Tensor:
        if self._reference:
            return self._reference.module(pack, masks).logprobs
        assert self.actor.lora
        with self.actor.lora.switched_off():
            return self.policy(pack, masks).logprobs

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _totals_over_ranks(of_packs: list[_PackTotals]) -> tuple[Metrics, Metrics]:
    """The sum of each loss, and the mean of each metric that has values."""
    of_ranks = [of_packs] * dist.get_world_size()
    dist.all_gather_object(of_ranks, of_packs)
    losses, sums, counts = defaultdict[str, float](float), defaultdict[str, float](float), Counter[str]()
    for own_losses, own_metrics in itertools.chain(*of_ranks):
        for name, loss in own_losses.items():
            losses[name] += loss
        for name, (total, count) in own_metrics.items():
            sums[name] += total
            counts[name] += count
    return losses, {name: sums[name] / count for name, count in counts.items() if count}


def _with_replacements(batches: dict[int, list[Sample]], changed: Mapping[Sample, Sample]) -> dict[int, list[Sample]]:
    return {key: [changed.get(sample, sample) for sample in batch] for key, batch in batches.items()}


def _newest_sample(samples: Sequence[Sample]) -> list[Sample]:
    """Of several, the one that is quickest to score."""
    return sorted(samples, key=lambda sample: (sample.call.off_policy, -sample.call.version, sample.length))[:1]
