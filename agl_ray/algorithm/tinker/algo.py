"""Runs a Tinker program: on a Tinker service if there is one, and otherwise on our own learner."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from agl_ray.algorithm.tinker.config import Config, to_native
from agl_ray.algorithm.tinker.env import choose_tasks
from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config.schema import WorkersConfig
from agl_ray.llm_proxy import LLMProxy
from agl_ray.runs.folder import RunFolder
from agl_ray.training.backend import Backend
from agl_ray.training.launch import ray_backend
from agl_ray.training.rl.advantages import grpo_advantages
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.types import InputError
from agl_ray.types.training import Advantages, Group, scored

_SERVICE_VARIABLES = ("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD", "TINKER_BASE_URL")
_WITHOUT_EFFECT = ("compute_post_kl", "enable_trace", "wandb_project", "wandb_name")


class Tinker(WeightTraining):
    """Trains as a Tinker program's `Config` says."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise InputError(f"Tinker takes an agl_ray.algorithm.tinker.Config, not {type(config).__name__}.")
        self.tinker_config = config
        self.config = to_native(config, config.dataset_builder.batch_size, WorkersConfig().workers)  # checks it at once

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        """A rollout's reward is here the sum over its calls."""
        advantages: Advantages = {}
        for group in groups:
            summed = [replace(each, reward=each.summed_reward) for each in scored(group)]
            found = grpo_advantages(summed, divide_by_std=False, intrinsic_coef=0)
            # A group of equal rewards still has a KL term, and a place in a substep.
            if any(found.values()) or not self.tinker_config.remove_constant_reward_groups:
                advantages |= found
        return advantages

    def with_steps(self, steps: int) -> Self:
        raise InputError("steps: Tinker's steps follow from its data set and epochs. Change those, and start it again.")

    def launch(self, spec: RunSpec, controls: RunControls | None = None) -> RunFolder:
        if RunFolder(Path(self.config.model.name)).exists():
            raise InputError("model_name: it is a run. Write its model with `agl export`, and name that folder.")
        return super().launch(spec, controls)

    def prepare_run(self, spec: RunSpec) -> RunSpec:
        given = self.tinker_config
        tasks, val_tasks = choose_tasks(given.dataset_builder, spec.tasks, spec.val_tasks)
        self.config = to_native(given, len(tasks), spec.overrides.get("rollout.workers") or WorkersConfig().workers)
        self._on_service = bool(given.base_url or any(map(os.environ.get, _SERVICE_VARIABLES)))
        self._check_arguments(spec.overrides.get("algorithm.agent_match"))
        self.notes = [
            "A Tinker service samples and trains."
            if self._on_service
            else "There is no TINKER_API_KEY and no base_url, so this trains on the local Ray learner.",
            f"The model's chat template stands in for the renderer {given.renderer_name!r}.",
            *(f"Ignored: {key}." for key in _WITHOUT_EFFECT if getattr(given, key)),
        ]
        proxy = spec.llm_proxy or LLMProxy(given.llm_proxy_port, num_retries=given.llm_proxy_retry_attempts)
        spec = replace(
            spec, tasks=tasks, val_tasks=val_tasks, llm_proxy=proxy, backend=self._backend, shares_folder=True
        )
        return super().prepare_run(spec)

    def _check_arguments(self, agent_match: str | None) -> None:
        given = self.tinker_config
        if self._on_service and given.train_temperature != 1:
            raise InputError(
                f"train_temperature: {given.train_temperature} cannot be honoured, since a Tinker service trains on "
                "logprobs at temperature 1, which would bias the update. Set it to 1, or train on the local learner."
            )
        if given.adapter_agent_match and agent_match not in (None, given.adapter_agent_match):
            raise InputError(
                f"adapter_agent_match: it is {given.adapter_agent_match!r}, but the adapter or the agent chooses "
                f"{agent_match!r}. Set only one of them."
            )

    def _backend(self, spec: RunSpec, run: RunFolder) -> Backend:
        given, checkpoint = self.tinker_config, run.checkpoints.newest()
        if checkpoint and (checkpoint / "tinker.json").exists() != self._on_service:
            began = "locally" if self._on_service else "on a Tinker service"
            raise InputError(
                f"log_path: the run in {run.path} was trained {began}. Resume it there, or name a new folder."
            )
        if not self._on_service:
            if given.load_checkpoint_path:
                raise InputError(
                    "load_checkpoint_path: only a Tinker service can load it. Set TINKER_API_KEY, "
                    "or give an exported model's folder as model_name."
                )
            return ray_backend(spec, run)
        from agl_ray.training.backends.tinker.backend import TinkerBackend
        from agl_ray.training.backends.tinker.learner import TinkerSettings

        settings = TinkerSettings(
            model_name=given.model_name,
            lora_rank=given.lora_rank,
            learning_rate=given.learning_rate,
            loss_fn=given.loss_fn,
            kl_penalty_coef=given.kl_penalty_coef,
            seed=spec.config.run.seed,
            load_checkpoint_path=given.load_checkpoint_path,
        )
        return TinkerBackend(spec, run, given.base_url, settings)
