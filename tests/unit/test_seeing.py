"""The engines and the learner with images, against one plain forward pass of transformers for each sequence."""

import asyncio
import functools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from agl_ray.model.files import model_folder
from agl_ray.model.vision import Vision
from agl_ray.training.learner import pack_images
from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.training.sampler.vllm_images import VllmImages
from agl_ray.types import InputError
from agl_ray.types.calls import Sampling
from tests.support.batches import backward, gradient_of, relative_error, step
from tests.support.models import VOCABULARY, tensors_in
from tests.support.seeing import (
    FAMILIES,
    Prompts,
    SeeingBatch,
    opened,
    picture,
    plain_seeing_logprobs,
    plain_seeing_model,
    write_seeing_model,
)
from tests.unit.test_engines import NO_VLLM
from tests.unit.test_learner import EXACT, start

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
ENGINES = ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, NO_VLLM])]


@pytest.fixture(scope="module")
def batches(seeing):
    """A family's batch, and its plain gradient."""
    return functools.cache(lambda family: (batch := SeeingBatch(seeing(family)), batch.plain_gradient()))


@pytest.fixture
def encoded(monkeypatch):
    """Each image that a tower is given."""
    urls, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda self, model, url: urls.append(url) or encode(self, model, url))
    return urls


def is_of_tower(name):
    return "language_model" not in name and "text_model" not in name and "lm_head" not in name


def engine_for(folder, kind="torch", **options):
    return closing(start_engine(EngineSettings(kind, str(folder), "fp32", 1024, 0.3, True, image_options=options)))


async def assert_samples_plainly(engine, model, prompts, *each_prompt, **options):
    sampling = [Sampling(6, 1.0, seed, (), images=prompts.by_id(ids)) for seed, ids in enumerate(each_prompt)]
    replies = await asyncio.gather(*map(engine.generate, each_prompt, sampling))
    for ids, reply in zip(each_prompt, replies, strict=True):
        with torch.no_grad():
            expected = plain_seeing_logprobs(model, ids, reply.ids, prompts.in_order(ids), **options)
        np.testing.assert_allclose(reply.logprobs, expected, atol=2e-3)
    return replies


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("setting", ["packing=tree", "packing=flat", "pack_tokens=1"])
def test_the_gradient_is_the_plain_one_and_a_frozen_tower_encodes_each_image_once(batches, encoded, family, setting):
    batch, expected = batches(family)
    learner = start(batch.folder, f"learner.{setting}")
    encoded.clear()
    assert backward(learner, *batch)["policy/logprob_gap"] < 1e-4
    of_text = {name: each for name, each in expected.items() if not is_of_tower(name)}
    assert relative_error(gradient_of(learner), of_text) < EXACT
    assert len(encoded) == len(set(encoded)) == 4
    assert not any("flat rows" in each for each in learner.notices)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("with_and_without_kernels")
def test_a_trained_tower_gets_the_plain_gradient(batches, family):
    batch, expected = batches(family)
    learner = start(batch.folder, "images.train_tower=true", "learner.activation_checkpointing=true")
    backward(learner, *batch)
    for is_wanted in (True, False):
        ours, plain = (
            {name: each for name, each in gradient.items() if is_of_tower(name) == is_wanted}
            for gradient in (gradient_of(learner), expected)
        )
        assert relative_error(ours, plain) < EXACT


def test_a_step_counts_its_images_and_the_reference_shares_their_features(batches):
    batch, _ = batches("idefics3")
    learner = start(batch.folder, "algorithm.kl_coef=0.1", "train.lr=1e-3")
    for _ in range(2):
        metrics = step(learner, *batch)
        assert metrics["images/distinct"] == metrics["images/encoded"] == 4
    assert metrics["tokens/computed"] < 0.7 * metrics["tokens/flat"]


def test_features_past_the_learners_limit_are_encoded_again(batches, encoded, monkeypatch):
    monkeypatch.setattr(pack_images, "_FEATURE_BYTES", 1)
    batch, expected = batches("idefics3")
    backward(learner := start(batch.folder, "learner.pack_tokens=1"), *batch)
    assert len(encoded) > 4 and len(learner.policy.images.frozen_features) == 1
    found = gradient_of(learner)
    assert relative_error(found, {name: expected[name] for name in found}) < EXACT


