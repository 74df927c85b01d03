"""A learner for a machine that has only torch, transformers and peft."""

import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from agl_ray.training.learner.learner import Learner
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.rl.objective import Objective, policy_term

_LISTED_DEFAULTS = Path(__file__).parents[1] / "data/public-api.txt"


def bare_config(folder, settings):
    """The real defaults, without pydantic."""
    lines = _LISTED_DEFAULTS.read_text().splitlines()
    listed = (line.removeprefix("config ").split(" = ") for line in lines if line.startswith("config "))
    values = {key: _value(text) for key, text in listed}
    values |= {"model.name": str(folder), "model.precision": "fp32", "train.lr": 1e-6}
    assert settings.keys() <= values.keys()
    sections = defaultdict(SimpleNamespace)
    for key, value in (values | settings).items():
        section, _, name = key.partition(".")
        setattr(sections[section], name, value)
    return SimpleNamespace(**sections)


def bare_learner(folder, settings=None, checkpoint=None, rank=None, **options):
    config = bare_config(folder, settings or {})
    return Learner(config, Objective(policy_term(config.algorithm)), rank or Rank(), checkpoint, **options)


def _value(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
