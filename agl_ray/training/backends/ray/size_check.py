"""Refuses a run that cannot fit, before its weights are fetched. That takes torch, so another process does it."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayTaskError

from agl_ray.model.files import has_weights, model_folder, weight_files
from agl_ray.runs.checkpoints import Checkpoints
from agl_ray.runs.folder import RunFolder
from agl_ray.training.backends.ray.session import joins_a_cluster, ray_session
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError
from agl_ray.utils.imports import call_without_importing

_PLAINLY_FITS = 20  # times the size of the weights' files, in memory and in free disk


def check_size(spec: RunSpec, run: RunFolder) -> None:
    config, folder = spec.config, model_folder(spec.config.model.name, weights=False)
    disk = _room_for_checkpoints(Path(config.run.checkpoint_dir or run.checkpoints.folder))
    nodes, gpus = 1, 0
    if joins_a_cluster():
        with ray_session():
            nodes, gpus = sum(node["Alive"] for node in ray.nodes()), int(ray.available_resources().get("GPU", 0))
            if gpus:
                return _on_a_gpu(*_described(spec, folder), gpus, disk)
    is_split = config.learner.sequence_parallel * config.sampler.tensor_parallel > 1
    is_small = has_weights(folder) and _PLAINLY_FITS * _size(folder) < min(psutil.virtual_memory().total, disk)
    if is_split or not is_small or shutil.which("nvidia-smi"):
        call_without_importing("torch", _check, *_described(spec, folder), 0 if nodes == 1 else nodes, disk)


def _described(spec: RunSpec, model: Path) -> tuple[Any, ...]:
    """The run, in values that another process can read without the user's code."""
    assert spec.objective
    return (model / "config.json").read_text(), spec.config.shared(), spec.objective.roles(spec.config), spec.samples


def _on_a_gpu(*arguments: Any) -> None:
    try:
        task: Any = ray.remote(num_cpus=0, num_gpus=0.01, max_calls=1, scheduling_strategy="DEFAULT")(_check)
        ray.get(task.remote(*arguments))
    except RayTaskError as error:
        raise error.cause if isinstance(error.cause, InputError) else error from None


def _check(model_config: str, *arguments: Any) -> None:
    from agl_ray.training.sizing.layouts import check_fits

    with tempfile.TemporaryDirectory() as folder:  # this may be on another node
        Path(folder, "config.json").write_text(model_config)
        check_fits(Path(folder), *arguments)


def _size(model: Path) -> int:
    return sum((model / file).stat().st_size for file in weight_files(model))


def _room_for_checkpoints(folder: Path) -> int:
    """The free disk, and what the run's earlier checkpoints take of it."""
    files = [file for each in Checkpoints(folder).by_step().values() for file in each.rglob("*") if file.is_file()]
    existing = next(each for each in [folder, *folder.parents] if each.exists())
    return shutil.disk_usage(existing).free + sum(file.stat().st_size for file in files)
