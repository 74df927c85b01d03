"""Runs the training loop over real parts in one process."""

from contextlib import closing

from agl_ray.algorithm.empo2.algorithm import Explorations
from agl_ray.algorithm.registry import algorithm_of
from agl_ray.cli.export import export_run
from agl_ray.config import load_config
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import Project
from agl_ray.runs.resume import launch
from agl_ray.store import SqliteLightningStore
from agl_ray.training.batches import Batches
from agl_ray.training.loop import train
from tests.support.local import local_backend
from tests.support.runs import read_lines


async def train_here(config, folder, agent, tasks, val=None, generate=None, stopping=None):
    run, terminal = RunFolder(folder), RunConsole(config.train.steps)
    project = Project.of(config, agent, tasks, val)
    with launch(run, config, project), closing(SqliteLightningStore(run.store)) as store:
        async with local_backend(config, run, store, agent, generate) as backend:
            kind = Explorations if config.algorithm.name == "empo2" else Batches
            batches = kind(config, run, backend, terminal, tasks, val, None, stopping)
            await train(config, algorithm_of(config).assign_credit, batches, backend, run, terminal)
    return read_lines(run.metrics)


def fitter(tiny, tmp_path):
    async def fit(agent, *overrides, tasks=("a", "b"), val=None, name="run", generate=None, stopping=None):
        tree = {
            "model": {"name": str(tiny()), "precision": "fp32"},
            "train": {"steps": 1, "batch_size": len(tasks), "lr": 1e-3},
            "sampler": {"max_tokens": 6},
        }
        return await train_here(load_config(tree, overrides), tmp_path / name, agent, tasks, val, generate, stopping)

    fit.model = tiny()
    return fit


def exporter(tmp_path):
    def exported(name="run"):
        export_run(tmp_path / name, None, tmp_path / "rollouts.jsonl")
        return read_lines(tmp_path / "rollouts.jsonl")

    return exported
