"""The models in a run's checkpoints: finding one, writing it out, and starting another run from it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from agl_ray.config import Config
from agl_ray.config.load import with_overrides
from agl_ray.model.files import model_folder, weights_digest
from agl_ray.runs.checkpoints import damage_of, name_of, remote_weights
from agl_ray.runs.folder import RunFolder, lasting_folder
from agl_ray.runs.history import Project
from agl_ray.runs.model_card import model_card
from agl_ray.types import InputError

StepChoice = int | Literal["best"] | None
Copy = Callable[[str, str], object]


def model_of(run: RunFolder, checkpoint: Path, scratch: Path) -> Path:
    """The checkpoint's Hugging Face folder, which for LoRA is written to `scratch`."""
    if (checkpoint / "model").is_dir():
        return checkpoint / "model"
    from agl_ray.training.learner.lora import write_merged

    check_starting_weights(run)
    write_merged(checkpoint / "adapter", scratch)
    return scratch


def check_starting_weights(run: RunFolder) -> None:
    name = run.read_config().model.name
    if Project(weights=weights_digest(name)).differs(run.read_history().project, "weights"):
        raise InputError(f"model.name: {name} no longer has the weights that the run began with. Put those back.")


def find_checkpoint(run: RunFolder, choice: StepChoice, key: str = "--step") -> tuple[int, Path]:
    """The step and folder of the chosen checkpoint. None chooses the newest."""
    if run.is_evaluation:
        raise InputError(f"{run.path} is an evaluation, which has rollouts but no weights. Name a run.")
    if not (newest := run.checkpoints.newest_step()):
        raise InputError(f"{run.path} has no checkpoint yet. One is written every train.save_every steps.")
    kept, step = run.checkpoints.by_step(), newest if choice is None else choice
    if step == "best":
        if (best := run.read_history().best_step(run.logged_steps(), kept)) is None:
            raise InputError(f"{key}: no checkpoint has been validated, so none is the best. Leave it out.")
        step = best
    if step not in kept:
        raise InputError(
            f"{key}: choose a step that has a checkpoint: {', '.join(map(str, kept))}. "
            "train.save_every and train.keep_checkpoints decide which a run has."
        )
    if damage := damage_of(kept[step], ("model/", "adapter/")):
        others = ", ".join(str(other) for other in kept if other != step)
        ways = [f"Choose another with {key}: {others}."] if others else []
        ways += ["Resuming the run does that step again."] if step == newest else []
        raise InputError(" ".join([f"The checkpoint of step {step} is damaged: {damage}.", *ways]))
    if remote := remote_weights(kept[step]):
        raise InputError(f"A Tinker service holds the weights. Run `tinker checkpoint download {remote}`.")
    return step, kept[step]


def write_model(run: RunFolder, step: int, folder: Path, kind: str = "model", copy: Copy = shutil.copyfile) -> None:
    """Writes a checkpoint's `model` or `adapter`, with training's template, validation's sampling and a card."""
    from agl_ray.model.chat import ChatCodec
    from agl_ray.model.chat.vllm_command import serving_section

    config, checkpoint = run.read_config(), run.checkpoints.folder / name_of(step)
    with _still_kept(checkpoint):
        if (source := checkpoint / kind if kind == "adapter" else model_of(run, checkpoint, folder)) != folder:
            shutil.copytree(source, folder, copy_function=copy)
        described = model_folder(config.model.name, weights=False) if kind == "adapter" else folder
        codec = ChatCodec(described, config.sampler.max_context, config.images.processor)
        codec.save(folder, *validation_settings(run, step))
    serving = serving_section(codec, precision_of(run) == "fp32", config.model.lora_rank if kind == "adapter" else 0)
    card = model_card(run, run.logged_steps(), step, kind == "adapter", serving, sees=bool(codec.images))
    (folder / "README.md").write_text(card, encoding="utf-8")


