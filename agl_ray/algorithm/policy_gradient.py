"""What the algorithms that train weights on Ray share: check the inputs, start the backend, run the loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from agl_ray.config import Config, ConfigSource, load_config
from agl_ray.config.tasks import check_tasks
from agl_ray.litagent.copies import copy_agent
from agl_ray.litagent.imports import resolve_agent
from agl_ray.loop.blocking import run_coroutine
from agl_ray.loop.launch import launch
from agl_ray.loop.loop import train
from agl_ray.loop.run_folder import RunFolder, read_json
from agl_ray.loop.terminal import Terminal
from agl_ray.types import Dataset
from agl_ray.types.training import Credit, Group


class PolicyGradient(ABC):
    def __init__(self, config: ConfigSource) -> None:
        """`config` is the config tree, as a path, a dict or OmegaConf. It is checked at once."""
        self.config = load_config(config)

    @abstractmethod
    def assign_credit(self, groups: Sequence[Group]) -> dict[str, Credit]:
        """The rollouts to train on, by id."""

    def fit(self, agent: Any, tasks: Dataset[Any], val_tasks: Dataset[Any] | None) -> None:
        # The checks go from cheap to costly, and so do the imports.
        check_tasks("data.train", tasks)
        if val_tasks is not None:
            check_tasks("data.val", val_tasks)
        _, shared = copy_agent(resolve_agent(agent))

        from agl_ray.cluster.jobs import lasting_folder
        from agl_ray.cluster.placement import check_engine
        from agl_ray.cluster.worker_actor import PackedAgent

        check_engine(self.config)
        packed = PackedAgent.of(agent)
        max_context = _check_model(self.config)
        run = RunFolder(lasting_folder(self.config.run.dir))
        config = self.config.model_copy(update={"run": self.config.run.model_copy(update={"dir": str(run.path)})})

        from agl_ray.cluster.backend import ray_backend

        with Terminal(config.train.steps) as terminal:
            with launch(run, config) as notes:
                terminal.say("\n".join([f"Run folder: {run.path}", *notes]))
                if shared:
                    terminal.warn_once("shared", f"Rollouts share what of the agent cannot be copied: {shared}.")
                if resumed_at := run.checkpoints.newest_step():
                    terminal.say(f"It has a checkpoint of step {resumed_at} of {config.train.steps}.")
                if not run.is_finished(config.train.steps, val_tasks is not None):
                    with ray_backend(config, run, packed, max_context, terminal) as backend:
                        run_coroutine(train(config, self.assign_credit, tasks, val_tasks, backend, run, terminal))
            terminal.finish(read_json(run.summary), run.path)


def _check_model(config: Config) -> int:
    """Fetches the model, its weights last. Returns its context length."""
    from agl_ray.model.files import model_folder

    folder = model_folder(config.model.name, weights=False)

    from agl_ray.chat import ChatCodec

    codec = ChatCodec(folder, config.sampler.max_context)
    model_folder(config.model.name)
    return codec.max_context
