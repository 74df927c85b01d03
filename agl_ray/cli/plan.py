"""`agl plan`: the layout and memory that a run would have on GPUs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agl_ray.cli.inputs import read_algorithm
from agl_ray.config.load import read_tree, with_overrides
from agl_ray.model.files import model_folder, refuse_quantised
from agl_ray.training.run_models import base_model
from agl_ray.training.sizing import ASSUMED_TOKENS
from agl_ray.training.sizing.layouts import LAYOUT_KEYS, Gpus, Plan, Sizer, as_arguments, gigabytes
from agl_ray.types import InputError


def show_plan(file: Path, overrides: Sequence[str], count: int, gigabytes_each: float, as_json: bool) -> None:
    """The layout keys that the config sets stay as they are, and the others are chosen."""
    algorithm, gpus = read_algorithm(file, overrides), Gpus(count, gigabytes_each * 1e9)
    config = with_overrides(algorithm.config, {"model.name": base_model(algorithm.config.model.name)})
    refuse_quantised(config.model.name)
    sizer = Sizer(
        model_folder(config.model.name, weights=False), config, algorithm.objective().roles(config), True, gpus
    )
    written = read_tree(file, overrides)
    given = {key: value for key, value in _layout(config.model_dump()).items() if key in _layout(written)}
    if (plan := sizer.best(given)) is None:
        try:
            plan = sizer.plan(sizer.leanest(given))
        except InputError as error:
            raise sizer.refusal(error) from None
    if as_json:
        layout = _layout(plan.config.model_dump())
        figures = {key: round(value) for key, value in asdict(plan.needs).items()}
        print(json.dumps({"parameters": sizer.models.parameters, "shares_gpus": plan.shares_gpus} | layout | figures))
    else:
        print(_describe(plan, sizer.models.parameters, gpus))


def _layout(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the layout's keys that a config tree has."""
    sections = {key: tree.get(key.partition(".")[0]) or {} for key in LAYOUT_KEYS}
    return {key: section[name] for key, section in sections.items() if (name := key.partition(".")[2]) in section}


def _describe(plan: Plan, parameters: int, gpus: Gpus) -> str:
    config, needs = plan.config, plan.needs
    learner, sampler = config.learner, config.sampler
    savings = {
        f"{learner.sequence_parallel} ranks split each pack": learner.sequence_parallel > 1,
        "the optimiser is in host memory": learner.offload_optimizer,
        "activations are in host memory": learner.offload_activations,
    }
    sent = "adapter" if config.model.lora_rank else "weights"
    host = learner.ranks * needs.rank_host + sampler.replicas * sampler.tensor_parallel * needs.replica_host
    lines = [
        f"{config.model.name} has {parameters / 1e9:.1f} billion parameters. "
        f"On {gpus.count} GPUs of {gigabytes(gpus.memory)}, for calls of up to {needs.tokens:,} tokens:",
        "",
        f"Layout: learner ranks {learner.ranks}, replicas {sampler.replicas}, GPUs of a replica "
        f"{sampler.tensor_parallel}. {'They take turns on the same' if plan.shares_gpus else 'Each has its own'} GPUs.",
        *(f"  To save memory, {text}." for text, applies in savings.items() if applies),
        "Each rank",
        f"  peak GPU memory  {gigabytes(needs.rank_peak)}: {gigabytes(needs.rank_weights)} for weights and their "
        f"state, and the rest for activations. With the smallest packs, {gigabytes(needs.rank_least)}",
        f"  host memory      {gigabytes(needs.rank_host)}",
        "Each GPU of a replica",
        f"  peak GPU memory  {gigabytes(gpus.memory * sampler.gpu_memory)}: {gigabytes(needs.replica_weights)} for "
        "weights, and the rest for the KV cache",
        f"  host memory      {gigabytes(needs.replica_host)}",
        f"Host memory for all {gpus.count} GPUs together: {gigabytes(host)}",
        "Disk",
        f"  a checkpoint     {gigabytes(needs.checkpoint)}, and {gigabytes(needs.disk)} for all that the run keeps",
        "Bytes moved in a step",
        f"  to each replica  {gigabytes(needs.sent_to_replica)}, the {sent}",
        f"  by each rank     {gigabytes(needs.sent_among_ranks)} for each pack",
        "",
    ]
    if not sampler.max_context and needs.tokens == ASSUMED_TOKENS:
        lines.append("For longer calls, set sampler.max_context.")
    advice = f"To train with this layout, add: {as_arguments(plan.settings)}"
    return "\n".join([*lines, advice if plan.settings else "The config has this layout as it is."])
