"""One step's metrics, from its first phase to its commit."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.store import LightningStore
from agl_ray.types.training import Metrics

_TRAINING_PHASES = ("sample", "learn", "publish")


class Step:
    """Collects a step's metrics, and commits them to the store and the run folder."""

    def __init__(self, number: int, store: LightningStore, run: RunFolder, console: RunConsole) -> None:
        self.number = number
        self.metrics: Metrics = {}
        self._store, self._run, self.console = store, run, console

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.console.activity(f"step {self.number}: {name}")
        began = time.perf_counter()
        yield
        self.metrics[f"time/{name}_s"] = time.perf_counter() - began

    async def tasks(self) -> dict[str, Any]:
        """The task of each of its training groups, by the group's id."""
        return await self._store.get_batch_tasks(self._run.id, self.number, "train")

    async def commit(self, trained: Mapping[str, list[float]]) -> None:
        """`trained` has the advantages of the rollouts that it used."""
        if "time/learn_s" in self.metrics:
            self.metrics["time/step_s"] = sum(self.metrics[f"time/{name}_s"] for name in _TRAINING_PHASES)
        if "time/sampler_s" in self.metrics:
            self.metrics["time/agents_s"] = max(0, self.metrics["time/sample_s"] - self.metrics["time/sampler_s"])
        if "conversations/given" in self.metrics:  # nothing was sampled or rewarded
            self.metrics.pop("policy/logprob_gap", None)
        await self._store.commit_step(self._run.id, self.number, self.metrics, trained)
        self.console.step(await self._log())

    async def amend(self) -> None:
        """Adds these metrics to a step that is done."""
        await self._store.amend_step(self._run.id, self.number, self.metrics)
        await self._log()

    async def _log(self) -> Metrics:
        (stored,) = (await self._store.get_steps(self._run.id, self.number))[:1]
        self._run.log_step(stored)
        return stored
