"""What a run trains: its agent, its tasks and its starting weights. A run folder holds one project."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from agl_ray.config import Config
from agl_ray.litagent.source import source_of
from agl_ray.model.files import weights_digest
from agl_ray.types import Dataset

_RAY_UPLOAD = re.compile(r"/[^\"]*/_ray_pkg_\w+/")
_FROM_CLIENTS = "the episodes of a swarm"


@dataclass(frozen=True)
class Project:
    """What is None is not known, such as the agent of outside runners, and so never differs."""

    agent: str | None = None
    agent_file: str | None = None
    agent_code: str | None = None
    tasks: str | None = None
    val_tasks: str | None = None
    weights: str | None = None

    @classmethod
    def of(cls, config: Config, agent: Any, tasks: Dataset[Any] | None, val_tasks: Dataset[Any] | None) -> "Project":
        """Without `tasks`, it is a swarm's."""
        source = source_of(agent) if agent is not None and tasks is not None else None
        return cls(
            agent=source.name if source else None,
            agent_file=without_upload_folder(source.file) if source and source.file else None,
            agent_code=source.digest if source else None,
            tasks=_FROM_CLIENTS if tasks is None else _describe(tasks),
            val_tasks=None if val_tasks is None else _describe(val_tasks),
            weights=weights_digest(config.model.name),
        )

    def differs(self, earlier: "Project", field: str) -> bool:
        then, now = getattr(earlier, field), getattr(self, field)
        return None not in (then, now) and then != now

    def why_another(self, earlier: "Project") -> str | None:
        """None if it is the same project. Its code may have been edited, or moved."""
        if self.differs(earlier, "agent"):
            return f"its agent was {earlier.agent}, and is now {self.agent}"
        if self.differs(earlier, "agent_file") and self.differs(earlier, "agent_code"):
            return f"its agent was in {earlier.agent_file}, and {self.agent_file} has other code"
        if self.differs(earlier, "tasks"):
            return f"it trained on {earlier.tasks}, and these are {self.tasks}"
        if self.differs(earlier, "weights"):
            return "it began with other weights than model.name has now"
        return None

    def completed_from(self, earlier: "Project") -> "Project":
        return Project(**{field: value or getattr(earlier, field) for field, value in vars(self).items()})


def without_upload_folder(text: str) -> str:
    """A Ray job's files are in a new folder whenever one of them has changed."""
    return _RAY_UPLOAD.sub("", text)


def _describe(tasks: Dataset[Any]) -> str:
    """The same for any order, since a program may shuffle its tasks."""
    texts = (json.dumps(tasks[index], sort_keys=True) for index in range(len(tasks)))
    total = sum(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) for text in texts)
    return f"{len(tasks)} tasks with the digest {total % 2**48:012x}"
