"""The README of an exported model. It is made to be published, so it names no path, URL or secret of the config."""

import re
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import yaml

from agl_ray import __version__
from agl_ray.config import Config
from agl_ray.types.training import Metrics

_SETTINGS = (
    "algorithm.name", "algorithm.variant", "algorithm.group_size", "algorithm.kl_coef", "train.batch_size", "train.lr",
    "model.lora_rank", "sampler.max_tokens", "sampler.temperature", "sampler.val_temperature", "run.seed",
)  # fmt: skip


def model_card(config: Config, steps: Sequence[Metrics], last: int, is_adapter: bool) -> str:
    steps, base = [step for step in steps if step["step"] <= last], Path(config.model.name)
    name = re.sub(r"[^\w./ -]", "_", base.name if base.is_absolute() else config.model.name)
    header = {
        **({} if base.is_absolute() else {"base_model": name}),
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["agl-ray", config.algorithm.name],
    }
    rollouts = sum(step.get("rollouts/succeeded", step.get("conversations/given", 0)) for step in steps)
    settings = [f"| `{key}` | {value} |" for key in _SETTINGS if (value := attrgetter(key)(config)) is not None]
    scores = [
        f"| {step['step']} | {step['val/reward']:.3f} | {step['val/succeeded']} | {step['val/failed']} |"
        for step in steps
        if "val/reward" in step
    ]
    results = ["| Step | Mean reward | Rollouts with a reward | Failed |", "|---|---|---|---|", *scores]
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# `{name}`, trained with agl-ray\n",
        f"{'A LoRA adapter' if is_adapter else 'The model'} after step {last} of a run with {rollouts} rollouts so "
        f"far, exported by agl-ray {__version__}. The licence of the starting model still applies.\n",
        "## Validation\n",
        *(results if scores else ["The run was not validated."]),
        "\nThe reward is that of one agent on its own tasks. Nothing else that the model can do was measured.\n",
        "## Settings\n",
        "Those of the run's latest start. A resumed run may have had others before.\n",
        "| Key | Value |\n|---|---|",
        *settings,
    ]
    return "\n".join(lines) + "\n"
