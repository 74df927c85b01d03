"""`AgentJetJob`, and the tables that say how each key of AgentJet's YAML files is treated."""

import logging
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agl_ray.config.load import read_tree
from agl_ray.types import InputError
from agl_ray.types.spans import flatten_attributes

logger = logging.getLogger(__name__)
_Count = Annotated[int, Field(ge=1)]
_CollectionMethod = Literal[
    "rollout_until_finish_enough_tasks",
    "rollout_until_finish_enough_episodes",
    "rollout_until_finish_enough_non_dummy_tasks",
]


class JobValues(BaseModel):
    """The values that a job can send to a server. None of them is code to import or a path to write to."""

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
    swarm_mode_sample_collection_method: _CollectionMethod | None = None


# Each argument, with its key under `ajet` in a YAML file, and the attribute's value while it is unset.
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

# The tables below hold the other keys under `ajet`. One that is in none of them is refused.

# Keys that only the server can set: the server's own key, and the value that matches its default.
_SERVER_KEYS: dict[str, tuple[str, Any]] = {
    "rollout.temperature": ("sampler.temperature", 1),
    "rollout.val_kwargs.temperature": ("sampler.val_temperature", None),
    "rollout.val_kwargs.do_sample": ("sampler.val_temperature", True),
    "rollout.gamma": ("algorithm.gamma", 1),
    "trainer_common.algorithm.use_kl_in_reward": ("algorithm.kl_in_reward", False),
    "trainer_common.use_kl_loss": ("algorithm.kl_coef", False),
    "trainer_common.kl_loss_coef": ("algorithm.kl_coef", 0),
    "trainer_common.ppo_epochs": ("train.epochs", 1),
    "trainer_common.optim.weight_decay": ("train.weight_decay", 0.01),
    "trainer_common.optim.grad_clip": ("train.max_grad_norm", 1),
    "trainer_common.optim.betas": ("train.adam_beta2", [0.9, 0.999]),
    "trainer_common.optim.lr_scheduler_type": ("train.lr_schedule", "constant"),
    "trainer_common.optim.lr_warmup_steps": ("train.warmup_steps", 0),
    "trainer_common.total_training_steps": ("train.steps", None),
    "trainer_common.save_freq": ("train.save_every", 10),
    "trainer_common.test_freq": ("train.val_every", 10),
}

# Keys for which agl-ray has only one behaviour, with the values that mean it.
_FIXED: dict[str, tuple[Any, ...]] = {
    "rollout.top_p": (1,),
    "rollout.top_k": (-1, 0),
    "rollout.val_kwargs.top_p": (1,),
    "rollout.val_kwargs.top_k": (-1, 0),
    "rollout.force_disable_toolcalls": (False,),
    "rollout.agent_madness_termination": (False,),
    "rollout.compute_madness_checklist": ([],),
    "trainer_common.val_only": (False,),
    "trainer_common.val_pass_n": (1,),
    "trainer_common.kl_loss_type": ("low_var_kl", "k3"),
    "trainer_common.loss_extra_scale_ratio": (1,),
    "trainer_common.optim.optimizer": ("AdamW",),
    "trainer_common.optim.lr_warmup_steps_ratio": (0,),
}

# Keys that are ignored: infrastructure, logging, and the reading, running and judging of tasks, which clients do.
_WITHOUT_EFFECT = (
    "rollout.user_workflow", "task_reader.*", "task_judge.*", "task_runner.*", "debug.*", "*interchange_server*",
    "*parallel_size", "*_offload", "rollout.name", "rollout.n_vllm_engine", "rollout.max_num_seqs",
    "rollout.multi_turn.expected_steps", "lora.layered_summon", "context_tracker.log_*", "trainer_common.nnodes",
    "trainer_common.val_before_train", "trainer_common.checkpoint_base_dir", "*_markdown_file_path",
    "trainer_common.save_trajectory_as_json_file",
)  # fmt: skip


class AgentJetJob:
    """The training values that a client asks for. Arguments override the YAML file.

    Each value is readable as an attribute. The server chooses those that are unset.
    """

    def __init__(self, base_yaml_config: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        vars(self).update(base_yaml_config=base_yaml_config, _given={})
        from_file = flatten_attributes(_read_yaml(Path(base_yaml_config))) if base_yaml_config else {}
        values = {name: from_file.pop(key, None) for name, (key, _) in _ARGUMENTS.items()}
        for name, value in arguments.items():
            values[name] = values.get(name) if value is None else value
        for name, value in values.items():
            setattr(self, name, value)
        if ignored := _check_other_keys(from_file):
            logger.warning("These keys of %s have no effect here: %s.", base_yaml_config, ", ".join(ignored))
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
        if name == "lora_target_modules" and value not in (None, "all-linear"):
            raise InputError(
                f"{name}: {value!r} cannot be honoured: LoRA adapts every linear layer but the head. "
                "Set it to 'all-linear'."
            )
        if name == "backbone" and value == "debug":
            raise InputError("backbone: 'debug' cannot be honoured: a server really trains. Leave it out.")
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


def _check_other_keys(given: dict[str, Any]) -> list[str]:
    """Raises for the keys that cannot be honoured, and returns the keys that are ignored."""
    ignored, problems = [], []
    for key, value in given.items():
        if value is None:
            continue
        refusal = f"ajet.{key}: {value!r} cannot be honoured"
        if key in _SERVER_KEYS:
            ours, usual = _SERVER_KEYS[key]
            if value != usual and (usual, value) != (0, -1):  # AgentJet's "none"
                problems.append(f"{refusal}: a job cannot set it. Leave it out, and give {ours} to `agl serve`.")
        elif key in _FIXED:
            if value not in _FIXED[key]:
                problems.append(f"{refusal}: agl-ray has no such choice. Set it to {_FIXED[key][0]!r}.")
        elif any(fnmatchcase(key, each) for each in _WITHOUT_EFFECT):
            ignored.append(key)
        else:
            problems.append(
                f"ajet.{key}: it may change the result, and agl-ray has nothing for it. Check it, or leave it out."
            )
    if problems:
        raise InputError("\n".join(problems))
    return ignored


def _read_yaml(path: Path) -> dict[str, Any]:
    whole = read_tree(path)
    if not isinstance(tree := whole.get("ajet"), dict):
        raise InputError(
            f"base_yaml_config: {path} has no keys under `ajet:`. Give agl-ray's own config to `agl serve`."
        )
    # `hydra` and `defaults` only locate AgentJet's defaults. AgentJet would hand any other section to its trainer.
    if others := [str(name) for name in whole if name not in ("ajet", "hydra", "defaults")]:
        raise InputError(
            f"base_yaml_config: {', '.join(others)} in {path} cannot be honoured: only the keys under `ajet:` are "
            "read. Leave the others out, and give what they set to `agl serve`."
        )
    return tree
