"""Training on our learner, from a config written for verl."""

import copy
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.hosting import Hosting
from agl_ray.algorithm.registry import algorithm_of
from agl_ray.algorithm.verl.translate import in_verl_terms, translate
from agl_ray.algorithm.weight_training import WeightTraining, read_model
from agl_ray.config import ConfigSource, load_config
from agl_ray.config.load import check_tree, read_tree, search_folders
from agl_ray.config.tasks import check_tasks, load_tasks
from agl_ray.contrib import EnvAgentLightningTrainer, EnvAgentModeDaemon
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.training.rl.advantages import Advantages
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import Group


class VERL(WeightTraining):
    """`config` is a dict, an OmegaConf tree or a path. `overrides` are `key=value`, as on the command line."""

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
            self.config = check_tree(self._translation.tree, search_folders(config), strict=False)
        except InputError as error:
            raise InputError(in_verl_terms(str(error))) from None
        if ignored := self._translation.ignored:
            self.notes = [f"Ignored, as keys of verl's own machinery or of your program: {', '.join(ignored)}."]

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        return algorithm_of(self.config).advantages(groups)

    def with_steps(self, steps: int) -> WeightTraining:
        other = copy.copy(self)
        other._translation = replace(self._translation, epochs=None)  # or they would decide again
        return WeightTraining.with_steps(other, steps)

    def train_weights(self, hosting: Hosting, tasks: Any, val_tasks: Any) -> RunFolder:
        config, changes = self.config, []
        if tasks is None and config.data and config.data.train:
            tasks = load_tasks("data.train", config.data.train)
        if val_tasks is None and config.data and config.data.val:
            val_tasks = load_tasks("data.val", config.data.val)
        for key, each in (("data.train", tasks), *([("data.val", val_tasks)] if val_tasks is not None else [])):
            check_tasks(key, each)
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
            changes.append(f"train.steps={steps}")
        if wanted := config.sampler.max_context:  # verl's lengths are limits, which a smaller model need not reach
            changes.append(f"sampler.max_context={min(wanted, read_model(config.model.name, None).max_context)}")
        self.config = load_config(config, changes)
        val_tasks = None if val_tasks is None else _WithIds(val_tasks, "val")
        return super().train_weights(hosting, _WithIds(tasks, "train"), val_tasks)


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
