"""The learning rate of a run whose config names none."""

from dataclasses import replace

from agl_ray.config.load import with_overrides
from agl_ray.model.files import model_folder
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.resume import take_up_checkpoints
from agl_ray.training.spec import RunSpec

_USUAL_RATE, _USUAL_WIDTH = 1e-6, 4096  # what published runs use for models of 7B and more
_HIGHEST_RATE = 1e-4
_LORA_FACTOR = 10


def default_rate(width: int, is_lora: bool) -> float:
    """It falls with the square of the model's hidden size, which fits both our small models and published runs."""
    rate = min(max(_USUAL_RATE * (_USUAL_WIDTH / width) ** 2, _USUAL_RATE), _HIGHEST_RATE)
    return float(f"{rate * (_LORA_FACTOR if is_lora else 1):.0e}")


def with_learning_rate(spec: RunSpec, run: RunFolder) -> RunSpec:
    """A run that has a checkpoint keeps the rate that it had."""
    config, model, notes = spec.config, spec.config.model, list(spec.notes)
    if config.train.lr is not None:
        return spec
    if not run.config.exists() and (config.run.checkpoint_dir or config.run.checkpoint_url):
        with run.claim():
            notes += take_up_checkpoints(run, config)
    if run.config.exists() and run.checkpoints.newest():
        rate, reason = run.read_config().train.lr, "the run had so far"
    else:
        from transformers import AutoConfig

        width = AutoConfig.from_pretrained(model_folder(model.name, weights=False)).get_text_config().hidden_size
        rate, reason = default_rate(width, bool(model.lora_rank)), "suits this model's size"
    notes.append(f"train.lr is not set, so it is {rate}, which {reason}.")
    return replace(spec, config=with_overrides(config, {"train.lr": rate}), notes=notes)
