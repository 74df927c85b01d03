"""Training on our learner, from a config written for verl."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from agl_ray.algorithm.verl.translate import in_verl_terms, translate
from agl_ray.algorithm.weight_training import WeightTraining, algorithm_of_tree
from agl_ray.config import ConfigSource
from agl_ray.config.load import read_tree, search_folders, with_overrides
from agl_ray.config.tasks import check_tasks
from agl_ray.contrib import EnvAgentLightningTrainer, EnvAgentModeDaemon
from agl_ray.llm_proxy.policy_endpoint import read_max_context
from agl_ray.runs.folder import lasting_folder
from agl_ray.training.backend import MemoryHandle, MemorySpec
from agl_ray.training.launch import with_tasks_of_config
from agl_ray.training.rl.objective import LossTerm
from agl_ray.training.spec import RunSpec
from agl_ray.training.step import Step
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import Advantages, Group


class VERL(WeightTraining):
    """Runs the algorithm that a verl config names. `overrides` are `key=value`, as on the command line."""

    def __init__(
        self, config: ConfigSource, trainer_cls: Any = None, daemon_cls: Any = None, *, overrides: Sequence[str] = ()
    ) -> None:
        if trainer_cls not in (None, EnvAgentLightningTrainer):
            raise InputError(
                "trainer_cls: there is no verl trainer here to replace. To change the advantages, subclass agl.VERL "
                "and override `advantages`; for a loop of your own, write an agl.Algorithm."
            )
        if daemon_cls not in (None, EnvAgentModeDaemon):
            raise InputError(
                "daemon_cls: there is no daemon here: the store and the proxy do its work. Choose the calls to train "
                "on with the adapter's agent_match, and the reward with agl.emit_reward."
            )
        self._translation = translate(read_tree(config, overrides), _gpus_exist())
        if trainer_cls or daemon_cls:  # such a launcher counts its environments in workers
            self._translation.tree["rollout"].setdefault("concurrency", 1)
        try:
            self._native = algorithm_of_tree(self._translation.tree, search_folders(config), strict=False)
        except InputError as error:
            raise InputError(in_verl_terms(str(error))) from None
        self.config, self.traits, self.folders = self._native.config, self._native.traits, self._native.folders
        if ignored := self._translation.ignored:
            self.notes = [f"Ignored, as keys of verl's own machinery or of your program: {', '.join(ignored)}."]

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        return self._native.advantages(groups)

    def critic_loss(self) -> LossTerm | None:
        return self._native.critic_loss()

    def memory(self) -> MemorySpec | None:
        return self._native.memory()

    def checked_spec(self, spec: RunSpec) -> RunSpec:
        return self._native.checked_spec(spec)

    def prepare_task(self, task: Any, step: int) -> Any:
        return self._native.prepare_task(task, step)

    async def process_batch(self, groups: list[Group], step: Step, memory: MemoryHandle | None) -> list[Group]:
        return await self._native.process_batch(groups, step, memory)

    def with_steps(self, steps: int) -> Self:
        other = super().with_steps(steps)
        other._translation = replace(self._translation, epochs=None)  # or they would decide again
        return other

    def prepare_run(self, spec: RunSpec) -> RunSpec:
        spec = with_tasks_of_config(spec)
        config, tasks, changes = self.config, spec.tasks, {}
        check_tasks("data.train", tasks)
        if spec.val_tasks is not None:
            check_tasks("data.val", spec.val_tasks)
            spec = replace(spec, val_tasks=_WithIds(spec.val_tasks, "val"))
        if not self._translation.may_resume and Path(folder := lasting_folder(config.run.dir), "run.json").exists():
            raise InputError(f"trainer.resume_mode: it is 'disable', but {folder} holds a run. Name a new folder.")
        if self._translation.epochs:
            if len(tasks) < config.train.batch_size:
                raise InputError(
                    f"data.train_batch_size: {config.train.batch_size} is more than the {len(tasks)} tasks."
                )
            steps = self._translation.epochs * (len(tasks) // config.train.batch_size)
            if "steps" in self._translation.tree["train"]:  # verl ends at whichever limit comes first
                steps = min(steps, config.train.steps)
            changes["train.steps"] = steps
        if ratio := self._translation.warmup_ratio:
            changes["train.warmup_steps"] = int(ratio * changes.get("train.steps", config.train.steps))
        if wanted := config.sampler.max_context:  # verl's lengths are limits, which a smaller model need not reach
            changes["sampler.max_context"] = min(wanted, read_max_context(config.model.name, None))
        self.config = with_overrides(config, changes)
        return super().prepare_run(replace(spec, tasks=_WithIds(tasks, "train")))


class _WithIds:
    """Gives each task that is a dict the `data_id` that such programs may read."""

    def __init__(self, tasks: Dataset[Any], name: str) -> None:
        self._tasks, self._name = tasks, name

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> Any:
        task = self._tasks[index]
        return {"data_id": f"{self._name}-{index}"} | task if isinstance(task, dict) else task


def _gpus_exist() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray.cluster_resources().get("GPU") if ray and ray.is_initialized() else shutil.which("nvidia-smi"))
