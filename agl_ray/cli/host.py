"""`agl host`: the proxy and an engine in one process, without Ray or a learner."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agl_ray.config import Config
from agl_ray.config.load import check_tree, read_tree, with_values
from agl_ray.llm_proxy.formats.preferences import Preferences
from agl_ray.llm_proxy.routes import Endpoint, proxy_app
from agl_ray.model.files import model_folder
from agl_ray.runs.folder import RunFolder
from agl_ray.training.run_models import StepChoice, find_checkpoint, model_of, precision_of, validation_settings
from agl_ray.training.sampler import start_engine
from agl_ray.training.spec import RunSpec
from agl_ray.types import InputError
from agl_ray.utils.http import HttpServer, listen

_KEYS = (
    "model.precision", "sampler.engine", "sampler.engine_args", "sampler.gpu_memory", "sampler.max_calls",
    "sampler.max_context", "sampler.tensor_parallel", "images.processor", "images.hosts",
)  # fmt: skip
# Those that vLLM too takes from a model's generation_config.json.
_GENERATION_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def serve_model(source: str, overrides: Sequence[str], step: StepChoice, host: str, port: int) -> None:
    run = RunFolder.existing(Path(source)) if RunFolder(Path(source)).exists() else None
    if step is not None and not run:
        raise InputError(f"--step: it chooses a checkpoint, and {source} is no run. Leave it out.")
    config = _config(source, run, overrides)
    listen(host, port, "endpoint").close()  # before the model is loaded
    with ExitStack() as stack:
        weights, label, number, preferences = config.model.name, source, 0, None
        if run and step != 0:
            number, checkpoint = find_checkpoint(run, step)
            scratch = Path(stack.enter_context(TemporaryDirectory()), "model")
            weights, label = str(model_of(run, checkpoint, scratch)), f"{source}, step {number}"
        if run:
            temperature, max_tokens = validation_settings(run, number)
            preferences = Preferences(temperature=temperature, max_tokens=max_tokens)
        name = run.path.resolve().name if run else source
        app = _start(
            stack, config, weights, name, preferences or _preferences_of(model_folder(weights, key="agl host"))
        )
        server = HttpServer(app, host, port, "endpoint")
        server.run_until_stopped(f"Serving {label} at {server.url}/v1")


def _config(source: str, run: RunFolder | None, overrides: Sequence[str]) -> Config:
    given: dict[str, Any] = {}
    for section, values in read_tree({}, overrides).items():
        given |= (
            {f"{section}.{key}": each for key, each in values.items()} if isinstance(values, dict) else {section: 0}
        )
    if others := sorted(given.keys() - set(_KEYS)):
        raise InputError(
            f"{others[0]}: `agl host` takes only {', '.join(_KEYS)}. Clients set the rest in each request."
        )
    tree: dict[str, Any] = {"model": {"name": source}}
    if run:
        trained = run.read_config()
        tree = {"model": {"name": trained.model.name, "precision": precision_of(run)}}
        tree["sampler"] = {"max_context": trained.sampler.max_context}
        tree["images"] = {"processor": trained.images.processor}
    config = check_tree(with_values(tree, given), [Path.cwd()])
    config.sampler.check_engine()
    return config


def _preferences_of(folder: Path) -> Preferences:
    file = folder / "generation_config.json"
    try:
        stored = json.loads(file.read_bytes()) if file.exists() else {}
        return Preferences(
            max_tokens=stored.get("max_new_tokens"), **{key: stored.get(key) for key in _GENERATION_KEYS}
        )
    except ValueError as error:
        raise InputError(f"{file} cannot be used. Mend it, or delete it.\n{error}") from None


def _start(stack: ExitStack, config: Config, weights: str, name: str, preferences: Preferences) -> Any:
    from agl_ray.llm_proxy.serving import ServedModel
    from agl_ray.model.loading import pick_device

    spec, sampler = RunSpec(config, weights=weights), config.sampler
    codec = spec.codec
    kind = sampler.engine_on(gpus=pick_device().type == "cuda")
    sampler.check_keys_for(kind)
    spec.check_images()
    engine = start_engine(spec.engine_settings(kind, shares_gpu=False))
    stack.callback(engine.close)
    for notice in engine.notices:
        print(f"warning: {notice}", flush=True)
    model = ServedModel(codec, engine.generate, name, preferences)
    return proxy_app(Endpoint(model, image_hosts=config.images.hosts), sampler.max_calls)
