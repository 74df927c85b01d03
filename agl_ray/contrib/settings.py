"""Reads the `agent_config` and the tasks of the agents that we ship."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agl_ray.config.load import read_tree
from agl_ray.types import InputError

Settings = TypeVar("Settings", bound=BaseModel)


def read_agent_config(schema: type[Settings], source: Any) -> Settings:
    """`source` is a dict, an OmegaConf tree or a path."""
    try:
        return schema.model_validate(read_tree({} if source is None else source))
    except ValidationError as error:
        problem, section = error.errors()[0], schema
        reason = problem["msg"]
        if problem["type"] == "extra_forbidden":
            for name in problem["loc"][:-1]:
                section = section.model_fields[str(name)].annotation  # type: ignore[assignment]
            reason = f"unknown key. The keys here are: {', '.join(section.model_fields)}"
        raise InputError(f"agent_config.{'.'.join(map(str, problem['loc']))}: {reason}.") from None


def seed_of(task: Any) -> int:
    if not (isinstance(task, dict) and type(seed := task.get("seed")) is int and seed >= 0):
        raise ValueError('it must be like {"seed": 7}. A source with `seeds: 1000` in place of a path has such tasks')
    return seed
