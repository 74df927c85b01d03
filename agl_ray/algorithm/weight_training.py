"""The base class of the algorithms that train weights, and finding the one that a config names."""

import copy
import textwrap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from agl_ray.adapter import LlmProxyTraceToTriplet, TracerTraceToTriplet
from agl_ray.algorithm.base import Algorithm
from agl_ray.algorithm.first_stage import after_first_stage, first_stage_spec, first_stage_tree
from agl_ray.algorithm.judge import Judge
from agl_ray.config import Config, ConfigSource
from agl_ray.config.algorithm_keys import AlgorithmKeys, schema_with
from agl_ray.config.load import bad_value, check_tree, load_config, read_tree, search_folders, with_overrides
from agl_ray.config.schema import Section
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.training.algorithm import TrainingAlgorithm
from agl_ray.training.judging import GroupReward
from agl_ray.training.launch import launch, with_checked_inputs
from agl_ray.training.run_models import start_taken_from, with_model_to_train
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.types import Dataset, InputError
from agl_ray.utils.imports import import_named

_BUILT_IN: dict[str, type["WeightTraining"]] = {}


class WeightTraining(Algorithm, TrainingAlgorithm):
    """Loads the config with the keys that the class declares, and trains through the launcher."""

    name = "grpo"  # its `algorithm.name`
    Settings: ClassVar[type[Section]] = Section  # its own config keys
    section = "algorithm"  # where those keys go
    defaults: ClassVar[dict[str, Any]] = {}  # its own, for shared keys under `algorithm`
    notes: Sequence[str] = ()  # shown as the run starts
    folders: Sequence[Path] = ()  # where the files and modules that its config names are looked for

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and cls.__module__.startswith("agl_ray."):
            _BUILT_IN[cls.name] = cls

    def __init__(self, config: ConfigSource) -> None:
        """`config` is the config tree, as a path, a dict or OmegaConf. It is checked at once."""
        self.config = load_config(config, self._name_override(config), self.schema())
        self.folders = search_folders(config)
        settings = self.config.algorithm
        if self.traits.compares_within_groups and settings.group_size < 2:
            reason = "this algorithm compares the rollouts of a task, so it needs 2 or more"
            raise bad_value(self.config, "algorithm.group_size", reason)
        if settings.kl_in_reward and not self.critic_loss():
            reason = "only PPO has a reward for each token; leave the key out to have KL as a loss"
            raise bad_value(self.config, "algorithm.kl_in_reward", reason)
        if settings.advantage:
            self.traits = replace(self.traits, uses_step_rewards=True)

    @classmethod
    def schema(cls) -> type[Config]:
        """The config tree with the keys of the built-in algorithms, and of this one."""
        if not issubclass(cls.Settings, Section):
            raise InputError(f"{cls.__name__}.Settings must be a subclass of agl.Section.")
        named = list(_BUILT_IN.items())
        if cls not in (WeightTraining, *_BUILT_IN.values()):
            named += [(cls.name, cls), (cls.__name__, cls)]  # the second serves `algorithm.name: file.py:Class`
        return schema_with(
            tuple(
                AlgorithmKeys(name, each.section, each.Settings, tuple(each.defaults.items())) for name, each in named
            )
        )

    @property
    def settings(self) -> Any:
        """The config's section that has the keys of `Settings`."""
        return getattr(self.config, self.section)

    def group_reward(self) -> GroupReward | None:
        name = self.config.algorithm.group_reward
        if name == "judge":
            return Judge(self.config.judge)
        return import_named("algorithm.group_reward", name) if name else None

    def prepare_run(self, spec: RunSpec) -> RunSpec:
        return replace(super().prepare_run(spec), notes=[*spec.notes, *self.notes], folders=self.folders)

    def with_steps(self, steps: int) -> Self:
        return self._with_config(with_overrides(self.config, {"train.steps": steps}))

    def launch(self, spec: RunSpec, controls: RunControls | None = None) -> RunFolder:
        """Runs the config's first stage, if it has one, and then this run."""
        config = self.config if self.config.first_stage is None else self._run_first_stage(spec, controls)
        started = with_model_to_train(config)
        notes = [f"It starts from {started.model.name}."] if started.model.name != config.model.name else []
        return launch(self._with_config(started), replace(spec, config=started, notes=notes), controls)

    def _run_first_stage(self, spec: RunSpec, controls: RunControls | None) -> Config:
        """Returns the config of the run that follows. Once that has a checkpoint, the stage is left as it is."""
        config, first = self.config, _first_stage(self)
        stage, own = (RunFolder(lasting_folder(each.run.dir)) for each in (first.config, config))
        if not start_taken_from(stage, own):
            with_checked_inputs(self._with_config(config), spec)  # now, and not when the stage is over
            # To the owner, the run has begun only once its own components are up.
            unannounced = controls and replace(controls, began=threading.Event())
            first.launch(first_stage_spec(config, first.config, self.folders, spec), unannounced)
        return after_first_stage(config, stage)

    def _with_config(self, config: Config) -> Self:
        other = copy.copy(self)
        other.config = config
        return other

    def run(self, train_dataset: Dataset[Any] | None = None, val_dataset: Dataset[Any] | None = None) -> None:
        """Trains without a Trainer, and so with outside runners."""
        overrides = overrides_of(self._adapter)
        self.launch(
            RunSpec(
                self.config,
                train_dataset,
                val_dataset,
                overrides=overrides,
                store=self._store,
                llm_proxy=self._llm_proxy,
            ),
        )

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """What a Trainer has bound to it is not pickled."""
        return {key: value for key, value in vars(self).items() if key not in Algorithm.__annotations__}

    def _name_override(self, config: ConfigSource) -> list[str]:
        """The class names the algorithm. A config that names the default one serves every class."""
        section, own = read_tree(config).get("algorithm"), type(self).__name__
        written = section.get("name", self.name) if isinstance(section, dict) else self.name
        if str(written).endswith(f":{own}"):
            return []
        if written not in (self.name, WeightTraining.name):
            raise InputError(
                f"algorithm.name: the config says {written}, but the class is {own}. "
                "Use the class of that name, or leave the key out."
            )
        if written != self.name:
            self.notes = [f"The algorithm is {own}, the class, in place of the config's {written}."]
        return [f"algorithm.name={self.name}"]


