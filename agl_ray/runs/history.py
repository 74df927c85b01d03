"""`history.json`: what a run trains, its settings, each change to them with its step, and which scores compare."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agl_ray.config import Config
from agl_ray.config.load import PRIVATE_KEYS
from agl_ray.config.schema import AGENT_KEYS, WHOLE_KEYS
from agl_ray.config.sources import sources_of
from agl_ray.litagent.source import source_of
from agl_ray.model.files import weights_digest
from agl_ray.runs import scores
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import AlgorithmTraits, Metrics

_RAY_UPLOAD = re.compile(r"/[^\"]*/_ray_pkg_\w+/")
_FROM_CLIENTS = "the episodes of a swarm"
AGENT_CODE, VAL_TASKS = "the agent's code", "the validation tasks"
SOURCE_AGENTS = "the settings of the sources' agents"
_PATH_KEYS = ("data.train", "data.val", "run.dir")  # Project records their contents instead
# After a change to one of these, a score no longer means what the earlier ones did.
SCORE_KEYS = (
    AGENT_CODE, VAL_TASKS, "agent", "agent_config", "command", "models", "sampler.val_temperature",
    "sampler.max_tokens", "sampler.max_context", "rollout.timeout_s", "rollout.reward_weights", SOURCE_AGENTS,
    "images.processor",
)  # fmt: skip
_TRAITS_IN_FIRST_RELEASE = {
    "ppo": AlgorithmTraits(uses_step_rewards=True, compares_within_groups=False),
    "gigpo": AlgorithmTraits(uses_step_rewards=True),
    "sft": AlgorithmTraits(compares_within_groups=False, imitates=True),
}


@dataclass(frozen=True)
class Project:
    """What a run trains: its agent, tasks and starting weights. A field that is None is unknown, and never differs."""

    agent: str | None = None
    agent_file: str | None = None
    agent_code: str | None = None
    tasks: str | None = None
    val_tasks: str | None = None
    weights: str | None = None

    @classmethod
    def of(cls, config: Config, agent: Any, tasks: Dataset[Any] | None, val_tasks: Dataset[Any] | None) -> "Project":
        """Describes a launch. A swarm's has no `tasks`."""
        source = source_of(agent) if agent is not None and tasks is not None else None
        return cls(
            agent=source.name if source else None,
            agent_file=without_upload_folder(source.file) if source and source.file else None,
            agent_code=source.digest if source else None,
            tasks=_FROM_CLIENTS if tasks is None else describe_tasks(tasks),
            val_tasks=None if val_tasks is None else describe_tasks(val_tasks),
            weights=weights_digest(config.model.name),
        )

    def differs(self, earlier: "Project", field: str) -> bool:
        then, now = getattr(earlier, field), getattr(self, field)
        return None not in (then, now) and then != now

    def why_another(self, earlier: "Project") -> str | None:
        """Why this is not the `earlier` project, or None if it is. Its code may have been edited, or moved."""
        if self.differs(earlier, "agent"):
            return f"its agent was {earlier.agent}, and is now {self.agent}"
        if self.differs(earlier, "agent_file") and self.differs(earlier, "agent_code"):
            return f"its agent was in {earlier.agent_file}, and {self.agent_file} has other code"
        if self.differs(earlier, "tasks"):
            return f"it trained on {earlier.tasks}, and these are {self.tasks}"
        if self.differs(earlier, "weights"):
            return "it began with other weights than model.name has now"
        return None


def without_upload_folder(text: str) -> str:
    """A Ray job's files are in a new folder whenever one of them has changed."""
    return _RAY_UPLOAD.sub("", text)


def describe_tasks(tasks: Dataset[Any]) -> str:
    return "; ".join(
        f"{source.name}, of weight {source.weight:g}: {_digest(source.tasks)}" if source.name else _digest(source.tasks)
        for source in sources_of(tasks)
    )


def _digest(tasks: Dataset[Any]) -> str:
    """It ignores their order, since a program may shuffle its tasks."""
    texts = (json.dumps(tasks[index], sort_keys=True) for index in range(len(tasks)))
    total = sum(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) for text in texts)
    return f"{len(tasks)} tasks with the digest {total % 2**48:012x}"


@dataclass(frozen=True)
class Change:
    """A setting, the agent's code or the validation tasks, as they changed between two launches."""

    step: int  # the first that it applies to
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        if self.is_private:
            return f"{self.key} changed"
        return f"{self.key} changed from {json.dumps(self.before)} to {json.dumps(self.after)}"

    @property
    def is_private(self) -> bool:
        """Whether its values are only digests."""
        return self.key in (AGENT_CODE, VAL_TASKS, SOURCE_AGENTS, *PRIVATE_KEYS)

    def is_under(self, keys: Collection[str]) -> bool:
        return self.key in keys or self.key.partition(".")[0] in keys

    @property
    def alters_scores(self) -> bool:
        return self.is_under(SCORE_KEYS) or self.key.startswith("data.val.")  # a source's weight


