"""A Tinker program without a Trainer. Its runners are elsewhere."""

import asyncio
from typing import Any

from agl_ray.algorithm.tinker.algo import Tinker
from agl_ray.algorithm.tinker.config import Config
from agl_ray.algorithm.weight_training import overrides_of
from agl_ray.llm_proxy import LLMProxy
from agl_ray.store import LightningStore, LightningStoreClient
from agl_ray.training.launch import launch
from agl_ray.training.spec import RunControls, RunSpec

__all__ = ["Config", "main", "main_training_loop"]


async def main(config: Config) -> None:
    """Trains against the store at `config.store_address`."""
    await main_training_loop(config, LightningStoreClient(config.store_address), None, None)


async def main_training_loop(config: Config, store: LightningStore, adapter: Any, llm_proxy: LLMProxy | None) -> None:
    """Resumes from the newest checkpoint in `log_path`, and saves the last step. It reads `adapter.agent_match`."""
    algorithm, controls = Tinker(config), RunControls()
    spec = RunSpec(algorithm.config, overrides=overrides_of(adapter), store=store, llm_proxy=llm_proxy)
    work = asyncio.ensure_future(asyncio.to_thread(launch, algorithm, spec, controls))
    try:
        await asyncio.shield(work)
    except asyncio.CancelledError:
        controls.stop.set()
        await asyncio.gather(work, return_exceptions=True)
        raise