def load_algorithm(source: ConfigSource, overrides: Sequence[str] = ()) -> WeightTraining:
    """The algorithm that a config names, with that config."""
    return algorithm_of_tree(read_tree(source, overrides, WeightTraining.schema()), search_folders(source))


def algorithm_of_tree(tree: Mapping[str, Any], folders: list[Path], *, strict: bool = True) -> WeightTraining:
    section = tree.get("algorithm")
    name = section.get("name", WeightTraining.name) if isinstance(section, dict) else WeightTraining.name
    kind = import_named("algorithm.name", name, folders) if ":" in str(name) else _BUILT_IN.get(str(name))
    if not (isinstance(kind, type) and issubclass(kind, WeightTraining)):
        raise InputError(
            f"algorithm.name: {name!r} will not do: it should be one of {', '.join(map(repr, _BUILT_IN))}, "
            "or a subclass of theirs as file.py:Class."
        )
    algorithm = kind(check_tree(tree, folders, kind.schema(), strict=strict))
    algorithm.folders = folders
    return algorithm


def _first_stage(algorithm: WeightTraining) -> WeightTraining:
    try:
        return algorithm_of_tree(first_stage_tree(algorithm.config), list(algorithm.folders))
    except InputError as error:
        raise InputError(textwrap.indent(str(error), "first_stage.")) from None


def overrides_of(adapter: Any, trained_agents: str | None = None) -> dict[str, Any]:
    """Training reads calls and rewards from the store, so only an adapter's `agent_match` can be honoured."""
    pattern, adapt = None, getattr(type(adapter), "adapt", None)
    if adapter is not None and adapt is not LlmProxyTraceToTriplet.adapt:
        usual, settings = TracerTraceToTriplet(), ("llm_call_match", "exclude_llm_call_in_reward", "reward_match")
        if adapt is not TracerTraceToTriplet.adapt or any(
            getattr(adapter, name) != getattr(usual, name) for name in settings
        ):
            raise InputError(
                f"adapter: this {type(adapter).__name__} would have no effect: an algorithm that trains weights uses "
                "only a TracerTraceToTriplet's agent_match. Shape rewards in the agent, or override `advantages`."
            )
        pattern = adapter.agent_match
    pattern = pattern or trained_agents
    return {"algorithm.agent_match": pattern} if pattern else {}
