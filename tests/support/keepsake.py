"""A small run folder of this release, which every later one must open. `scripts/renew --run` writes it."""

import asyncio
import contextlib
import sqlite3
import sys
import tarfile
import tempfile
from pathlib import Path

import agl_ray
from agl_ray.cli.export import export_run
from tests.support import agents
from tests.support.fitting import fitter
from tests.support.models import write_tiny_model

DATA = Path(__file__).parents[1] / "data"
TASKS = {"tasks": ["a", {"b": "007"}], "val": ["v"]}


def _anonymous(entry):
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def write(target):
    """Its paths are relative, and so say nothing of this machine. The export is what a reader must find in it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model = write_tiny_model(Path("model"), "smallest")
        asyncio.run(fitter(lambda: model, Path())(agents.TwoTurns, "train.steps=2", "train.lr=1e-2", **TASKS))
        export_run(Path("run"), None, Path("rollouts.jsonl"))
        (config := Path("run/config.yaml")).write_text(config.read_text().replace(str(model.resolve()), "model"))
        with contextlib.closing(sqlite3.connect("run/store.db", isolation_level=None)) as db:
            db.execute("UPDATE resources SET resources = replace(resources, ?, 'model')", [str(model.resolve())])
            db.executescript("UPDATE workers SET heartbeat_stats = 'null'; VACUUM;")
        with tarfile.open(target, "w:xz") as archive:
            for name in ("model", "run", "rollouts.jsonl"):
                archive.add(name, filter=_anonymous)


if __name__ == "__main__":
    if (file := DATA / f"run-{agl_ray.__version__}.tar.xz").exists():
        sys.exit(f"{file.name} is there already, and a release's run never changes. Raise the version first.")
    write(file)
