"""Trains many short runs, each on one core: the real loop, store, proxy, engine and learner in one process.

Only a run's steps are kept, under a name that follows from its settings. So a stopped benchmark goes on where it was.
"""

import asyncio
import gc
import hashlib
import json
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from agl_ray.runner.network import share_default_certificates
from agl_ray.utils.heap import huge_page_variables, keep_freed_memory

FOLDER = Path("runs/bench-learning").resolve()
_GIB_PER_RUN = 10


@dataclass(frozen=True)
class Run:
    config: str
    overrides: tuple[str, ...] = ()
    has_fp32_head: bool = False
    is_teacher: bool = False  # its last weights are kept too
    seeds: int = 3  # how often a table repeats it

    def but(self, *overrides: str, **changes: bool | int) -> "Run":
        return replace(self, overrides=(*self.overrides, *overrides), **changes)

    @property
    def folder(self) -> Path:
        settings = [Path(self.config).read_text(), self.overrides, self.has_fp32_head, self.is_teacher]
        return FOLDER / hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]

    @property
    def weights(self) -> Path:
        return self.folder.with_suffix(".model")

    def result(self) -> dict | None:
        file = self.folder.with_suffix(".json")
        return json.loads(file.read_text()) if file.exists() else None


def train_all(runs: Iterable[Run]) -> None:
    """Those that have no result yet."""
    os.environ.update(huge_page_variables(), OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    at_once = max(1, min(os.cpu_count(), memory // _GIB_PER_RUN))
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for line in pool.map(_train, [run for run in dict.fromkeys(runs) if run.result() is None]):
            print(line, flush=True)


def _start_worker() -> None:
    sys.path.remove(str(Path(__file__).parent))  # the benchmark scienceworld.py would hide that package
    keep_freed_memory()  # as a run's own processes do
    share_default_certificates()


def _train(run: Run) -> str:
    from agl_ray.algorithm.weight_training import load_algorithm
    from agl_ray.config.sources import load_data
    from agl_ray.litagent.configured import agent_of, with_agents_of_sources
    from tests.support.fitting import train_here

    gc.collect()  # the last run's models
    began, algorithm = time.monotonic(), load_algorithm(run.config, run.overrides)
    config = algorithm.config
    tasks, val = load_data("data.train", config.data.train), load_data("data.val", config.data.val)
    folders, datasets = algorithm.folders, {"data.train": tasks, "data.val": val}
    agent = with_agents_of_sources(agent_of(config, folders), config, folders, datasets)
    shutil.rmtree(run.folder, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context(run.folder.with_suffix(".log").open("w", buffering=1))
        for context in (redirect_stdout(log), redirect_stderr(log), _without_weight_files(run)):
            stack.enter_context(context)
        if run.has_fp32_head:
            stack.enter_context(_fp32_head())
        steps = asyncio.run(train_here(config, run.folder, agent, tasks, val))
    result = {"config": run.config, "overrides": run.overrides, "seconds": time.monotonic() - began, "steps": steps}
    run.folder.with_suffix(".part").write_text(json.dumps(result))
    run.folder.with_suffix(".part").rename(run.folder.with_suffix(".json"))
    shutil.rmtree(run.folder)
    scores = " ".join(f"{step['val/reward']:.2f}" for step in steps if "val/reward" in step)
    return f"{run.config} {' '.join(run.overrides)}: {scores} in {result['seconds']:.0f} s"


@contextmanager
def _without_weight_files(run: Run) -> Iterator[None]:
    """Nothing is saved, and the sampler reads the learner's own weights. Files would take a third of the time."""
    from agl_ray.model.chat import ChatCodec
    from agl_ray.model.files import model_folder
    from agl_ray.training.sampler import torch_engine
    from agl_ray.types.calls import Weights
    from tests.support.configs import load_config
    from tests.support.local import LocalBackend

    backends, publish_files = [], LocalBackend.publish

    async def save(backend: LocalBackend, folder: Path) -> None:
        if run.is_teacher:
            shutil.rmtree(run.weights, ignore_errors=True)
            backend.learner.export(run.weights)
            ChatCodec(model_folder(load_config(run.config, run.overrides).model.name)).save(run.weights, 1.0, None)

    async def publish(backend: LocalBackend, version: int) -> None:
        backends.append(backend)
        if backend.learner.actor.lora:
            return await publish_files(backend, version)
        backend.learner.version = version
        await backend.store.publish_weights(backend.run_id, Weights(version, f"version {version}"))

    def map_weights(model, folder, device):
        return torch_engine.assign_weights(model, backends[-1].learner.policy.model.state_dict(), device)

    with (
        patch.multiple(LocalBackend, save=save, saved=lambda _: asyncio.sleep(0), publish=publish),
        patch.object(torch_engine, "map_weights", map_weights),
    ):
        yield


@contextmanager
def _fp32_head() -> Iterator[None]:
    """The sampler and the learner both compute the logits in fp32, whatever the precision of the rest."""
    from torch.nn.functional import linear

    from agl_ray.training.learner.policy import Policy
    from agl_ray.training.sampler import torch_engine

    def in_learner(policy, hidden):
        return linear(hidden.float(), policy.model.get_output_embeddings().weight.float())

    def in_sampler(model, speed_up_decoding=torch_engine.speed_up_decoding):
        weight = model.get_output_embeddings().weight.float()
        speed_up_decoding(model)
        model.get_output_embeddings().forward = lambda hidden: linear(hidden.float(), weight)

    with patch.object(Policy, "logits", in_learner), patch.object(torch_engine, "speed_up_decoding", in_sampler):
        yield
