"""Decides what each component reserves, and refuses at once a run that cannot fit."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from agl_ray.config import Config
from agl_ray.runs.folder import HOSTED
from agl_ray.training.sampler.base import VLLM_LORA_RANKS
from agl_ray.training.sizing.gpus import shares_gpus
from agl_ray.types import InputError
from agl_ray.utils.imports import call_without_importing

# The components take turns, so they reserve little: these only keep a node from being overrun.
LIGHT_CPU = 0.05  # store, proxy, a worker
MODEL_CPU = 0.25  # a learner rank, a sampler replica
DRIVER_BUNDLE = 0  # store and proxy; learner rank r has bundle 1 + r
_PLACEMENT_TIMEOUT_S = 30
_RELEASE_WAIT_S = 3  # a run that has just ended takes a moment to hand its resources back


@dataclass(frozen=True)
class Layout:
    """How the sampler and the learner share the machines."""

    engine: Literal["vllm", "torch"]
    gpus: bool
    shares_gpus: bool  # the replicas then run in the bundles of the learner's ranks
    overlaps: bool  # sampling goes on while the learner works
    samples: bool = True  # otherwise there is no sampler, proxy or worker

    @property
    def takes_turns(self) -> bool:
        """Whether the sampler sleeps while the learner works. On a CPU that frees its memory."""
        return self.samples and (self.shares_gpus or not (self.gpus or self.overlaps))

    def sharers(self, config: Config, of_its_kind: int) -> int:
        """How many processes a rank or a replica divides a node's cores with."""
        return of_its_kind if self.takes_turns or self.gpus else config.learner.ranks + config.sampler.replicas

    def describe(self, config: Config) -> str:
        device = "shared GPUs" if self.shares_gpus else "their own GPUs"
        device = device if self.gpus else "the CPU"
        if not self.samples:
            return (
                f"Training {config.model.name} on {device}: learner ranks {config.learner.ranks}. "
                "Nothing is sampled, so there is no sampler, proxy or worker."
            )
        return (
            f"Training {config.model.name} on {device}: learner ranks {config.learner.ranks}, "
            f"{self.engine} replicas {config.sampler.replicas}, workers {config.rollout.workers}."
        )


@dataclass(frozen=True)
class PlacementGroups:
    """What a run has reserved."""

    main: PlacementGroup
    workers: PlacementGroup | None  # apart, since they spread over nodes while the ranks stay close


def check_engine(config: Config) -> None:
    config.sampler.check_engine()
    if config.sampler.engine_args and find_spec("vllm"):
        call_without_importing("torch", _check_engine_args, config.sampler.engine_args)


def _check_engine_args(given: Mapping[str, Any]) -> None:
    from vllm import AsyncEngineArgs

    known = [each.name for each in fields(AsyncEngineArgs)]
    for name in sorted(given.keys() - known):
        hint = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, known, n=1))
        raise InputError(f"sampler.engine_args.{name}: vLLM has no such argument.{hint}")


def plan_layout(config: Config, total: Mapping[str, float], free: Mapping[str, float], samples: bool = True) -> Layout:
    """Raises InputError, with the sums, if the run needs more than is `free`."""
    if not samples:
        return _plan_learner_alone(config, total, free)
    ranks, replicas, workers = config.learner.ranks, config.sampler.replicas, config.rollout.workers
    gpus = total.get("GPU", 0) > 0
    shares = gpus and shares_gpus(config, free.get("GPU", 0), total["GPU"])
    needed_cpus = round((2 + workers) * LIGHT_CPU + (ranks + replicas) * MODEL_CPU, 4)
    if needed_cpus > round(free.get("CPU", 0), 4):
        raise InputError(
            f"This run needs {needed_cpus:g} CPUs: (store + proxy + rollout.workers={workers}) x {LIGHT_CPU} + "
            f"(learner.ranks={ranks} + sampler.replicas={replicas}) x {MODEL_CPU}. "
            f"The cluster has {free.get('CPU', 0):g} free of {total.get('CPU', 0):g}. Lower those keys or add CPUs."
        )
    engine = config.sampler.engine_on(gpus)
    config.sampler.check_keys_for(engine)
    if engine == "vllm" and config.model.lora_rank > max(VLLM_LORA_RANKS):
        raise InputError(f"model.lora_rank: vLLM serves adapters up to rank {max(VLLM_LORA_RANKS)}. Lower it.")
    return Layout(engine, gpus, shares, config.train.max_staleness > 0)


