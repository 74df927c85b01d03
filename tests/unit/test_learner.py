"""The learner against plain transformers. On a machine with a GPU these run there."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from agl_ray.config.schema import LearnerConfig
from agl_ray.model.loading import load_model
from agl_ray.training.learner import policy, token_scores, tree_attention
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.rl.packs import flat_pack, tree_pack
from agl_ray.training.rl.samples import Sample, samples_of
from agl_ray.types.training import Trajectory
from tests.support.batches import (
    backward,
    gradient_of,
    learner_config,
    mixed_batch,
    plain_gradient,
    relative_error,
    step,
)
from tests.support.configs import learner_of
from tests.support.models import plain_logprobs, plain_model, tensors_in
from tests.support.rank import CASES, CRITICS, ppo_gradient

EXACT = 1e-4  # fp32 rounding is about 1e-6; a wrong mask, weight or position is above 1e-2


def start(folder, *overrides, checkpoint=None):
    return learner_of(learner_config(folder, *overrides), Rank(), checkpoint)


def weights_of(learner):
    state = learner.policy.model.state_dict() | learner.actor.trained()
    return {name: tensor.detach().cpu().float().clone() for name, tensor in state.items()}


@pytest.fixture(scope="module")
def batch(tiny):
    return mixed_batch(tiny())


@pytest.fixture(scope="module")
def expected(tiny, batch):
    return plain_gradient(tiny(), *batch)


@pytest.mark.parametrize("packing", ["tree", "flat"])
@pytest.mark.parametrize("pack_tokens", [1, 40, 70, 4096])
def test_the_gradient_is_the_plain_one_for_any_packing(tiny, batch, expected, packing, pack_tokens):
    learner = start(tiny(), f"learner.packing={packing}", f"learner.pack_tokens={pack_tokens}")
    metrics = backward(learner, *batch)
    assert relative_error(gradient_of(learner), expected) < EXACT
    assert 0.1 < metrics["policy/clip_fraction"] < 0.9


def test_recomputed_activations_and_chunked_logits_change_nothing(tiny, batch, expected, monkeypatch):
    monkeypatch.setattr(policy, "LOGITS_PER_CHUNK", 7 * 320)
    learner = start(tiny(), "learner.activation_checkpointing=true")
    passes = []
    learner.policy.blocks[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    backward(learner, *batch)
    assert len(passes) == 2
    assert relative_error(gradient_of(learner), expected) < EXACT


@pytest.mark.parametrize("kind", ["llama", "windowed"])
@pytest.mark.parametrize("block", [1, 7])
@pytest.mark.usefixtures("with_and_without_kernels")
def test_attention_and_scores_in_small_blocks_change_nothing(tiny, monkeypatch, kind, block):
    monkeypatch.setattr(tree_attention, "BLOCK_TOKENS", block)
    monkeypatch.setattr(tree_attention, "BLOCK_NODES", block)
    monkeypatch.setattr(token_scores, "CPU_LOGITS_AT_ONCE", block * 320)
    batch, learner = mixed_batch(tiny(kind)), start(tiny(kind), "algorithm.entropy_coef=0.2")
    backward(learner, *batch)
    assert not learner.policy.has_dense_masks
    assert relative_error(gradient_of(learner), plain_gradient(tiny(kind), *batch, entropy_coef=0.2)) < EXACT


def test_biases_and_the_padding_token_get_the_plain_gradient(tiny):
    trajectories, credits = batch = mixed_batch(tiny("padded"))
    for trajectory in trajectories.values():
        for call in trajectory.calls:
            call.prompt_ids[2] = 7  # the padding token
    learner, expected = start(tiny("padded"), "learner.pack_tokens=40"), plain_gradient(tiny("padded"), *batch)
    backward(learner, trajectories, credits)
    assert relative_error(gradient_of(learner), expected) < EXACT
    assert not gradient_of(learner)["model.embed_tokens.weight"][7].any()


@pytest.mark.parametrize("kind", ["windowed", "capped", "dropout", "block_dropout", "convolution"])
def test_other_architectures_give_the_plain_gradient(tiny, kind):
    batch = mixed_batch(tiny(kind))
    learner = start(tiny(kind), "learner.activation_checkpointing=true")
    backward(learner, *batch)
    assert relative_error(gradient_of(learner), plain_gradient(tiny(kind), *batch)) < EXACT
    flat = ["The learner packs flat rows, not prefix trees, for this model: it has conv layers."]
    assert learner.notices == (flat if kind == "convolution" else [])


def test_kl_and_entropy_terms(tiny, batch, tmp_path):
    learner = start(tiny(), "algorithm.kl_coef=0.3", "algorithm.entropy_coef=0.2", "train.lr=3e-3")
    assert step(learner, *batch)["policy/kl"] < 1e-6
    learner.export(tmp_path)
    metrics = backward(learner, *batch)
    assert metrics["policy/kl"] > 0.01
    assert metrics["tokens/skipped"] == 0  # these terms have a gradient at zero advantage too
    expected = plain_gradient(tmp_path, *batch, kl_coef=0.3, entropy_coef=0.2, reference=tiny())
    assert relative_error(gradient_of(learner), expected) < EXACT


def test_each_shared_token_is_computed_once_and_zero_advantage_not_at_all(tiny, batch):
    trajectories, credits = batch
    rows = {
        name: [(*call.prompt_ids, *call.output_ids[:-1]) for call in trajectories[name].calls] for name in trajectories
    }
    useful = [row for name, credit in credits.items() if credit.advantage for row in rows[name]]
    learner, seen = start(tiny()), []
    learner.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    metrics = backward(learner, *batch)
    assert metrics["tokens/computed"] == len({row[: end + 1] for row in useful for end in range(len(row))})
    assert metrics["tokens/flat"] == sum(map(len, useful))
    assert metrics["tokens/skipped"] == len(rows["average"][0])
    assert seen == [128 if torch.cuda.is_available() else metrics["tokens/computed"]]  # FlexAttention pads


def test_the_gap_shows_stale_logprobs_even_when_nothing_is_learned(tiny):
    learner = start(tiny())
    fresh, credits = mixed_batch(tiny(), noise=0)
    assert backward(learner, fresh, credits)["policy/logprob_gap"] < 1e-4
    learner, before = start(tiny()), weights_of(learner)
    stale, _ = mixed_batch(tiny(), noise=0.5)
    metrics = step(learner, stale, {name: replace(credit, advantage=0.0) for name, credit in credits.items()})
    assert metrics["policy/logprob_gap"] > 0.1
    assert (metrics["train/updated"], metrics["tokens/computed"]) == (0, 0)
    assert relative_error(weights_of(learner), before) == 0


def test_a_gradient_that_is_not_finite_is_counted_and_leaves_the_weights(tiny, batch):
    trajectories, credits = batch
    (call,) = trajectories["long"].calls
    poisoned = {"long": Trajectory("long", [replace(call, logprobs=np.full_like(call.logprobs, np.nan))])}
    learner = start(tiny(), "algorithm.entropy_coef=0.1")
    before = weights_of(learner)
    metrics = step(learner, trajectories | poisoned, credits | {"long": replace(credits["long"], weight=float("inf"))})
    assert (metrics["train/updated"], metrics["train/nonfinite_gradient"]) == (0, 1)
    assert all(np.isfinite(value) for value in metrics.values())  # or metrics.jsonl would not be JSON
    assert relative_error(weights_of(learner), before) == 0
    assert step(learner, *batch)["train/updated"] == 1


def test_a_step_is_plain_adamw_with_a_clipped_norm(tiny, batch, expected):
    model = plain_model(tiny())
    for name, parameter in model.named_parameters():
        parameter.grad = expected[name].clone()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.5).step()
    learner = start(tiny(), "train.lr=1e-3", "train.max_grad_norm=0.1", "train.weight_decay=0.5")
    assert step(learner, *batch)["train/grad_norm"] == pytest.approx(float(norm), rel=EXACT)
    assert relative_error(weights_of(learner), model.state_dict()) < EXACT


def test_bf16_arithmetic_keeps_fp32_master_weights(tiny, tmp_path):
    batch = mixed_batch(tiny(), noise=0)
    learner = start(tiny(), "model.precision=bf16")
    backward(learner, *batch)
    assert EXACT < relative_error(gradient_of(learner), plain_gradient(tiny(), *batch)) < 0.1
    before = weights_of(learner)
    step(learner, *batch)  # at lr 1e-6, far below the spacing of bf16
    name = "model.layers.0.mlp.up_proj.weight"
    assert (weights_of(learner)[name] != before[name]).float().mean() > 0.9
    learner.export(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[name].dtype == torch.bfloat16


def test_the_saved_model_gives_the_learners_logprobs_in_plain_transformers(tiny, batch, tmp_path):
    learner = start(tiny(), "train.lr=1e-2")
    step(learner, *batch)
    learner.save(tmp_path)
    (call,) = batch[0]["long"].calls
    with torch.no_grad():
        logprobs = learner.policy(tree_pack([Sample("long", call, 1.0, 1.0)]))[0].cpu().numpy()
    saved, base = (
        plain_logprobs(plain_model(folder), call.prompt_ids, call.output_ids) for folder in (tmp_path / "model", tiny())
    )
    np.testing.assert_allclose(saved, logprobs, atol=1e-4)
    assert np.abs(saved - base).mean() > 0.1


def test_training_goes_on_exactly_after_a_checkpoint_or_an_offload(tiny, batch, tmp_path):
    unbroken, offloaded = start(tiny(), "train.lr=1e-3"), start(tiny(), "train.lr=1e-3")
    for learner in (unbroken, offloaded):
        step(learner, *batch)
    unbroken.save(tmp_path)
    before = torch.cuda.memory_allocated()
    offloaded.offload()
    if torch.cuda.is_available():  # weights and both moments have left
        assert before - torch.cuda.memory_allocated() >= 12 * sum(
            each.numel() for each in offloaded.policy.parameters()
        )
    offloaded.onload()
    resumed = start(tiny(), "train.lr=1e-3", checkpoint=tmp_path)
    for learner in (unbroken, offloaded, resumed):
        step(learner, *batch)
    assert relative_error(weights_of(resumed), weights_of(unbroken)) < 1e-5
    assert relative_error(weights_of(offloaded), weights_of(unbroken)) < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two NCCL ranks need two GPUs")
def test_two_ranks_give_the_gradient_of_one(tiny, batch, expected, tmp_path):
    command = [sys.executable, "-m", "tests.support.rank", str(tiny()), str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(index)]) for index in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    gradients = torch.load(tmp_path / "gradients.pt")
    for case in CASES:
        assert relative_error(gradients[case], expected) < EXACT, case
    adapted = start(tiny(), "model.lora_rank=4", "train.lr=1e-2")
    step(adapted, *batch)
    adapted.export(tmp_path / "lora on one")
    assert relative_error(tensors_in(tmp_path / "lora"), tensors_in(tmp_path / "lora on one")) < 1e-3
    alone = plain_gradient(tiny(), batch[0], {"long": batch[1]["long"]})
    assert relative_error(gradients["one sample"], alone) < EXACT

    for kind in CRITICS:
        assert relative_error(gradients[kind], ppo_gradient(start(tiny(), *CRITICS[kind]), *batch)) < EXACT, kind

    dithered = [start(tiny(), "model.precision=bf16", checkpoint=each) for each in (tmp_path / "dithered", None)]
    # A remainder of exactly half a step is saved one step of fp32 short. Another dither would differ by 1e-3.
    assert relative_error(*map(weights_of, dithered)) < 1e-9

    one_rank = start(tiny(), "train.lr=1e-3")
    step(one_rank, *batch)
    resumed = start(tiny(), "train.lr=1e-3", checkpoint=tmp_path / "checkpoint")
    for learner in (one_rank, resumed):
        step(learner, *batch)
    assert relative_error(weights_of(resumed), weights_of(one_rank)) < EXACT


@pytest.mark.full
@pytest.mark.parametrize("kind", ["llama", "windowed"])
@torch.no_grad()
def test_flex_attention_masks_give_the_flat_logprobs(tiny, kind):
    """FlexAttention has no backward pass on a CPU, so without a GPU only this checks its masks."""
    trajectories, credits = mixed_batch(tiny(kind))
    samples = samples_of(trajectories, credits)
    model = policy.Policy(load_model(tiny(kind), torch.float32).to("cuda" if torch.cuda.is_available() else "cpu"))
    flat = model(flat_pack([[sample] for sample in samples])).logprobs
    model.use_attention(policy.FLEX_ATTENTION)
    tree = model(tree_pack(samples)).logprobs
    torch.testing.assert_close(tree.sort().values, flat.sort().values, atol=1e-4, rtol=0)


@pytest.mark.full
@torch.no_grad()
def test_flex_attention_raises_when_it_cannot_be_compiled_again(tiny, monkeypatch):
    monkeypatch.setattr(tree_attention, "MOST_COMPILATIONS", 0)
    torch.compiler.reset()
    model = policy.Policy(load_model(tiny(), torch.float32).to("cuda" if torch.cuda.is_available() else "cpu"))
    model.use_attention(policy.FLEX_ATTENTION)
    with pytest.raises(Exception, match="recompile"):
        model(tree_pack(samples_of(*mixed_batch(tiny()))))


@pytest.mark.slow
def test_in_bf16_the_self_check_accepts_our_attention_on_a_real_model_and_refuses_a_leak(smol, monkeypatch):
    from agl_ray.training.learner import self_check
    from tests.support.bare import bare_learner

    policy = bare_learner(smol, {"model.precision": "bf16", "model.lora_rank": 1}).policy
    assert not policy.has_dense_masks

    def seeing_siblings(samples):
        pack = tree_pack(samples)
        return replace(pack, subtree_end=np.full_like(pack.subtree_end, len(pack.subtree_end)))

    monkeypatch.setattr(self_check, "tree_pack", seeing_siblings)
    policy.use_attention("sdpa")
    assert not self_check.choose_attention([policy], LearnerConfig(), next(policy.parameters()).device)[0]
