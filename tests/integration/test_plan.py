"""`agl plan`, and the refusal of a run that cannot fit. The large models are only their config.json."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from agl_ray import InputError
from agl_ray.cli.plan import show_plan
from agl_ray.training.sizing import layouts
from tests.support.configs import load_config
from tests.support.rank import run_ranks
from tests.support.runs import agl, succeeds, write_project

pytestmark = pytest.mark.slow
SHAPE = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SIZES = {"8B": (4096, 12288, 36, 32, 8), "32B": (5120, 25600, 64, 64, 8), "72B": (8192, 29568, 80, 64, 8)}


@pytest.fixture
def project(tmp_path):
    def write(size):
        Qwen3Config(**dict(zip(SHAPE, SIZES[size], strict=True)), max_position_embeddings=40960).save_pretrained(
            tmp_path / size
        )
        (tmp_path / "config.yaml").write_text(json.dumps({"model": {"name": str(tmp_path / size)}}))
        return tmp_path / "config.yaml"

    return write


@pytest.fixture
def plan(project, capsys):
    def planned(size, gpus, *overrides):
        show_plan(project(size), overrides, gpus, 80, as_json=True)
        return json.loads(capsys.readouterr().out)

    return planned


def test_it_prints_the_layout_and_every_figure_from_the_config_alone(project):
    output = succeeds(agl("plan", project("32B"), "sampler.max_context=32768", "--gpus", "8", "--gpu-memory", "80"))
    for expected in ("32.8 billion", "peak GPU memory", "host memory", "checkpoint     393 GB", "each replica  66 GB"):
        assert expected in output
    assert "add: learner.ranks=8" in output and "learner.offload_optimizer=true" in output


def test_the_layout_saves_memory_only_as_far_as_it_must(plan):
    small = plan("8B", 8)
    assert [small[key] for key in layouts.LAYOUT_KEYS] == [8, 1, False, False, 8, 1] and small["shares_gpus"]
    large = plan("32B", 64, "train.max_staleness=2")
    assert [large[key] for key in layouts.LAYOUT_KEYS] == [32, 1, False, False, 16, 2] and not large["shares_gpus"]
    assert plan("32B", 64, "sampler.max_context=40960", "learner.ranks=16")["learner.sequence_parallel"] > 1


def test_a_frozen_weight_takes_two_bytes_and_only_the_adapter_travels(plan):
    figures = plan("72B", 8, "model.lora_rank=32")
    assert figures["sampler.tensor_parallel"] == 4
    assert 2 < figures["rank_weights"] * 8 / figures["parameters"] < 4
    assert figures["sent_to_replica"] < figures["parameters"] / 20


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(project, plan, monkeypatch):
    monkeypatch.setattr(layouts, "pick_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(layouts, "device_memory", lambda _: 80e9)
    file = project("32B")

    def check(*overrides, free_disk=1e13):
        layouts.check_fits(
            file.parent / "32B", load_config(file, ["sampler.engine=vllm", *overrides]), ["policy"], True, 8, free_disk
        )

    with pytest.raises(InputError, match=r"each rank needs .* GB for a call of 8,192 tokens") as refusal:
        check("learner.ranks=8", "sampler.replicas=8")
    advice = ["learner.ranks=8", "sampler.replicas=8", *str(refusal.value).rpartition("fit with: ")[2].split()]
    check(*advice)
    with pytest.raises(InputError, match=r"A checkpoint takes 393 GB.*run\.checkpoint_dir"):
        check(*advice, free_disk=500e9)
    with pytest.raises(InputError, match=r"would fit with: .*learner\.ranks=8"):
        plan("32B", 8, "learner.ranks=2", "learner.offload_optimizer=false")


def test_a_quantised_model_is_refused_before_ray_starts(tiny, tmp_path):
    config = write_project(tmp_path, model := tiny("sinks"))
    copy = tmp_path / "quantised"
    copy.mkdir()
    for file in model.iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    described = json.loads((copy / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (copy / "config.json").write_text(json.dumps(described))
    result = agl("train", config, f"model.name={copy}")
    assert result.returncode == 2 and "is quantised (mxfp4)" in result.stderr and not (tmp_path / "run").exists()


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_planned_peak_is_within_15_percent_of_the_measured_one(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("CXX", "no-such-compiler")  # a GPU runs transformers' own layers
    config = Qwen3Config(**dict(zip(SHAPE, (256, 1024, 8, 4, 2), strict=True)), head_dim=64, vocab_size=4096)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    run_ranks("tests.support.peaks", tmp_path, ranks)
    ratios = {
        name: planned / real for name, (planned, real) in json.loads((tmp_path / "peaks-0.json").read_text()).items()
    }
    print(ratios)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.15)