def _plan_learner_alone(config: Config, total: Mapping[str, float], free: Mapping[str, float]) -> Layout:
    ranks, gpus = config.learner.ranks, total.get("GPU", 0) > 0
    for kind, needed in (("GPU", ranks if gpus else 0), ("CPU", round(2 * LIGHT_CPU + ranks * MODEL_CPU, 4))):
        if needed > round(free.get(kind, 0), 4):
            raise InputError(
                f"This run needs {needed:g} {kind}s for learner.ranks={ranks}. The cluster has {free.get(kind, 0):g} "
                f"free of {total.get(kind, 0):g}. Lower that key or add {kind}s."
            )
    return Layout(config.sampler.engine_on(gpus), gpus, shares_gpus=False, overlaps=False, samples=False)


def check_split(config: Config, gpus_by_node: Sequence[int]) -> None:
    replicas, split = config.sampler.replicas, config.sampler.tensor_parallel
    if any(gpus_by_node) and sum(gpus // split for gpus in gpus_by_node) < replicas:
        raise InputError(
            f"sampler.tensor_parallel={split}: each of sampler.replicas={replicas} needs that many GPUs on one node, "
            f"and the nodes have {', '.join(map(str, gpus_by_node))}. Lower those keys."
        )


def bundles_of_replica(group: PlacementGroup, index: int, split: int) -> list[int]:
    """Those of the `split` ranks whose GPUs a replica shares. They must be on one node."""
    by_node = defaultdict(list)
    for bundle, node in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
        if bundle != DRIVER_BUNDLE:
            by_node[node].append(bundle)
    teams = sorted(own[end - split : end] for own in by_node.values() for end in range(split, len(own) + 1, split))
    if index >= len(teams):
        raise InputError(
            f"sampler.tensor_parallel={split}: each replica shares the GPUs of that many ranks on one node, and the "
            f"nodes have {', '.join(str(len(own)) for own in by_node.values())} ranks. Lower sampler.replicas."
        )
    return teams[index]


def fit_to_cluster(config: Config, samples: bool) -> Layout:
    total = ray.cluster_resources()
    plan_layout(config, total, total, samples)
    if samples:
        check_split(config, [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]])
    try:
        return plan_layout(config, total, ray.available_resources(), samples)
    except InputError:
        time.sleep(_RELEASE_WAIT_S)
        return plan_layout(config, total, ray.available_resources(), samples)


@contextmanager
def reserve(config: Config, layout: Layout, name: str) -> Iterator[PlacementGroups]:
    """The first bundle is on the driver's node, where the run folder is. Ray moves the others if their node is lost."""
    ranks, workers = config.learner.ranks, config.rollout.workers if layout.samples else 0
    bundles = [{"CPU": 2 * LIGHT_CPU}, *[{"CPU": MODEL_CPU, **({"GPU": 1} if layout.gpus else {})}] * ranks]
    labels = [{"ray.io/node-id": ray.get_runtime_context().get_node_id()}] + [{}] * ranks
    name += os.environ.get(HOSTED, "")
    light = [{"CPU": LIGHT_CPU}] * workers
    with (
        _reserved(bundles, name=f"{name}-main", strategy="PACK", bundle_label_selector=labels) as main,
        _reserved(light, name=f"{name}-workers", strategy="SPREAD") if workers else nullcontext() as spread,
    ):
        yield PlacementGroups(main, spread)


def release(mark: str) -> None:
    """Removes the groups with `mark` in their name. If an actor made them, Ray keeps them until its job ends."""
    for group_id, group in placement_group_table().items():
        if mark in group["name"] and group["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


@contextmanager
def _reserved(bundles: list[dict[str, float]], **options: Any) -> Iterator[PlacementGroup]:
    group = placement_group(bundles, **options)
    try:
        if not group.wait(_PLACEMENT_TIMEOUT_S):
            raise InputError(
                f"The cluster has the resources in total, but no nodes for these bundles: {bundles}. "
                f"The driver's node needs {2 * LIGHT_CPU} free CPUs, for the store and the proxy."
            )
        yield group
    finally:
        remove_placement_group(group)
