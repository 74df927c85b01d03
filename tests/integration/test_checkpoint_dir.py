"""Checkpoints in a folder of their own."""

import shutil

import pytest

from agl_ray import InputError
from agl_ray.cli.export import export_run
from tests.support import agents
from tests.support.models import tensors_in

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def steps_in(folder):
    return sorted(path.name for path in folder.glob("step-*"))


async def test_they_move_there_and_a_lost_run_folder_goes_on_from_them(fit, tmp_path):
    key, shared = f"run.checkpoint_dir={tmp_path}/shared", tmp_path / "shared"
    await fit(agents.letters, "train.save_every=1")
    await fit(agents.letters, "train.save_every=1", "train.steps=2", key)
    assert steps_in(shared) == ["step-000001", "step-000002"]
    assert not [file for file in (tmp_path / "run").glob("*/step-*") if shared not in file.resolve().parents]
    export_run(tmp_path / "run", tmp_path / "model", None)
    assert tensors_in(tmp_path / "model").keys() == tensors_in(fit.model).keys()

    shutil.rmtree(tmp_path / "run")
    steps = await fit(agents.letters, "train.save_every=1", "train.steps=3", key, name="new")
    assert [step["step"] for step in steps] == [1, 2, 3] and steps_in(shared) == ["step-000002", "step-000003"]


async def test_a_folder_that_is_not_the_runs_own_is_refused_and_left_alone(fit, tmp_path):
    key, shared = f"run.checkpoint_dir={tmp_path}/shared", tmp_path / "shared"
    await fit(agents.letters, key)
    with pytest.raises(InputError, match=r"holds the checkpoints of the run in .*/run\."):
        await fit(agents.letters, key, name="second")
    with pytest.raises(InputError, match="holds other files"):
        await fit(agents.letters, f"run.checkpoint_dir={fit.model}", name="third")
    assert steps_in(shared) == ["step-000001"]
    shared.rename(tmp_path / "unmounted")
    with pytest.raises(InputError, match="which is not there"):
        await fit(agents.letters, key, "train.steps=2")


async def test_neither_a_copied_run_folder_nor_a_second_name_costs_a_checkpoint(fit, tmp_path):
    shared = tmp_path / "shared"
    await fit(agents.letters, f"run.checkpoint_dir={shared}")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    with pytest.raises(InputError, match="holds the checkpoints of the run in"):
        await fit(agents.letters, "train.steps=2", name="copy")
    await fit(agents.letters, "train.steps=2", f"run.checkpoint_dir={tmp_path}/own", name="copy")
    assert (steps_in(shared), steps_in(tmp_path / "own")) == (["step-000001"], ["step-000001", "step-000002"])

    shared.symlink_to(moved := shared.rename(tmp_path / "moved"))
    await fit(agents.letters, f"run.checkpoint_dir={moved}")
    assert steps_in(moved) == steps_in(tmp_path / "run/checkpoints") == ["step-000001"]
