"""Turns a file, a dict or an OmegaConf tree, plus `key=value` overrides, into a checked `Config`."""

import copy
import difflib
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from agl_ray.config.schema import AGENT_KEYS, VARIANTS, AlgorithmConfig, Config, Section, SourceConfig, locate
from agl_ray.config.secrets import map_texts, note_references
from agl_ray.config.text import read_as_utf8
from agl_ray.config.yaml_text import as_meant, refuse_runaway_references
from agl_ray.types import InputError

ConfigSource = Config | str | os.PathLike[str] | Mapping[str, Any] | DictConfig
MAX_CONFIG_BYTES = 2**20
# These may hold secrets.
PRIVATE_KEYS = (
    "agent", "agent_config", "models", "command.verifier", "command.env", "rollout.runtime_env", "store.url",
    "run.checkpoint_url", "teacher.api_base", "judge.api_base",
)  # fmt: skip
_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".jar")


def load_config(source: ConfigSource, overrides: Sequence[str], schema: type[Config]) -> Config:
    """Checks the tree, and makes the paths of local models, task files and agent files absolute."""
    return check_tree(read_tree(source, overrides, schema), search_folders(source), schema)


def with_overrides(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy with other values for these dotted keys."""
    return check_tree(with_values(config.model_dump(), changes), [], type(config))


def with_values(tree: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of an unchecked tree with these dotted keys set. A malformed section is left for the check to refuse."""
    changed = copy.deepcopy(dict(tree))
    for key, value in changes.items():
        section, name = key.split(".")
        if isinstance(changed.setdefault(section, {}), dict):
            changed[section][name] = value
    return changed


def read_tree(source: ConfigSource, overrides: Sequence[str] = (), schema: type[Config] = Config) -> dict[Any, Any]:
    """Reads the source and applies the overrides. Returns unchecked plain values, with references resolved."""
    if isinstance(source, Config):
        source = map_texts(source.model_dump(), _escaped)
    try:
        tree = _read(Path(source)) if isinstance(source, str | os.PathLike) else _plain(source)
        changes = OmegaConf.merge({}, *map(_override, overrides))
        written = _with_sections(OmegaConf.create(tree))
        _drop_outdated_defaults(written, changes, schema)
        for key in {"data.train", "data.val"} & {text.lstrip("+").partition("=")[0] for text in overrides}:
            OmegaConf.update(written, key, None)  # merged, the old sources would stay among the new
        merged = OmegaConf.merge(written, changes)
        refuse_runaway_references(unresolved := OmegaConf.to_container(merged))
        note_references(unresolved)
        values = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except (InterpolationKeyError, GrammarParseError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(
            f"{error.full_key or 'config'}: `${{...}}` refers to another key, and this one cannot be followed "
            f"({problem}). If it is only text, write `\\${{` in place of `${{`."
        ) from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError("The config is nested too deeply: it has sections, and keys in them.") from None
    assert isinstance(values, dict)
    return values


def check_tree(
    values: Mapping[Any, Any], folders: list[Path], schema: type[Config] = Config, *, strict: bool = True
) -> Config:
    """Checks plain values, and finds the files that they name in `folders`. Unless `strict`, "3" is a number too."""
    # A section with nothing under it is read as null by YAML.
    sections: dict[Any, Any] = {name: {} for name, field in schema.model_fields.items() if field.is_required()}
    sections |= {key: value for key, value in values.items() if value is not None}
    sections.pop("variables", None)  # they serve only references, which have been resolved
    try:
        config = schema.model_validate(sections, strict=None if strict else False, context={"folders": folders})
    except ValidationError as error:
        raise InputError(_explain(error, schema)) from None
    _check_variant(config.algorithm)
    return _check_agents_of_sources(_locate_inputs(config, folders))


def with_private_values(config: Config, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The config as a tree, with `change` applied to the values that may hold secrets."""
    tree = config.model_dump()
    if url := config.store.url:  # every command needs this URL, so only its password is removed
        tree["store"]["url"] = re.sub(r"//[^/]*@", "//", url)
    for key in set(PRIVATE_KEYS) - {"store.url"}:
        section, _, name = key.rpartition(".")
        place = tree[section] if section else tree
        place[name] = change(place[name])
    for source in _sources_in(tree):
        source |= {key: change(source[key]) for key in AGENT_KEYS}
    return tree


def _sources_in(tree: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [source for given in (tree["data"] or {}).values() if isinstance(given, dict) for source in given.values()]


def search_folders(source: ConfigSource) -> list[Path]:
    """Where a relative path or module is looked for: beside the file, then in the working folder."""
    beside = [Path(source).absolute().parent] if isinstance(source, str | os.PathLike) else []
    return [*beside, Path.cwd()]


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of the tree, with its field."""
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if inner:
            yield from config_keys(inner[0], f"{name}.")
        else:
            yield prefix + name, field


def _drop_outdated_defaults(tree: Any, changes: Any, schema: type[Config]) -> None:
    """Lets an overriding algorithm or variant use its own defaults, where a run's config.yaml lists the old ones."""
    written, changed = (OmegaConf.to_container(each).get("algorithm") for each in (tree, changes))  # type: ignore[union-attr]
    if not (isinstance(written, dict) and isinstance(changed, dict) and changed.keys() & {"name", "variant"}):
        return
    if written.keys() >= AlgorithmConfig.model_fields.keys():
        defaults = _defaults(schema.model_fields["algorithm"].annotation, written["name"], written["variant"])
        for key, default in defaults.items():
            if key not in ("name", "variant") and written[key] == default:
                del tree.algorithm[key]


def _defaults(section: Any, name: object, variant: object) -> dict[str, Any]:
    plain = {key: field.default for key, field in AlgorithmConfig.model_fields.items()}
    return plain | section.changed_defaults(name, variant)


def _check_variant(algorithm: AlgorithmConfig) -> None:
    without = _defaults(algorithm, algorithm.name, None)
    keys = [key for key, value in VARIANTS.get(algorithm.variant or "", {}).items() if value != without[key]]
    if keys and all(getattr(algorithm, key) == without[key] for key in keys):
        raise InputError(
            f"algorithm.variant: {algorithm.variant} would have no effect, since the config sets {', '.join(keys)} "
            "back to the usual values. Leave those keys out, or set algorithm.variant=null."
        )


def _check_agents_of_sources(config: Config) -> Config:
    for name, source in config.sources("val").items():
        if source.agent and source.agent_keys != config.sources_with_agents[name].agent_keys:
            raise InputError(
                f"data.val.{name}: its agent differs from that of data.train.{name}. "
                "Name the agent only once, or give the sources different names."
            )
    return config


def _read(path: Path) -> DictConfig:
    text = read_as_utf8(path, MAX_CONFIG_BYTES, "Is it really the config file?").decode()
    try:
        if not isinstance(yaml.compose(text, Loader=yaml.SafeLoader), yaml.MappingNode):
            raise InputError(f"{path} must hold keys and values, such as `model: {{name: ...}}`.")
        return typing.cast(DictConfig, OmegaConf.create(as_meant(text)))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def _with_sections(tree: DictConfig) -> DictConfig:
    """Moves each dotted key at the top, such as `train.steps: 3`, into its section."""
    values: Any = OmegaConf.to_container(tree)
    for dotted in [key for key in values if isinstance(key, str) and "." in key]:
        *sections, name = dotted.split(".")
        place = values
        for section in sections:
            if isinstance(place, dict):
                place[section] = {} if place.get(section) is None else place[section]
                place = place[section]
        if not isinstance(place, dict) or name in place:
            raise InputError(f"{dotted}: the config also sets it under `{sections[0]}`. Keep one of the two.")
        place[name] = values.pop(dotted)
    return OmegaConf.create(values)


def _escaped(text: str) -> str:
    """Escapes `${`, so that a value that is already resolved is not read as a reference again."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _plain(source: Any) -> Any:
    if isinstance(source, DictConfig):
        note_references(OmegaConf.to_container(source))
        return OmegaConf.to_container(source, resolve=True)
    if not isinstance(source, Mapping):
        raise InputError(f"A config is a path, a dict or an OmegaConf tree, not {type(source).__name__}.")
    return OmegaConf.create(dict(source))


def _override(text: str) -> DictConfig:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"{text!r} is not an override. Write key=value, such as train.steps=20.")
    name = key.lstrip("+")  # Hydra's mark of a new key
    try:
        return OmegaConf.from_dotlist([f"{name}={as_meant(value, name)}"])
    except yaml.YAMLError:
        raise InputError(f"{key}: the value in {text!r} is not valid YAML. Put it in quotes.") from None


def _explain(error: ValidationError, schema: type[Config]) -> str:
    fields = dict(config_keys(schema))
    problems: dict[str, str] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"][: 1 if problem["loc"][0] in fields else 2]))
        if key == "models" and problem["loc"][1:]:  # without its value, which may be a secret
            key, text = f"models.{problem['loc'][1]}", f"{_reason(problem, error)}."
        elif problem["loc"][0] == "data" and problem["loc"][2:3] == ("sources",):
            key, text = _explain_source(problem)
        elif problem["type"] in ("extra_forbidden", "invalid_key"):
            text = f"unknown key. {_suggest(key, list(fields))}"
        elif problem["type"] == "missing":
            text = f"missing. Set it: {fields[key].description or 'it has no default.'}"
        elif key not in fields:
            text = f"must be a section with keys, not {problem['input']!r}. {_suggest(f'{key}.', list(fields))}"
        else:
            text = _refusal_text(problem["input"], _reason(problem, error), fields[key])
        problems.setdefault(key, text)
    return "\n".join(f"{key}: {text}" for key, text in problems.items())


def _explain_source(problem: ErrorDetails) -> tuple[str, str]:
    """The key and the text of a problem under `data.train` or `data.val`. The value may hold a secret."""
    section, name, _, *inner = map(str, problem["loc"])
    key = ".".join([section, name, *inner[: 3 if inner[1:2] == ["command"] else 2]])
    if problem["type"] == "extra_forbidden":
        return key, f"unknown key. A source takes {', '.join(SourceConfig.model_fields)}."
    if problem["type"] == "model_type":
        return key, "it should be a path, or keys such as {path: tasks.jsonl, weight: 2}."
    return key, problem["msg"].removeprefix("Value error, ").replace("Input should", "it should") + "."


def bad_value(config: Config, key: str, reason: str) -> InputError:
    """The error for a value that only an algorithm can judge, worded like those of the schema."""
    return InputError(f"{key}: {_refusal_text(attrgetter(key)(config), reason, dict(config_keys(type(config)))[key])}")


def _refusal_text(value: Any, reason: str, field: FieldInfo) -> str:
    meaning = f" ({field.description})" if field.description else ""
    return f"{value!r} will not do: {reason}.{meaning}"


def _reason(problem: ErrorDetails, error: ValidationError) -> str:
    """Why a value is refused. A key that takes a bool or a word, such as `auto`, has two problems: both are told."""
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    others = (each for each in error.errors() if each != problem and each["loc"][:2] == problem["loc"][:2])
    return ", or ".join([reason, *(each["ctx"]["expected"] for each in others if each["type"] == "literal_error")])


def _suggest(key: str, known: list[str]) -> str:
    section, dot, name = key.rpartition(".")
    siblings = [other for other in known if other.startswith(f"{section}.")] if dot else known
    names = list(dict.fromkeys(other.split(".")[1 if dot else 0] for other in siblings))
    misplaced = [other for other in known if other.endswith(f".{name}")]
    misspelt = [section + dot + match for match in difflib.get_close_matches(name, names, n=1)]
    is_near = difflib.get_close_matches(name, names, n=1, cutoff=0.85)
    if guesses := misspelt if is_near else misplaced or misspelt:
        return f"Did you mean {' or '.join(reversed(guesses))}?"
    return f"The keys here are: {', '.join(names)}."


def _locate_inputs(config: Config, folders: list[Path]) -> Config:
    tree = config.model_dump()
    # A module becomes a path, which the learner's processes can find.
    for key in ("name", "advantage", "loss", "group_reward"):
        module, _, attribute = (tree["algorithm"][key] or "").rpartition(":")
        if module and (path := locate(module if module.endswith(".py") else f"{module.replace('.', '/')}.py", folders)):
            tree["algorithm"][key] = f"{path}:{attribute}"
    if environment := tree["rollout"]["runtime_env"]:
        _locate_uploads(environment, folders)
    for keys in (tree, *_sources_in(tree)):
        _locate_agent(keys, folders)
    return type(config).model_validate(tree)


def _locate_agent(keys: dict[str, Any], folders: list[Path]) -> None:
    if verifier := keys["command"]["verifier"]:
        keys["command"]["verifier"] = _locate_scripts(verifier, folders)
    if isinstance(agent := keys["agent"], list):
        keys["agent"] = _locate_scripts(agent, folders)
    elif agent:
        file, _, attribute = agent.rpartition(":")
        if file.endswith(".py") and (path := locate(file, folders)):
            keys["agent"] = f"{path}:{attribute}"


def _locate_uploads(environment: dict[str, Any], folders: list[Path]) -> None:
    def located(value: Any) -> Any:
        return str(locate(value, folders) or value) if isinstance(value, str) else value

    for key in environment.keys() & {"working_dir", "py_modules", "pip", "uv", "conda"}:
        if key == "py_modules" and isinstance(environment[key], list):
            environment[key] = list(map(located, environment[key]))
        else:
            environment[key] = located(environment[key])


def _locate_scripts(command: list[str], folders: list[Path]) -> list[str]:
    """A command runs in a fresh folder, so the files of the project that it names get their whole path."""

    def located(place: int, part: str) -> str:
        named = part.endswith(_SCRIPTS) or part.startswith(("./", "../")) or (place == 0 and "/" in part)
        # Not resolved: a virtual environment's python is a link, and must be run as that.
        paths = (folder / part for folder in folders if named and os.path.isfile(folder / part))  # noqa: PTH113
        return str(next(paths, part))

    return [located(place, part) for place, part in enumerate(command)]
