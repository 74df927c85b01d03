"""Starts the engine that the settings name, importing only that one."""

from collections.abc import Callable
from dataclasses import replace

from agl_ray.model.files import model_folder
from agl_ray.training.sampler.base import Engine, EngineSettings
from agl_ray.training.sampler.replica import Frozen, Replica


def start_engine(settings: EngineSettings) -> Engine:
    if settings.kind == "vllm":
        from agl_ray.training.sampler.vllm_engine import VllmEngine

        return VllmEngine(settings)
    from agl_ray.training.sampler.torch_engine import TorchEngine

    return TorchEngine(settings)


def start_replica(settings: EngineSettings, fetch: Callable[[str], str] = str) -> Replica:
    """A frozen model gets an engine of its own beside the policy's, and half of the memory."""
    frozen = None
    if name := settings.frozen_model:
        settings = replace(settings, gpu_memory=settings.gpu_memory / 2)
        frozen = Frozen(start_engine(replace(settings, model=name)), str(model_folder(name)))
    return Replica(start_engine(settings), str(model_folder(settings.model)), fetch, frozen)
