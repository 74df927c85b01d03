"""`first_stage`: a run of its own that comes before the config's, such as SFT before RL."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agl_ray.config import Config
from agl_ray.config.load import check_tree, with_values
from agl_ray.config.schema import AGENT_KEYS, UNTIL_STOPPED, WHOLE_KEYS
from agl_ray.litagent.configured import agent_of
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError

_SUFFIX = "-first-stage"


def first_stage_tree(config: Config) -> dict[str, Any]:
    """The config with the keys of its `first_stage`. Another algorithm starts from its own defaults."""
    given = config.first_stage or {}
    if "first_stage" in given:
        raise InputError("first_stage: there can be only one. For more, start each run from the last with model.name.")
    has_own_algorithm = isinstance(given.get("algorithm"), dict) and "name" in given["algorithm"]
    tree = (config.shared() if has_own_algorithm else config).model_dump(exclude={"first_stage"})
    if has_own_algorithm:
        tree["algorithm"] = {"agent_match": config.algorithm.agent_match}
        if given["algorithm"]["name"] not in (config.algorithm.name, "distill"):
            del tree["teacher"]
        tree["train"] |= {"max_staleness": 0, "patience": None, "target_reward": None}
    for name in config.sources("val").keys() & config.sources_with_agents.keys():  # the stage may replace data.train
        tree["data"]["val"][name] |= config.sources_with_agents[name].agent_keys
    tree["run"]["dir"] = f"{lasting_folder(config.run.dir)}{_SUFFIX}"
    for key in ("checkpoint_dir", "checkpoint_url"):
        tree["run"][key] = tree["run"][key] and tree["run"][key].rstrip("/") + _SUFFIX
    for name, values in given.items():
        is_section = isinstance(values, dict) and name not in WHOLE_KEYS
        tree[name] = (tree.get(name) or {}) | values if is_section else values
    if isinstance(tree["train"], dict) and tree["train"]["steps"] == UNTIL_STOPPED:
        raise InputError("train.steps: missing. The stage must end, so set it.")
    return tree


def first_stage_spec(config: Config, first: Config, folders: Sequence[Path], spec: RunSpec) -> RunSpec:
    """The stage has the agent and the tasks of `spec`, unless it names its own."""
    given = config.first_stage or {}
    data, worker = given.get("data") or {}, spec.worker
    if worker and given.keys() & set(AGENT_KEYS):
        worker = replace(worker, agent=agent_of(first, folders))
    tasks, val_tasks = (None if key in data else own for key, own in (("train", spec.tasks), ("val", spec.val_tasks)))
    return replace(spec, config=first, tasks=tasks, val_tasks=val_tasks, worker=worker, swarm=None)


def after_first_stage(config: Config, first: RunFolder) -> Config:
    """The config of the run that follows. It starts from the best step, or from the last if none was validated."""
    kept = first.checkpoints.by_step()
    is_validated = first.read_history().best_step(first.logged_steps(), kept) is not None
    step = "best" if is_validated else None if kept else 0  # it may have stopped early, at step 0
    tree = with_values(config.model_dump(exclude={"first_stage"}), {"model.name": str(first.path), "model.step": step})
    return check_tree(tree, [], type(config))
