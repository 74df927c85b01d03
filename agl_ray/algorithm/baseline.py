"""The algorithm that learns nothing, for trying an agent."""

import asyncio
import logging
from typing import Any, Literal

from agl_ray.algorithm.base import FastAlgorithm
from agl_ray.algorithm.utils import proxy_running
from agl_ray.types import Dataset, Rollout, RolloutMode

logger = logging.getLogger(__name__)
_POLL_S = 0.05


class Baseline(FastAlgorithm):
    """Runs every task once an epoch, and logs its spans and what the adapter makes of them."""

    def __init__(
        self,
        *,
        n_epochs: int = 1,
        train_split: float = 0.5,
        polling_interval: float = 5.0,
        max_queue_length: int = 4,
        span_verbosity: Literal["keys", "key_values", "none"] = "keys",
    ) -> None:
        if not 0 < train_split < 1:
            raise ValueError(f"train_split must be between 0 and 1, not {train_split}.")
        self.n_epochs, self.train_split, self.polling_interval = n_epochs, train_split, polling_interval
        self.max_queue_length, self.span_verbosity = max_queue_length, span_verbosity

    async def run(self, train_dataset: Dataset[Any] | None = None, val_dataset: Dataset[Any] | None = None) -> None:
        datasets: dict[RolloutMode, Any] = {"train": train_dataset, "val": val_dataset}
        tasks = [(mode, data[i]) for mode, data in datasets.items() if data is not None for i in range(len(data))]
        if not tasks:
            logger.error("There are no tasks to run. Give a train_dataset or a val_dataset.")
            return
        store, resources = self.get_store(), self.get_initial_resources()
        async with proxy_running(self):
            resources_id = None
            if resources is not None:
                resources_id = (await store.update_resources("default", resources)).resources_id
            for _ in range(self.n_epochs):
                unfinished: list[str] = []
                for mode, task in tasks:
                    while await self._queue_length() >= max(1, self.max_queue_length):
                        await self._log_finished(unfinished)
                    unfinished.append((await store.enqueue_rollout(task, mode, resources_id)).rollout_id)
                while unfinished:
                    await self._log_finished(unfinished)

    async def _queue_length(self) -> int:
        return (await self.get_store().query_rollouts(status_in=["queuing", "requeuing"], limit=0)).total

    async def _log_finished(self, unfinished: list[str]) -> None:
        await asyncio.sleep(min(self.polling_interval, _POLL_S))
        for rollout in await self.get_store().wait_for_rollouts(rollout_ids=unfinished, timeout=0):
            unfinished.remove(rollout.rollout_id)
            await self._log(rollout)

    async def _log(self, rollout: Rollout) -> None:
        spans = await self.get_store().query_spans(rollout.rollout_id, "latest")
        logger.info("%s (%s) %s, with %d spans.", rollout.rollout_id, rollout.mode, rollout.status, len(spans))
        for span in spans if self.span_verbosity != "none" else ():
            shown = span.attributes if self.span_verbosity == "key_values" else list(span.attributes)
            logger.info("%s #%d %s: %s", rollout.rollout_id, span.sequence_id, span.name, shown)
        if spans and self._adapter:
            logger.info("%s adapted: %s", rollout.rollout_id, self._adapter.adapt(spans))
