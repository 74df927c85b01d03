"""All that a release promises to keep, as lines of text. `scripts/renew` writes them, and the config's table."""

import enum
import importlib
import inspect
import json
import re
from pathlib import Path

from pydantic import BaseModel
from typer.main import get_command

from agl_ray.algorithm import EMPO2
from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.cli import app
from agl_ray.config.load import config_keys
from agl_ray.llm_proxy import routes as proxy_routes
from agl_ray.store import InMemoryLightningStore
from agl_ray.store.routes import store_app
from agl_ray.swarm.server.routes import SwarmRoutes
from agl_ray.swarm.server.scheduler import RunScheduler, Settings

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/data/public-api.txt"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
    *(ROOT / "recipes").glob("*/README.md"),
]
SCHEMA = WeightTraining.schema()
MODULES = ["", ".swarm", ".contrib", ".algorithm.tinker", ".reward", ".utils.otel"]


def default_of(field):
    return "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")


def config_table():
    rows = (f"| `{key}` | {default_of(field)} | {field.description} |\n" for key, field in config_keys(SCHEMA))
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _signature(function):
    """Without annotations, and without defaults that are no plain values."""

    def plain(parameter):
        simple = parameter.default is parameter.empty or isinstance(parameter.default, str | int | float | None)
        return parameter.replace(annotation=parameter.empty, default=parameter.default if simple else ...)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("agl_ray")


def _of_class(name, kind, documented):
    """A method is promised if the docs name it. One that is inherited is listed under the class that has it."""
    bases = [each.__name__ for each in kind.__mro__[1:] if each.__name__ in documented and each is not object]
    yield from (f"{name} is a {base}" for base in bases)
    if issubclass(kind, BaseModel):
        yield from (f"{name}.{key}{' (required)' * field.is_required()}" for key, field in kind.model_fields.items())
    elif not issubclass(kind, BaseException | dict | enum.Enum):
        yield name + _signature(kind)
    for owner in (each for each in kind.__mro__ if each is kind or (_is_ours(each) and each.__name__ not in bases)):
        for key in vars(owner).keys() & documented:
            if not key.startswith("_") and hasattr(kind, key) and not issubclass(kind, dict):
                yield f"{name}.{key}{_signature(member) if callable(member := getattr(kind, key)) else ''}"


def _names():
    documented = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    for module in (importlib.import_module(f"agl_ray{suffix}") for suffix in MODULES):
        for key in module.__all__:
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.ismodule(thing):  # `agl_ray.reward` is one, once that has been imported
                thing = getattr(thing, key)
            yield name + (_signature(thing) if inspect.isfunction(thing) else "")
            if inspect.isclass(thing) and _is_ours(thing):
                yield from _of_class(name, thing, documented)


def _commands():
    for name, command in (("", root := get_command(app)), *root.commands.items()):
        arguments = (each.metavar for each in command.params if each.param_type_name == "argument")
        yield " ".join(["agl", name, *arguments])
        for option in (each for each in command.params if each.param_type_name == "option"):
            yield from (f"agl {name} {flag} = {option.default}" for flag in option.opts)


def _routes():
    apps = {"store": store_app(InMemoryLightningStore()), "swarm": SwarmRoutes(RunScheduler(Settings(None, []))).app()}
    for name, server in apps.items():
        for route in (each for each in server.routes if not each.path.startswith(("/dashboard", "/{"))):
            yield from (f"{name} {method} {route.path}" for method in (route.methods or {"ANY"}) - {"HEAD"})
    yield from (
        f"proxy POST /v1/{route}"
        for route in [*proxy_routes._ROUTES, *EMPO2({"model": {"name": "any"}}).memory().routes]
    )


def surface():
    keys = (f"config {key} = {default_of(field).strip('`')}" for key, field in config_keys(SCHEMA))
    return sorted({" ".join(line.split()) for line in (*_names(), *keys, *_commands(), *_routes())})


if __name__ == "__main__":
    page = ROOT / "docs/config.md"
    page.write_text(
        re.sub(r"\| Key \| Default .*?\n(?=\n)", lambda _: config_table(), page.read_text(), flags=re.DOTALL)
    )
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
