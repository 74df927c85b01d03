"""Finds the layouts with which a run fits on some GPUs, and refuses one that cannot fit."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from agl_ray.config import Config
from agl_ray.model.loading import device_memory, pick_device, pick_dtype
from agl_ray.training.rl.objective import Role
from agl_ray.training.sizing.gpus import shares_gpus
from agl_ray.training.sizing.needs import Models, Needs
from agl_ray.types import InputError

LAYOUT_KEYS = (
    "learner.ranks", "learner.sequence_parallel", "learner.offload_activations", "learner.offload_optimizer",
    "sampler.replicas", "sampler.tensor_parallel",
)  # fmt: skip
_WITHIN_A_NODE = (1, 2, 4, 8)
_USABLE_SHARE = 0.9  # of a GPU. The rest is for CUDA, NCCL and fragments, and so a layout is chosen with this to spare
_WEIGHTS_SHARE = 0.6  # of a replica's memory. A layout is chosen so that the rest is there for the KV cache
_MOST_SUGGESTED_GPUS = 256
_SUGGESTED_LORA_RANK = 32


@dataclass(frozen=True)
class Gpus:
    """What a run may use."""

    count: int
    memory: float  # bytes of each


@dataclass(frozen=True)
class Plan:
    """A layout that fits."""

    settings: dict[str, Any]  # those that differ from the config
    config: Config
    shares_gpus: bool
    needs: Needs


class Sizer:
    """Tries layouts for one run. If it `samples` nothing, it has no replicas."""

    def __init__(self, folder: Path, config: Config, roles: list[Role], samples: bool, gpus: Gpus) -> None:
        self._folder, self._config, self._roles, self._samples, self._gpus = folder, config, roles, samples, gpus
        self.models = Models(
            folder, config, roles, torch.float32 if config.model.precision == "fp32" else torch.bfloat16
        )

    def plan(self, settings: Mapping[str, Any], is_strict: bool = False) -> Plan:
        """Raises InputError if the run cannot fit with these settings or, if `is_strict`, has no room to spare."""
        config, gpus = _with_settings(self._config, settings), self._gpus
        if config.learner.ranks > gpus.count:
            raise InputError(f"learner.ranks={config.learner.ranks} needs as many GPUs, and there are {gpus.count}.")
        if config.sampler.engine == "torch" and config.sampler.tensor_parallel > 1:
            raise InputError("sampler.tensor_parallel is only for vLLM.")
        check_splits(config, self.models)
        shares = self._samples and shares_gpus(config, gpus.count, gpus.count)
        needs, of_replica = (
            self.models.needs(config, "cuda", gpus.memory, shares),
            gpus.memory * config.sampler.gpu_memory,
        )
        if needs.rank_least > gpus.memory * (_USABLE_SHARE if is_strict else 1):
            raise InputError(
                f"With learner.ranks={config.learner.ranks}, each rank needs {gigabytes(needs.rank_least)} for a call "
                f"of {needs.tokens:,} tokens, and a GPU has {gigabytes(gpus.memory)}."
            )
        is_tight = (
            is_strict and needs.replica_weights > of_replica * _WEIGHTS_SHARE and _can_split_further(config, gpus)
        )
        if self._samples and (needs.replica_least > of_replica or is_tight):
            raise InputError(
                f"With sampler.tensor_parallel={config.sampler.tensor_parallel}, a replica needs "
                f"{gigabytes(needs.replica_least)} on each GPU, and sampler.gpu_memory gives {gigabytes(of_replica)}."
            )
        changed = {key: value for key, value in settings.items() if value != _value(self._config, key)}
        return Plan(changed, config, shares, needs)

    def best(self, fixed: Mapping[str, Any]) -> Plan | None:
        """The quickest layout that fits and has the `fixed` settings."""
        for is_strict in (True, False):
            for settings in self._layouts(fixed):
                try:
                    return self.plan(settings, is_strict)
                except InputError:
                    continue
        return None

    def refusal(self, error: InputError) -> InputError:
        """Adds the settings that would fit."""
        size = f"{self._config.model.name} has {self.models.parameters / 1e9:.1f} billion parameters."
        plan, more = self.best({}), {}
        if plan is None and not self._config.model.lora_rank:
            more = {"model.lora_rank": _SUGGESTED_LORA_RANK}
            roles: list[Role] = [role for role in self._roles if role != "reference"]
            plan = Sizer(self._folder, _with_settings(self._config, more), roles, self._samples, self._gpus).best({})
        if plan:
            cure = f"On {self._gpus.count} GPUs it would fit with: {as_arguments(more | plan.settings)}"
        elif count := self._enough_gpus():
            cure = f"It would fit on {count} such GPUs. Otherwise choose a smaller model, or larger GPUs."
        else:
            cure = "Lower sampler.max_context, choose a smaller model, or use larger GPUs."
        return InputError(f"The run does not fit. {size} {error}\n  {cure}")

    def leanest(self, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that save the most of the weights' memory, apart from those that are `fixed`."""
        offloads = dict.fromkeys(("learner.offload_activations", "learner.offload_optimizer"), True)
        return {"learner.ranks": self._gpus.count, **offloads, **fixed}

    def _enough_gpus(self) -> int | None:
        """It tries twice as many at a time."""
        larger = copy.copy(self)
        while larger._gpus.count < _MOST_SUGGESTED_GPUS:
            larger._gpus = Gpus(2 * larger._gpus.count, self._gpus.memory)
            if larger.best({}):
                return larger._gpus.count
        return None

    def _layouts(self, fixed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Quickest first. Sharing every GPU keeps all of them busy, unless sampling goes on while the learner works."""
        count, wanted = self._gpus.count, self._config.sampler.share_gpus
        prefers_own = wanted is False or (wanted == "auto" and self._config.train.max_staleness > 0)
        arrangements = [prefers_own, False] if wanted == "auto" else [prefers_own]
        choices = itertools.product((False, True), (False, True), _WITHIN_A_NODE, arrangements, _WITHIN_A_NODE)
        for optimizer, activations, team, is_apart, split in choices:
            team, split = fixed.get("learner.sequence_parallel", team), fixed.get("sampler.tensor_parallel", split)
            ranks = fixed.get("learner.ranks", math.ceil(count / 2) if is_apart and self._samples else count)
            replicas = (count - ranks if is_apart or (wanted is not True and count - ranks > ranks) else ranks) // split
            values = ranks, team, activations, optimizer, max(1, replicas) if self._samples else 1, split
            yield dict(zip(LAYOUT_KEYS, values, strict=True)) | dict(fixed)


def check_splits(config: Config, models: Models) -> None:
    """Both ways of splitting a model give each GPU whole heads."""
    team = config.learner.sequence_parallel
    for key in ("learner.sequence_parallel", "sampler.tensor_parallel"):
        if models.heads % _value(config, key):
            raise InputError(f"{key}: it must divide the model's {models.heads} attention heads.")
    if team > 1 and (config.learner.ranks % team or config.learner.packing == "flat" or not models.takes_trees):
        raise InputError("learner.sequence_parallel: it needs a model that takes prefix trees. Set it to 1.")


def check_fits(folder: Path, config: Config, roles: list[Role], samples: bool, gpus: int, free_disk: float) -> None:
    """Refuses a run that cannot fit on `gpus` GPUs like this machine's, or with 0 in this machine's memory."""
    device = pick_device()
    if device.type == "cuda":
        config = _with_settings(config, {"sampler.engine": config.sampler.engine_on(gpus=True)})
        sizer = Sizer(folder, config, roles, samples, Gpus(gpus or torch.cuda.device_count(), device_memory(device)))
        try:
            needs = sizer.plan({}).needs
        except InputError as error:
            raise sizer.refusal(error) from None
    else:
        models, memory = (
            Models(folder, config, roles, pick_dtype(config.model.precision, device)),
            device_memory(device),
        )
        check_splits(config, models)
        needs = models.needs(config, "cpu", memory, shares=False)
        if not gpus and (needed := needs.rank_weights * config.learner.ranks + needs.rank_host) > memory:
            raise InputError(
                f"model.name: {config.model.name} has {models.parameters / 1e9:.1f} billion parameters. Training it "
                f"takes over {needed / 2**30:.0f} GiB of memory, and this machine has {memory / 2**30:.0f}. Choose a "
                f"smaller model{'' if config.model.lora_rank else ', set model.lora_rank'}, or use a larger machine."
            )
    if (least := min(needs.disk, 2 * needs.checkpoint)) > free_disk:
        raise InputError(
            f"A checkpoint takes {gigabytes(needs.checkpoint)}, so the run needs {gigabytes(least)} of disk or more, "
            f"and has {gigabytes(free_disk)}. Free some space, or name a larger disk in run.checkpoint_dir."
        )


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.{0 if count >= 10e9 else 1 if count >= 1e8 else 3}f} GB"


def as_arguments(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def _can_split_further(config: Config, gpus: Gpus) -> bool:
    most = 1 if config.sampler.engine == "torch" else min(gpus.count, max(_WITHIN_A_NODE))
    return 2 * config.sampler.tensor_parallel <= most


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    for key, value in settings.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config
