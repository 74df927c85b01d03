"""A tiny model of each family trains, is sampled, exports and resumes, whole and with LoRA. With a GPU, on that."""

import asyncio
import socket
import weakref

import numpy as np
import pytest
import torch
from peft import PeftModel

from agl_ray.model.loading import pick_device
from agl_ray.training.learner import policy
from agl_ray.training.learner.lora import write_merged
from agl_ray.training.rl.packs import flat_pack, tree_pack
from agl_ray.training.rl.samples import Sample
from agl_ray.training.sampler import EngineSettings, start_engine
from agl_ray.types.calls import Call, Channel, Sampling
from tests.support import bare
from tests.support.batches import backward, gradient_of, mixed_batch, plain_gradient, relative_error, step
from tests.support.models import plain_logprobs, plain_model, tensors_in, write_tiny_model

pytestmark = pytest.mark.slow
DENSE = ["llama", "stored_head", "vision"]
WINDOWED = ["windowed", "wide_window", "ignored_window", "capped"]
EXPERTS = ["experts", "many_experts", "shared_expert", "sinks"]
HYBRID = ["hybrid", "hybrid_with_vision", "convolution"]
PROMPT = np.arange(10, 50, dtype=np.int32)  # longer than every window
CLOSE = 2e-3


def shapes(folder):
    return {name: tensor.shape for name, tensor in tensors_in(folder).items()}


async def sample_from(learner, base, lora_rank, folder):
    engine = start_engine(EngineSettings("torch", str(base), "fp32", 512, 0.1, shares_gpu=True, lora_rank=lora_rank))
    await engine.sleep(keep_weights=lora_rank > 0)
    if lora_rank:
        learner.export(folder)
        await engine.load(str(folder))
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        channel = Channel(*listener.getsockname(), senders=1, receivers=1, timeout_s=60)
        sent = asyncio.to_thread(learner.stream, channel, listener.detach(), as_stored=False)
        assert await asyncio.gather(sent, engine.load(channel)) == [None, None]
    reply = await engine.generate(PROMPT, Sampling(12, 1.0, 0, ()))
    engine.close()
    return Call(PROMPT, np.array(reply.ids, np.int32), np.array(reply.logprobs, np.float32), 1.0, 0, "length")


@torch.no_grad()
def logprobs_of(learner, call, is_tree):
    sample = Sample("", call, 1.0, 1.0)
    return learner.policy(tree_pack([sample]) if is_tree else flat_pack([[sample]])).logprobs.cpu().numpy()


@pytest.mark.parametrize("lora_rank", [0, 4], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", DENSE + WINDOWED + EXPERTS + HYBRID)
def test_learner_sampler_and_export_are_one_model(tmp_path, kind, lora_rank):
    base, settings = write_tiny_model(tmp_path / "base", kind), {"model.lora_rank": lora_rank, "train.lr": 1e-2}
    learner, batch = bare.bare_learner(base, settings), mixed_batch(base)
    assert {each.device.type for each in learner.actor.trained().values()} == {pick_device().type}
    is_tree = not any("flat rows" in notice for notice in learner.notices)
    assert is_tree == (kind not in HYBRID), learner.notices
    has_experts = kind in [*EXPERTS, "hybrid"]
    assert any("routed experts" in notice for notice in learner.notices) == bool(lora_rank and has_experts)
    if not lora_rank:
        backward(learner, *batch)
        expected = {name: each for name, each in plain_gradient(base, *batch).items() if each is not None}
        assert relative_error(gradient_of(learner), expected) < CLOSE
        learner.policy.zero_grad()
    assert step(learner, *batch)["train/updated"] == 1

    learner.save(checkpoint := tmp_path / "checkpoint")
    if lora_rank:
        write_merged(checkpoint / "adapter", tmp_path / "merged")
    export = tmp_path / "merged" if lora_rank else checkpoint / "model"
    assert shapes(export) == shapes(base)
    call = asyncio.run(sample_from(learner, base, lora_rank, tmp_path / "published"))
    models = [plain_model(export)]
    if lora_rank:
        models.append(PeftModel.from_pretrained(plain_model(base), checkpoint / "adapter", torch_device="cpu"))
    for logprobs in [
        logprobs_of(learner, call, is_tree),
        *(plain_logprobs(m, PROMPT, call.output_ids) for m in models),
    ]:
        np.testing.assert_allclose(logprobs, call.logprobs, atol=CLOSE)
    assert np.abs(plain_logprobs(plain_model(base), PROMPT, call.output_ids) - call.logprobs).mean() > 0.05

    resumed = bare.bare_learner(base, settings, checkpoint)
    for each in (learner, resumed):
        step(each, *batch)
    np.testing.assert_allclose(logprobs_of(resumed, call, is_tree), logprobs_of(learner, call, is_tree), atol=CLOSE)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offloading_changes_nothing_and_leaves_the_state_in_host_memory(tmp_path, precision):
    base, settings = write_tiny_model(tmp_path / "base"), {"train.lr": 1e-3, "model.precision": precision}
    offloading = settings | {"learner.offload_optimizer": True, "learner.offload_activations": True}
    plain, offloaded, batch = bare.bare_learner(base, settings), bare.bare_learner(base, offloading), mixed_batch(base)
    for learner, name in ((plain, "plain"), (offloaded, "offloaded")):
        step(learner, *batch)
        learner.offload()  # as when it shares its GPU
        learner.onload()
        step(learner, *batch)
        learner.export(tmp_path / name)
    change = relative_error(tensors_in(tmp_path / "plain"), tensors_in(base))
    assert relative_error(tensors_in(tmp_path / "offloaded"), tensors_in(tmp_path / "plain")) < 0.1 * change
    masters, state = offloaded.actor.trained().values(), offloaded.actor.optimizer.state().values()
    assert {each.device.type for each in [*masters, *(one["exp_avg"] for one in state)]} == {"cpu"}
    assert not {each.data_ptr() for each in masters} & {each.data_ptr() for each in offloaded.policy.parameters()}


@pytest.mark.parametrize("offloads", [False, True])
def test_offloaded_activations_are_freed_during_the_forward_pass(tmp_path, monkeypatch, offloads):
    if pick_device().type == "cpu":  # where moving to the host would copy nothing
        copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor)
        monkeypatch.setattr(policy, "save_on_cpu", lambda pin_memory: copying)
    base, inputs, alive = write_tiny_model(tmp_path), [], []
    learner = bare.bare_learner(
        base, {"learner.activation_checkpointing": True, "learner.offload_activations": offloads}
    )
    learner.policy.blocks[1].register_forward_pre_hook(
        lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage()))
    )
    learner.policy.register_forward_hook(lambda *_: alive.append(inputs[0]() is not None))
    backward(learner, *(batch := mixed_batch(base)))
    assert alive == [not offloads]
    assert relative_error(gradient_of(learner), plain_gradient(base, *batch)) < CLOSE


def test_the_self_check_sees_a_window_that_is_longer_than_its_calls(tmp_path, monkeypatch):
    monkeypatch.setattr("agl_ray.model.loading.ignores_window", lambda _: False)
    config = write_tiny_model(tmp_path, "ignored_window") / "config.json"
    config.write_text(config.read_text().replace('"sliding_window": 5', '"sliding_window": 4096'))
    assert "a tree changes its logprobs" in bare.bare_learner(tmp_path).notices[-1]
