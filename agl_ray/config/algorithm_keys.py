"""Adds the keys that algorithms declare to the shared config tree."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import create_model

from agl_ray.config import Config
from agl_ray.config.schema import VARIANTS, AlgorithmConfig, Section


@dataclass(frozen=True)
class AlgorithmKeys:
    """What one algorithm declares."""

    name: str
    section: str  # `algorithm`, or a section of its own
    settings: type[Section]
    defaults: tuple[tuple[str, Any], ...]  # its own, for shared keys under `algorithm`


class _ExtendedConfig(Config):
    declared: ClassVar[tuple[AlgorithmKeys, ...]]

    def __reduce__(self) -> Any:
        """Its class is made at run time, so pickle cannot import it."""
        return _restore, (self.declared, self.model_dump())


@functools.cache
def schema_with(declared: tuple[AlgorithmKeys, ...]) -> type[Config]:
    """A tree with the keys of all these algorithms, so that one config file serves any of them."""
    bases: dict[str, list[type[Section]]] = defaultdict(list, algorithm=[AlgorithmConfig])
    for keys in declared:
        if keys.settings.model_fields and keys.settings not in bases[keys.section]:
            bases[keys.section].insert(0, keys.settings)  # before any that it inherits from
    sections: dict[str, Any] = {name: create_model(name, __base__=tuple(each)) for name, each in bases.items()}
    sections["algorithm"].defaults_of = VARIANTS | {keys.name: dict(keys.defaults) for keys in declared}
    fields: dict[str, Any] = {name: (section, _default_of(section)) for name, section in sections.items()}
    schema = create_model("Config", __base__=_ExtendedConfig, **fields)
    schema.declared = declared
    return schema


def _default_of(section: type[Section]) -> Any:
    """A section that has a required key is required itself."""
    return ... if any(field.is_required() for field in section.model_fields.values()) else section()


def _restore(declared: tuple[AlgorithmKeys, ...], tree: dict[str, Any]) -> Config:
    return schema_with(declared).model_validate(tree)