def validation_settings(run: RunFolder, step: int) -> tuple[float, int | None]:
    """The temperature and the longest reply. Without a setting, the first is what the agent asked for most often."""
    settings, steps = run.read_history().settings_at(step), run.logged_steps()
    temperature = settings["sampler.val_temperature"]
    if temperature is None:
        used = [each["val/temperature"] for each in steps if each["step"] <= step and "val/temperature" in each]
        temperature = used[-1] if used else 1.0
    return temperature, settings["sampler.max_tokens"]


def precision_of(run: RunFolder) -> Literal["auto", "bf16", "fp32"]:
    """On another machine `auto` might round fp32 weights, and so give another model."""
    bits = [step["learner/bits"] for step in run.logged_steps() if "learner/bits" in step]
    return "fp32" if bits[-1:] == [32] else run.read_config().model.precision


def with_starting_model(config: Config) -> Config:
    """If `model.name` is a run, the config with the model of that run's step in its place."""
    source, choice = RunFolder(Path(config.model.name)), config.model.step
    if not source.exists():
        if choice is not None:
            raise InputError("model.step: it chooses a run's checkpoint, and model.name is no run. Leave it out.")
        return config
    source.check_format()
    if choice == 0:
        check_starting_weights(source)
    name = source.read_config().model.name if choice == 0 else str(_kept_model(source, choice))
    return with_overrides(config, {"model.name": name, "model.step": None})


def with_model_to_train(config: Config) -> Config:
    """Like `with_starting_model`, but a run that has begun keeps its start, although the other may have gone on."""
    source, own = RunFolder(Path(config.model.name)), RunFolder(lasting_folder(config.run.dir))
    if source.exists() and own.exists() and own.path.samefile(source.path):
        raise InputError("model.name: a run cannot start from itself. Name a new run.dir.")
    if config.model.step in (None, "best") and (start := start_taken_from(source, own)):
        return with_overrides(config, {"model.name": str(start), "model.step": None})
    return with_starting_model(config)


def start_taken_from(source: RunFolder, run: RunFolder) -> Path | None:
    """The model of `source` that `run` began with, once it has a checkpoint."""
    if not (source.exists() and run.exists() and run.checkpoints.newest()):
        return None
    start = Path(run.read_config().model.name)
    return start if start.parent == source.models else None


def base_model(name: str) -> str:
    """`name`, unless it is a run: then the model that it began with, whose shapes and tokenizer all its steps have."""
    run = RunFolder(Path(name))
    return run.read_config().model.name if run.exists() else name


def _kept_model(run: RunFolder, choice: StepChoice) -> Path:
    """A folder that stays when the run prunes its checkpoints. Until then, it shares its weights' files with one."""

    def folder_of(step: StepChoice) -> Path:
        return run.models / f"{run.path.name}-step-{step}"

    if folder_of(choice).is_dir():
        return folder_of(choice)
    step, _ = find_checkpoint(run, choice, "model.step")
    if (folder := folder_of(step)).is_dir():
        return folder
    try:
        run.models.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=run.models, prefix=".") as scratch:
            write_model(run, step, Path(scratch, "model"), copy=_link_weights)
            Path(scratch, "model").rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or another run has just written it
            raise InputError(
                f"model.name: {run.models} cannot be written ({error.strerror or error}). "
                f"Write the model elsewhere with `agl export`, and name that folder."
            ) from None
    return folder


def _link_weights(source: str, target: str) -> None:
    if source.endswith(".safetensors"):
        with suppress(OSError):  # the checkpoints are on another disk
            return os.link(source, target)
    shutil.copyfile(source, target)


@contextmanager
def _still_kept(checkpoint: Path) -> Iterator[None]:
    """A live run prunes its checkpoints, whoever is reading them."""
    try:
        yield
    except Exception:
        if checkpoint.exists():
            raise
        raise InputError(f"The run removed {checkpoint.name} while it was being read. Choose a later step.") from None
