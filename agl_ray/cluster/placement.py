"""Decides what each part reserves, and refuses at once a run that cannot fit."""

import importlib.util
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from agl_ray.config import Config
from agl_ray.types import InputError

# The parts take turns, so they reserve little: these only keep a node from being overrun.
LIGHT_CPU = 0.05  # store, proxy, a worker
MODEL_CPU = 0.25  # a learner rank, a sampler replica
HOME_BUNDLE = 0  # store, proxy and workers; learner rank r has bundle 1 + r
_PLACEMENT_TIMEOUT_S = 30
_RELEASE_WAIT_S = 3  # a run that has just ended takes a moment to hand its resources back


@dataclass(frozen=True)
class Layout:
    engine: Literal["vllm", "torch"]
    gpus: bool
    shares_gpus: bool  # replica r then runs in the bundle of learner rank r

    @property
    def takes_turns(self) -> bool:
        """Whether the sampler sleeps while the learner works. On a CPU that frees its memory."""
        return self.shares_gpus or not self.gpus

    def describe(self, config: Config) -> str:
        device = "shared GPUs" if self.shares_gpus else "their own GPUs" if self.gpus else "the CPU"
        return (
            f"Training {config.model.name} on {device}: learner ranks {config.learner.ranks}, "
            f"{self.engine} replicas {config.sampler.replicas}, workers {config.rollout.workers}."
        )


def check_engine(config: Config) -> None:
    if config.sampler.engine == "vllm" and not importlib.util.find_spec("vllm"):
        raise InputError("sampler.engine: vLLM is not installed. Install agl-ray[vllm], or set sampler.engine=torch.")


def plan_layout(config: Config, total: Mapping[str, float], free: Mapping[str, float]) -> Layout:
    """Raises InputError, with the sums, if the run needs more than is `free`."""
    ranks, replicas, workers = config.learner.ranks, config.sampler.replicas, config.rollout.workers
    gpus, share = total.get("GPU", 0) > 0, config.sampler.share_gpus
    shares = gpus and (free.get("GPU", 0) < ranks + replicas if share == "auto" else share)
    needed_gpus = max(ranks, replicas) if shares else ranks + replicas
    if gpus and needed_gpus > free.get("GPU", 0):
        raise InputError(
            f"This run needs {needed_gpus} GPUs: learner.ranks={ranks} {'shared with' if shares else '+'} "
            f"sampler.replicas={replicas}. The cluster has {free.get('GPU', 0):g} free of {total['GPU']:g}. "
            f"Lower those keys{'' if shares else ', set sampler.share_gpus=true'} or add GPUs."
        )
    if shares and replicas > ranks:
        raise InputError(
            f"sampler.replicas={replicas} cannot share the GPUs of learner.ranks={ranks}: each needs one to itself. "
            "Raise learner.ranks or lower sampler.replicas."
        )
    needed_cpus = round((2 + workers) * LIGHT_CPU + (ranks + replicas) * MODEL_CPU, 4)
    if needed_cpus > round(free.get("CPU", 0), 4):
        raise InputError(
            f"This run needs {needed_cpus:g} CPUs: (store + proxy + rollout.workers={workers}) x {LIGHT_CPU} + "
            f"(learner.ranks={ranks} + sampler.replicas={replicas}) x {MODEL_CPU}. "
            f"The cluster has {free.get('CPU', 0):g} free of {total.get('CPU', 0):g}. Lower those keys or add CPUs."
        )
    engine = config.sampler.engine
    if engine == "auto":
        engine = "vllm" if gpus and importlib.util.find_spec("vllm") else "torch"
    return Layout(engine, gpus, shares)


def fit_to_cluster(config: Config) -> Layout:
    total = ray.cluster_resources()
    plan_layout(config, total, total)
    try:
        return plan_layout(config, total, ray.available_resources())
    except InputError:
        time.sleep(_RELEASE_WAIT_S)
        return plan_layout(config, total, ray.available_resources())


@contextmanager
def reserve(config: Config, layout: Layout) -> Iterator[PlacementGroup]:
    """The run's placement group. Its first bundle is on the driver's node, where the run folder is."""
    here = ray.get_runtime_context().get_node_id()
    bundles: list[dict[str, float]] = [{"CPU": round((2 + config.rollout.workers) * LIGHT_CPU, 4)}]
    bundles += [{"CPU": MODEL_CPU, **({"GPU": 1} if layout.gpus else {})} for _ in range(config.learner.ranks)]
    labels = [{"ray.io/node-id": here}] + [{}] * config.learner.ranks
    group = placement_group(bundles, strategy="PACK", bundle_label_selector=labels)
    try:
        if not group.wait(_PLACEMENT_TIMEOUT_S):
            raise InputError(
                f"The cluster has the resources in total, but no nodes for these bundles: {bundles}. "
                "The first must fit on the driver's node: give that node CPUs, or lower rollout.workers."
            )
        yield group
    finally:
        remove_placement_group(group)
