"""In bf16, one model is trained, sampled and exported, and small updates reach it."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from agl_ray.cli.export import export_run
from agl_ray.model.chat import ChatCodec
from agl_ray.training.learner.lora import write_merged
from agl_ray.training.learner.rounding import add_dither, add_remainder, remainder_of
from agl_ray.training.learner.sharding import Rank
from agl_ray.types.calls import Tool
from tests.support import agents
from tests.support.batches import learner_config, mixed_batch, step
from tests.support.configs import learner_of
from tests.support.models import plain_model, tensors_in, write_tiny_model


def on_the_grid(count=2**21):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def test_the_dither_leaves_the_model_as_it_is():
    odd = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.0**-126, 2.0**-130, 3.38e38]).bfloat16().float().repeat(1000)
    for weights in (on_the_grid(), odd):
        add_dither("layer", master := weights.clone())
        assert torch.equal(master.bfloat16().float(), weights) and not torch.equal(master, weights)


@pytest.mark.parametrize("update", [3e-6, -1e-5, 1e-3])
def test_an_update_far_below_a_step_of_bf16_has_its_full_effect_on_average(update):
    add_dither("layer", master := (weights := on_the_grid()).clone())
    moved = (master.double() + update).float().bfloat16().double() - weights
    assert float(moved.mean()) == pytest.approx(update, rel=0.1)


@given(st.lists(st.floats(width=32, min_value=-(2.0**100), max_value=2.0**100), min_size=1))
def test_rounded_weights_and_their_remainders_give_back_the_master_weights(values):
    master = torch.tensor(values)
    add_remainder(restored := master.bfloat16().float(), remainder_of(master))
    assert torch.equal(restored.bfloat16(), master.bfloat16())
    assert (restored.view(torch.int32) - master.view(torch.int32)).abs().max() <= 1  # at an exact tie


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model whose weights lie on bf16's grid."""
    folder = write_tiny_model(tmp_path_factory.mktemp("published"))
    plain_model(folder).bfloat16().save_pretrained(folder)
    return folder


def flat(folder):
    return torch.cat([each.flatten().double() for _, each in sorted(tensors_in(folder).items())])


def unrounded(learner):
    """The weights that the learner's fp32 parameters stand for, with any adapters merged."""
    parameters = dict(learner.policy.model.named_parameters()) | learner.actor.trained()
    state = {name: each.detach().double() for name, each in parameters.items()}
    merged = {name.replace(".base_layer", ""): each for name, each in state.items() if ".lora_" not in name}
    for layer in (name.removesuffix(".lora_A.default.weight") for name in state if ".lora_A." in name):
        merged[f"{layer}.weight"] += (
            8 * state[f"{layer}.lora_B.default.weight"] @ state[f"{layer}.lora_A.default.weight"]
        )
    return torch.cat([each.flatten() for _, each in sorted(merged.items())])


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_the_export_has_all_of_a_small_update(published, tmp_path, rank):
    config = learner_config(published, "model.precision=bf16", f"model.lora_rank={rank}", "train.lr=5e-6")
    before = unrounded(learner := learner_of(config, Rank()))
    for _ in range(4):
        step(learner, *mixed_batch(published))
    learner.export(tmp_path / "adapter" if rank else tmp_path)
    if rank:
        write_merged(tmp_path / "adapter", tmp_path)
    wanted, start = unrounded(learner) - before, flat(published)

    def share_kept(weights):
        return float((weights - start) @ wanted / (wanted @ wanted))

    assert share_kept(flat(tmp_path)) == pytest.approx(1, abs=0.1)
    assert share_kept((start + wanted).bfloat16()) < 0.4  # rounded to nearest


@pytest.mark.slow
def test_a_small_change_in_an_fp32_starting_model_is_kept(published, tmp_path):
    model = plain_model(published).float()
    with torch.no_grad():
        for weights in model.parameters():
            weights *= 1 + 2**-10  # less than half a step of bf16
    model.save_pretrained(changed := shutil.copytree(published, tmp_path / "changed"))
    learner_of(learner_config(changed, "model.precision=bf16"), Rank()).export(tmp_path / "sampled")
    start = flat(published)
    wanted, matrices = flat(changed) - start, start.abs() < 0.5  # the few norms would outweigh the rest
    kept = (flat(tmp_path / "sampled") - start)[matrices] @ wanted[matrices] / wanted[matrices].square().sum()
    assert kept == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_has_the_samplers_weights_and_resumes_to_the_same_ones(published, tmp_path, rank):
    config = learner_config(published, "model.precision=bf16", f"model.lora_rank={rank}", "train.lr=1e-5")
    batch, learner = mixed_batch(published), learner_of(config, Rank())
    step(learner, *batch)
    learner.save(checkpoint := tmp_path / "checkpoint")
    learner.export(tmp_path / "sampled")
    assert torch.equal(flat(checkpoint / ("adapter" if rank else "model")), flat(tmp_path / "sampled"))
    if rank:
        write_merged(checkpoint / "adapter", checkpoint / "model")
    assert AutoModelForCausalLM.from_pretrained(checkpoint / "model").dtype == torch.bfloat16
    for name, each in (("unbroken", learner), ("resumed", learner_of(config, Rank(), checkpoint))):
        step(each, *batch)
        each.export(tmp_path / name)
    assert torch.equal(flat(tmp_path / "unbroken"), flat(tmp_path / "resumed"))
    assert not torch.equal(flat(tmp_path / "unbroken"), flat(tmp_path / "sampled"))


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("temperature", [0.0, 0.6])
async def test_an_export_samples_and_renders_tools_as_validation_did(fit, exported, tmp_path, temperature):
    base = write_tiny_model(tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.8, "repetition_penalty": 1.3}')
    await fit(agents.letters, f"model.name={base}", f"sampler.val_temperature={temperature}", val=["v"])
    export_run(tmp_path / "run", folder := tmp_path / "model", None)

    call, model = exported()[-1]["calls"][0], AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(torch.tensor([call["prompt_ids"]]), output_scores=True, return_dict_in_generate=True)
    first = output.scores[0][0].log_softmax(-1)
    assert first.isfinite().all() and float(first[call["output_ids"][0]]) == pytest.approx(
        call["logprobs"][0], abs=1e-4
    )
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == temperature
    if not temperature:
        np.testing.assert_array_equal(output.sequences[0, len(call["prompt_ids"]) :], call["output_ids"])

    tool = Tool("add", "Adds é.", {"type": "object", "properties": {"a": {"type": "integer"}}})

    def chat(arguments):
        calls = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}] * 2
        results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in "23"]
        return [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]

    trained = ChatCodec(base).template.render(chat('{"a": 1}'), [tool])
    assert "Adds é." in trained and '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>' in trained
    assert trained == ChatCodec(folder).template.render(chat('{"a": 1}'), [tool])
    assert trained == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat({"a": 1}), tools=[tool.as_openai()], tokenize=False, add_generation_prompt=True
    )
