"""Runs the training loop over real parts in one process."""

from contextlib import closing, contextmanager

from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.cli.export import export_run
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import History, Project, settings_of
from agl_ray.runs.resume import open_run
from agl_ray.store import SqliteLightningStore
from agl_ray.training.context import RunContext
from agl_ray.training.launch import train_on_source
from agl_ray.training.spec import RunSpec
from tests.support.configs import load_config
from tests.support.local import local_backend
from tests.support.runs import read_lines


@contextmanager
def opened(run, algorithm, project):
    """Yields the run's store."""
    fresh = History(project, settings_of(algorithm.config.model_dump(mode="json")), algorithm.traits)
    with open_run(run, algorithm.config, fresh), closing(SqliteLightningStore(run.store)) as store:
        yield store


async def train_here(config, folder, agent, tasks, val=None, generate=None, stopping=None):
    run, algorithm = RunFolder(folder), load_algorithm(config)
    algorithm.checked_spec(spec := RunSpec(config, tasks, val))
    with opened(run, algorithm, Project.of(config, agent, tasks, val)) as store:
        async with local_backend(algorithm, run, store, agent, generate) as backend:
            context = RunContext(config, algorithm.traits, run, backend, RunConsole(config.train.steps), val, stopping)
            await train_on_source(algorithm, spec, context)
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
