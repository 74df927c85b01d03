"""What is promised to users: the public API, the stored formats, and the package itself."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from contextlib import closing
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import agl_ray
from agl_ray.cli import app
from agl_ray.runs.view import FolderView
from agl_ray.store import SqliteLightningStore
from tests.support import agents
from tests.support.fitting import fitter
from tests.support.keepsake import DATA, TASKS
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import ROOT, agl, read_lines, succeeds
from tests.support.surface import PINNED, surface

# These have a default only in a store of 0.1.0. Every insert gives them a value.
UNUSED_DEFAULTS = {"groups.run_id", "weights.run_id", "weights.published_at"}


def test_the_public_api_is_the_pinned_one():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "This would break programs. An added argument with a default does not: run scripts/renew."
    assert not now - pinned, "This is new, and will be promised for ever. If that is meant, run scripts/renew."


def test_this_release_has_left_a_run():
    assert (DATA / f"run-{agl_ray.__version__}.tar.xz").exists(), "Run scripts/renew --run."


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("archive", sorted(DATA.glob("run-*.tar.xz")), ids=lambda file: file.name)
async def test_the_run_of_each_release_opens_whole_and_trains_on(archive, tmp_path, exported):
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 has it
        opened.extractall(tmp_path)
    run, then = tmp_path / "run", read_lines(tmp_path / "rollouts.jsonl")
    view, steps = FolderView(run), read_lines(run / "metrics.jsonl")
    assert (view.status()["state"], view.status()["step"]) == ("done", 2)
    for old, new in zip(then, exported(), strict=True):
        calls = [{key: call[key] for key in old["calls"][0]} for call in new["calls"]]
        assert {key: new[key] for key in old} | {"calls": calls} == old
    async with view.reading() as store:
        assert (await store.get_rollout_view(then[1]["rollout_id"])).row.advantage != []

    succeeds(agl("export", run, "--model", tmp_path / "trained"))
    call = then[-1]["calls"][0]
    found = plain_logprobs(plain_model(tmp_path / "trained"), call["prompt_ids"], call["output_ids"])
    assert found == pytest.approx(call["logprobs"], abs=1e-4)

    config = run / "config.yaml"
    config.write_text(config.read_text().replace("name: model", f"name: {tmp_path / 'model'}", 1))
    later = await fitter(lambda: tmp_path / "model", tmp_path)(
        agents.TwoTurns, "train.steps=3", "train.lr=1e-2", **TASKS
    )
    assert later[:3] == steps and later[3]["train/updated"] and later[3]["policy/logprob_gap"] < 1e-4


def layout_of(file):
    """Opens a store, which migrates it. Returns its format, each table's columns and indexes, and each index's SQL."""
    SqliteLightningStore(file).close()
    with closing(sqlite3.connect(file)) as db:
        layout = {"format": db.execute("PRAGMA user_version").fetchall()}
        for kind, name, sql in db.execute("SELECT type, name, sql FROM sqlite_master").fetchall():
            if kind == "table":  # without the positions of its columns, since a migration can only append
                columns = {
                    (column, declared, required, None if f"{name}.{column}" in UNUSED_DEFAULTS else default, key)
                    for _, column, declared, required, default, key in db.execute(f"PRAGMA table_info({name})")
                }
                layout[name] = columns, {row[1:] for row in db.execute(f"PRAGMA index_list({name})")}
            else:
                layout[name] = sql, [row[2] for row in db.execute(f"PRAGMA index_info({name})")]
    return layout


@pytest.mark.parametrize("archive", sorted(DATA.glob("run-*.tar.xz")), ids=lambda file: file.name)
def test_the_store_of_each_release_migrates_to_the_layout_of_a_new_one(archive, tmp_path):
    with tarfile.open(archive) as opened:
        (tmp_path / "old.db").write_bytes(opened.extractfile("run/store.db").read())
    assert layout_of(tmp_path / "old.db") == layout_of(tmp_path / "new.db")


@pytest.mark.parametrize("number", range(1, 6))
def test_a_store_from_before_the_first_release_is_refused(number, tmp_path):
    SqliteLightningStore(file := tmp_path / "store.db").close()
    with closing(sqlite3.connect(file)) as db:
        db.execute(f"PRAGMA user_version = {number}")
    with pytest.raises(agl_ray.InputError, match=f"store format {number}, which no release has used. Name a new file"):
        SqliteLightningStore(file)


def test_help_and_version_import_nothing_heavy():
    program = "import sys; from agl_ray.cli import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1].split())
    assert "typer" in loaded and not loaded & {"rich", "pydantic", "numpy", "yaml", "ray", "torch"}
    assert CliRunner().invoke(app, ["--version"]).stdout == f"agl-ray {agl_ray.__version__}\n"


def test_the_shell_completes_commands():
    words = {"_AGL_COMPLETE": "complete_bash", "COMP_WORDS": "agl ex", "COMP_CWORD": "1"}
    assert agl(env=os.environ | words).stdout.split() == ["explain", "export"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's files, so that nothing is built in the real one."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "agl_ray", folder / "agl_ray", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-q", "-w", folder, checkout]
    subprocess.run(command, check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(wheel, checkout):
    files = {str(file.relative_to(checkout)) for file in (checkout / "agl_ray").rglob("*") if file.is_file()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files
    assert "agl_ray/py.typed" in files


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_teaches_the_starter_project(source, wheel, checkout, tmp_path, smol):
    """It needs the package index."""
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}

    def run(program, *arguments):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return succeeds(subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True))

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    run("pip", "install", f"torch=={version('torch')}")  # this machine's build, which may be the CPU's
    run("pip", "install", wheel if source == "wheel" else f"git+file://{checkout}")
    run("agl", "init", "demo")
    assert "finding" not in run("agl", "train", "demo/config.yaml")
    summary = json.loads((tmp_path / "runs/demo/summary.json").read_text())
    assert summary["val_reward_first"] < 0.5 and summary["val_reward_last"] >= 0.9
