"""A run folder whose files have been damaged."""

import json
import re
import shutil

import pytest

import agl_ray as agl
from agl_ray.cli.export import export_run
from agl_ray.model.files import weights_digest
from agl_ray.runs.folder import RunFolder
from tests.support import agents

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
TWO_CHECKPOINTS = "train.steps=2", "train.save_every=1", "train.keep_checkpoints=2"
WEIGHTS = "step-000002/model/model.safetensors"


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("records_sizes", [True, False])
async def test_a_damaged_checkpoint_is_not_exported_and_its_step_is_done_again(fit, tmp_path, records_sizes):
    await fit(agents.letters, *TWO_CHECKPOINTS)
    weights = tmp_path / "run/checkpoints" / WEIGHTS
    if not records_sizes:
        manifest = json.loads((file := weights.parents[1] / "checkpoint.json").read_text())
        file.write_text(json.dumps({key: value for key, value in manifest.items() if key != "sizes"}))
    whole = weights.read_bytes()
    halve(weights)
    with pytest.raises(agl.InputError, match=r"step 2 is damaged.*--step: 1"):
        export_run(tmp_path / "run", tmp_path / "model", None)
    await fit(agents.letters, *TWO_CHECKPOINTS)
    assert weights.read_bytes() == whole and len(list(tmp_path.glob("run/checkpoints/damaged-*"))) == 1


async def test_a_damaged_copy_is_passed_over_and_replaced(fit, tmp_path):
    settings = *TWO_CHECKPOINTS, f"run.checkpoint_url={tmp_path}/copy"
    await fit(agents.letters, *settings)
    size = (copy := tmp_path / "copy" / WEIGHTS).stat().st_size
    halve(copy)
    shutil.rmtree(tmp_path / "run")
    assert [step["step"] for step in await fit(agents.letters, *settings)] == [1, 2]
    assert copy.stat().st_size == size


@pytest.mark.parametrize("keep", [0, 20])
async def test_the_message_about_a_damaged_marker_mends_it(fit, tmp_path, keep):
    await fit(agents.letters)
    whole = (marker := tmp_path / "run/run.json").read_text()
    marker.write_text(whole[:keep])
    with pytest.raises(agl.InputError, match="is damaged") as refusal:
        await fit(agents.letters, "train.steps=2")
    assert re.search(r"\{.*\}", str(refusal.value))[0] == whole.strip()


async def test_the_message_about_a_damaged_store_leads_on(fit, tmp_path):
    await fit(agents.letters)
    store = RunFolder(tmp_path / "run").store
    store.write_bytes(store.read_bytes()[:8192].ljust(store.stat().st_size, b"\0"))
    with pytest.raises(agl.InputError, match="Move it away"):
        export_run(tmp_path / "run", None, tmp_path / "rollouts.jsonl")
    with pytest.raises(agl.InputError, match="Move it away"):
        await fit(agents.letters, "train.steps=2")
    store.unlink()
    assert [step["step"] for step in await fit(agents.letters, "train.steps=2")] == [1, 2]


@pytest.mark.parametrize("kept", [5, 200, -1])
def test_starting_weights_that_are_cut_short_are_refused_by_name(tiny, tmp_path, kept):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(agl.InputError, match=f"model.name: {weights} is damaged or cut short"):
        weights_digest(str(weights.parent))
