"""`history.json`: a run's project, its settings, and each change to them with its step."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from agl_ray.config import Config
from agl_ray.config.load import PRIVATE_KEYS, config_keys
from agl_ray.loop.project import Project, without_upload_folder
from agl_ray.types import InputError
from agl_ray.types.training import Metrics

AGENT_CODE, VAL_TASKS = "the agent's code", "the validation tasks"
_PLACES = ("data.train", "data.val", "run.dir")  # the project knows what is in them
# After a change to one of these, a score no longer means what the earlier ones did.
_SCORE_KEYS = (
    AGENT_CODE, VAL_TASKS, "agent", "agent_config", "command", "models", "sampler.val_temperature",
    "sampler.max_tokens", "sampler.max_context", "rollout.timeout_s",
)  # fmt: skip


@dataclass(frozen=True)
class Change:
    step: int  # the first that it applies to
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        if self.key in (AGENT_CODE, VAL_TASKS, *PRIVATE_KEYS):
            return f"{self.key} changed"
        return f"{self.key} changed from {json.dumps(self.before)} to {json.dumps(self.after)}"

    def is_under(self, keys: Collection[str]) -> bool:
        return self.key in keys or self.key.partition(".")[0] in keys

    @property
    def alters_scores(self) -> bool:
        return self.is_under(_SCORE_KEYS)


@dataclass(frozen=True)
class History:
    project: Project
    settings: dict[str, Any]  # the newest, by dotted key
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> "History":
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            return cls(Project(**stored["project"]), stored["settings"], [Change(**each) for each in stored["changes"]])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{file} is damaged ({error!r}). Delete it to go on without the record of earlier changes."
            ) from None

    def dumps(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def changes_to(self, project: Project, settings: dict[str, Any], step: int) -> list[Change]:
        known = (key for key in settings if key in self.settings)
        changes = [Change(step, key, self.settings[key], settings[key]) for key in known]
        for key, name in ((AGENT_CODE, "agent_code"), (VAL_TASKS, "val_tasks")):
            if project.differs(self.project, name):
                changes.append(Change(step, key, getattr(self.project, name), getattr(project, name)))
        return [change for change in changes if change.before != change.after]

    def continued(self, project: Project, settings: dict[str, Any], first_step: int) -> "History":
        """For a launch whose first new step is `first_step`. Later steps of earlier launches are done again."""
        earlier = [replace(change, step=min(change.step, first_step)) for change in self.changes]
        changes = earlier + self.changes_to(project, settings, first_step)
        return History(project.completed_from(self.project), self.settings | settings, changes)

    def settings_at(self, step: int) -> dict[str, Any]:
        return self.settings | {each.key: each.before for each in reversed(self.changes) if each.step > step}

    def comparable_with(self, step: float, steps: Sequence[Metrics]) -> list[Metrics]:
        """Those whose scores were measured as that step's."""
        edges = [change.step for change in self.changes if change.alters_scores]
        return [each for each in steps if all((each["step"] < edge) == (step < edge) for edge in edges)]

    @property
    def comparable_since(self) -> int:
        """The first step whose score was measured as the newest is."""
        return max((change.step for change in self.changes if change.alters_scores), default=0)


def settings_of(config: Config) -> dict[str, Any]:
    """By dotted key. One that may hold a secret is there only as a digest."""
    tree, settings = config.model_dump(mode="json"), {}
    if isinstance(config.agent, str | None):  # the project knows this one, wherever its file is
        del tree["agent"]
    for key, _ in config_keys():
        section, _, name = key.partition(".")
        if key in _PLACES or section not in tree:
            continue
        value = tree[section][name] if name else tree[section]
        text = without_upload_folder(json.dumps(value, sort_keys=True))
        settings[key] = hashlib.sha256(text.encode()).hexdigest()[:16] if key in PRIVATE_KEYS else json.loads(text)
    return settings
