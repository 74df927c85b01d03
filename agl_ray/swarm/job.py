"""`AgentJetJob`: the training values that a client asks for."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agl_ray.config.load import read_tree
from agl_ray.types import InputError
from agl_ray.types.attributes import flatten_attributes

logger = logging.getLogger(__name__)
_Count = Annotated[int, Field(ge=1)]


class JobValues(BaseModel):
    """All that a job can tell a server. None of it is code to import or a path to write to."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: Annotated[str, Field(pattern=r"^[^$\x00-\x1f]{1,1024}$")] | None = None  # `${` would be resolved
    algorithm: Annotated[str, Field(pattern=r"^\w{1,40}$")] | None = None
    num_repeat: _Count | None = None
    batch_size: _Count | None = None
    max_env_worker: _Count | None = None
    n_gpu: Annotated[int, Field(ge=0)] | None = None
    lr: float | None = None
    max_prompt_length: _Count | None = None
    max_response_length: _Count | None = None
    max_response_length_in_one_turn: _Count | None = None
    max_model_len: _Count | None = None
    mini_batch_num: _Count | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    gpu_memory_utilization: float | None = None
    project_name: Annotated[str, Field(max_length=200)] | None = None
    experiment_name: Annotated[str, Field(max_length=200)] | None = None
    swarm_mode_sample_collection_method: (
        Literal[
            "rollout_until_finish_enough_tasks",
            "rollout_until_finish_enough_episodes",
            "rollout_until_finish_enough_non_dummy_tasks",
        ]
        | None
    ) = None


# Each argument, with its key under `ajet` in a YAML file, and what it reads as while it is unset.
_ARGUMENTS: dict[str, tuple[str, Any]] = {
    "model": ("model.path", None),
    "algorithm": ("trainer_common.algorithm.adv_estimator", "grpo"),
    "num_repeat": ("rollout.num_repeat", 4),
    "batch_size": ("data.train_batch_size", 32),
    "max_env_worker": ("rollout.max_env_worker", 128),
    "n_gpu": ("trainer_common.n_gpus_per_node", 8),
    "lr": ("trainer_common.optim.lr", 1e-6),
    "max_prompt_length": ("data.max_prompt_length", 3000),
    "max_response_length": ("data.max_response_length", 15000),
    "max_response_length_in_one_turn": ("rollout.max_response_length_in_one_turn", 4096),
    "max_model_len": ("rollout.max_model_len", 18000),
    "mini_batch_num": ("trainer_common.mini_batch_num", 1),
    "lora_rank": ("lora.lora_rank", 0),
    "lora_alpha": ("lora.lora_alpha", 16),
    "gpu_memory_utilization": ("rollout.gpu_memory_utilization", 0.8),
    "project_name": ("project_name", None),
    "experiment_name": ("experiment_name", None),
    "swarm_mode_sample_collection_method": ("swarm_mode_sample_collection_method", "rollout_until_finish_enough_tasks"),
    # These never leave the client.
    "experiment_dir": ("experiment_dir", None),
    "logging": ("trainer_common.logger", None),
    "backbone": ("backbone", "verl"),
    "swarm_mode": ("enable_swarm_mode", True),
    "lora_target_modules": ("lora.target_modules", "all-linear"),
    "lora_load_format": ("lora.load_format", "auto"),
}


class AgentJetJob:
    """Arguments override the YAML file. Each is readable as an attribute; the server fills in those that are unset."""

    def __init__(self, base_yaml_config: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        vars(self).update(base_yaml_config=base_yaml_config, _given={})
        from_file = flatten_attributes(_read_yaml(Path(base_yaml_config))) if base_yaml_config else {}
        for name, (key, _) in _ARGUMENTS.items():
            setattr(self, name, from_file.pop(key, None))
        if from_file:
            logger.warning("These keys of %s have no effect here: %s.", base_yaml_config, ", ".join(from_file))
        for name, value in arguments.items():
            setattr(self, name, value)
        local = self._given.keys() - JobValues.model_fields.keys()
        if unused := sorted(name for name in local if self._given[name] != _ARGUMENTS[name][1]):
            logger.warning("These are the server's to choose, so the job's have no effect: %s.", ", ".join(unused))

    def __getattr__(self, name: str) -> Any:
        if name not in _ARGUMENTS:
            raise AttributeError(f"An AgentJetJob has no {name}. It has: {', '.join(_ARGUMENTS)}.")
        return self._given.get(name, _ARGUMENTS[name][1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _ARGUMENTS:
            raise TypeError(f"An AgentJetJob takes no {name}. It takes: {', '.join(_ARGUMENTS)}.")
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if name in JobValues.model_fields:
            try:
                value = getattr(JobValues(**{name: value}), name)
            except ValidationError as error:
                raise InputError(f"{name}: {value!r} will not do: {error.errors()[0]['msg']}.") from None
        if value is not None:
            self._given[name] = value

    def values(self) -> dict[str, Any]:
        """What is sent to the server."""
        return {name: value for name, value in self._given.items() if name in JobValues.model_fields}


def _read_yaml(path: Path) -> dict[str, Any]:
    if not isinstance(tree := read_tree(path).get("ajet"), dict):
        raise InputError(
            f"base_yaml_config: {path} has no keys under `ajet:`. Give agl-ray's own config to `agl serve`."
        )
    return tree