@dataclass(frozen=True)
class History:
    """The contents of `history.json`."""

    project: Project
    settings: dict[str, Any]  # the newest, by dotted key
    traits: AlgorithmTraits
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> "History":
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            changes = [Change(**each) for each in stored["changes"]]
            return cls(Project(**stored["project"]), stored["settings"], AlgorithmTraits(**stored["traits"]), changes)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{file} is damaged ({error!r}). Delete it to go on without the record of earlier changes."
            ) from None

    @classmethod
    def of_first_release(cls, tree: dict[str, Any]) -> "History":
        """A folder of release 0.1.0 has no history, only the config `tree` of its last launch."""
        traits = _TRAITS_IN_FIRST_RELEASE.get(tree["algorithm"]["name"], AlgorithmTraits())
        return cls(Project(), settings_of(tree), traits)

    def changes_to(self, project: Project, settings: dict[str, Any], step: int) -> list[Change]:
        known = (key for key in settings if key in self.settings)
        changes = [Change(step, key, self.settings[key], settings[key]) for key in known]
        for key, name in ((AGENT_CODE, "agent_code"), (VAL_TASKS, "val_tasks")):
            if project.differs(self.project, name):
                changes.append(Change(step, key, getattr(self.project, name), getattr(project, name)))
        return [change for change in changes if change.before != change.after]

    def continued(self, now: "History", first_step: int) -> "History":
        """The history after a launch whose first new step is `first_step`. Later steps are done again."""
        earlier = [replace(change, step=min(change.step, first_step)) for change in self.changes]
        changes = earlier + self.changes_to(now.project, now.settings, first_step)
        project = replace(self.project, **{name: value for name, value in vars(now.project).items() if value})
        return History(project, self.settings | now.settings, now.traits, changes)

    def settings_at(self, step: int) -> dict[str, Any]:
        return self.settings | {each.key: each.before for each in reversed(self.changes) if each.step > step}

    def agent_code_at(self, step: int) -> str | None:
        later = (each.before for each in self.changes if each.key == AGENT_CODE and each.step > step)
        return next(later, self.project.agent_code)

    def comparable_with(self, step: float, steps: Sequence[Metrics]) -> list[Metrics]:
        """The steps whose scores were measured in the same way as that of `step`."""
        edges = self.score_changes
        return [each for each in steps if all((each["step"] < edge) == (step < edge) for edge in edges)]

    def scores_of(self, steps: Sequence[Metrics], mode: str) -> dict[int, scores.Score]:
        """The scores by step. Only comparable steps share a failure floor, so an edit rewrites no earlier score."""
        found: dict[int, scores.Score] = {}
        for first in sorted({0, *self.score_changes}):
            alike = self.comparable_with(first, steps)
            floor = scores.Floor.of(self.settings.get("rollout.failure_reward"), mode, alike)
            found |= {int(step["step"]): score for step in alike if (score := scores.score_of(step, mode, floor))}
        return found

    def best_step(self, steps: Sequence[Metrics], among: Collection[int], since: int | None = None) -> int | None:
        """The best validated step. By default, a score whose meaning has changed since counts only if all have."""
        candidates = [step for step in steps if step["step"] in among and "val/reward" in step]
        first = self.comparable_since if since is None else since
        if not any(step["step"] >= first for step in candidates):
            first = 0
        steps, candidates = ([step for step in each if step["step"] >= first] for each in (steps, candidates))
        return scores.best_step(candidates, scores.Floor.of(self.settings.get("rollout.failure_reward"), "val", steps))

    def best_checkpoints(self, steps: Sequence[Metrics], among: Collection[int]) -> set[int]:
        """The best step, and the one with the highest score of all, which an edit to the agent must not remove."""
        return {step for since in (None, 0) if (step := self.best_step(steps, among, since))}

    @property
    def score_changes(self) -> list[int]:
        """The steps from which scores are measured differently."""
        return [change.step for change in self.changes if change.alters_scores]

    @property
    def comparable_since(self) -> int:
        """The first step whose score was measured as the newest is."""
        return max(self.score_changes, default=0)


def settings_of(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A config's values by dotted key. One that may hold a secret is there only as a digest."""
    values = {key: tree[key] for key in WHOLE_KEYS}
    if not isinstance(values["agent"], list):  # the project knows this agent, wherever its file is
        del values["agent"]
    for section in (name for name in tree if name not in (*WHOLE_KEYS, "first_stage")):
        values |= {f"{section}.{name}": value for name, value in (tree[section] or {}).items()}
    values["algorithm.name"] = Path(values["algorithm.name"]).name  # likewise a user's class
    values |= _settings_of_sources(tree["data"] or {})
    settings = {}
    for key in (key for key in values if key not in _PATH_KEYS):
        text = without_upload_folder(json.dumps(values[key], sort_keys=True))
        is_private = key in (*PRIVATE_KEYS, SOURCE_AGENTS)
        settings[key] = digest_of(text) if is_private else json.loads(text)
    return settings


def digest_of(setting: str) -> str:
    return hashlib.sha256(setting.encode()).hexdigest()[:16]


def _settings_of_sources(data: Mapping[str, Any]) -> dict[str, Any]:
    settings, agents = {}, {}
    for key, sources in data.items():
        for name, source in sources.items() if isinstance(sources, dict) else ():
            settings[f"data.{key}.{name}.weight"] = source["weight"]
            if agent := source["agent"]:  # as at the top, the project knows one that is no command
                agents[name] = {each: source[each] for each in AGENT_KEYS if each != "agent" or isinstance(agent, list)}
    return settings | ({SOURCE_AGENTS: agents} if agents else {})
