"""Starts the engine that the settings name, importing only that one."""

from agl_ray.engines.base import Engine, EngineSettings


def start_engine(settings: EngineSettings) -> Engine:
    if settings.kind == "vllm":
        from agl_ray.engines.vllm_engine import VllmEngine

        return VllmEngine(settings)
    from agl_ray.engines.torch_engine import TorchEngine

    return TorchEngine(settings)