async def test_a_request_without_its_images_file_fails_alone(batches):
    batch, _ = batches("idefics3")
    prompt = batch.trajectories["three turns"].calls[0].prompt_ids
    with engine_for(batch.folder) as engine:
        with pytest.raises(KeyError):
            await engine.generate(prompt, Sampling(4, 1.0, 0, ()))
        assert not engine.batch._cache._users.any()
        await assert_samples_plainly(engine, plain_seeing_model(batch.folder), batch.prompts, prompt)


def test_the_learner_never_trains_on_placeholders_without_their_pixels(batches, tiny):
    batch, _ = batches("idefics3")
    blind = {name: replace(each, images={}) for name, each in batch.trajectories.items()}
    with pytest.raises(RuntimeError, match="the learner lacks its file"):
        backward(start(batch.folder), blind, batch.credits)
    with pytest.raises(RuntimeError, match=r"Was images\.processor changed"):
        backward(start(batch.folder, "images.processor={size: {longest_edge: 48}}"), *batch)
    with pytest.raises(InputError, match="reads only text"):
        backward(start(tiny()), *batch)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("with_and_without_kernels")
async def test_the_engine_tells_images_apart_in_its_batch_and_its_cache(batches, encoded, family):
    batch, _ = batches(family)
    prompts = [call.prompt_ids for each in batch.trajectories.values() for call in each.calls]
    model = plain_seeing_model(batch.folder)
    with engine_for(batch.folder) as engine:
        encoded.clear()
        await assert_samples_plainly(engine, model, batch.prompts, *prompts)
        for prompt in prompts:  # now from the cache
            await assert_samples_plainly(engine, model, batch.prompts, prompt)
        assert len(encoded) == 4


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("family", FAMILIES)
async def test_new_weights_see_anew_and_no_placeholder_is_sampled(tmp_path, family, kind):
    if kind == "vllm" and family != "idefics3":
        pytest.importorskip("torchvision", reason="vLLM needs it for this family")
    first, other = (write_seeing_model(tmp_path / str(n), family, n, has_real_template=False) for n in range(2))
    prompts, tensors = Prompts(first), tensors_in(other)
    shown = [prompts.ids("hello ", picture(seed), " and ", picture(5, (16, 40)), " there") for seed in (1, 2)]
    head = tensors[max(tensors, key=lambda name: ("lm_head" in name, "embed_tokens" in name))]
    head[VOCABULARY] = 30 * head[5]  # so that the placeholder is often the likeliest
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(other / "model.safetensors")
    with engine_for(first, kind) as engine:
        await assert_samples_plainly(engine, plain_seeing_model(first), prompts, *shown)
        await engine.load(str(other))
        replies = await assert_samples_plainly(engine, plain_seeing_model(other), prompts, *shown * 3)
    assert not any(VOCABULARY in reply.ids for reply in replies)


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_gets_one_token_for_each_image_and_so_expands_it_only_once(seeing, family):
    prompts, images = Prompts(seeing(family)), VllmImages.of(seeing(family), {})
    ids = prompts.ids("hello\n", first := picture(1), second := picture(2, (16, 40)), "\nthere", first)
    token = prompts.codec.images.family.token.join(prompts.codec.template.image_frame)
    given = images.vllm_prompt(ids, prompts.by_id(ids))
    assert given["prompt_token_ids"] == prompts.codec.encode(f"hello\n{token}{token}\nthere{token}").tolist()
    assert given["multi_modal_data"]["image"] == list(map(opened, (first, second, first)))
    with pytest.raises(NotImplementedError, match="vLLM made other tokens"):
        images.check_expansion(ids, given["prompt_token_ids"])


@pytest.mark.full
@pytest.mark.parametrize("kind", ENGINES)
async def test_the_real_smolvlm_samples_as_in_transformers(kind):
    folder, options = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), {"size": {"longest_edge": 1024}}
    prompts = Prompts(folder, **options)
    shown = prompts.ids("<|im_start|>User:", picture(1, (90, 40)), "What is this?<end_of_utterance>\nAssistant:")
    assert (shown < 0).sum() == 3 * 64  # two tiles, and the whole
    with engine_for(folder, kind, **options) as engine:
        await assert_samples_plainly(engine, plain_seeing_model(folder), prompts, shown, **options)
