"""SFT's choice and loss, mini-batches, LoRA, and `agent_match`, against plain implementations."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.algorithm.sft import best_rollouts
from agl_ray.cli.export import export_run
from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.conversations import as_calls
from agl_ray.training.learner.lora import write_merged
from agl_ray.training.learner.network import Optimizer
from agl_ray.training.rl.packs import tree_pack
from agl_ray.training.rl.samples import Sample
from agl_ray.training.rl.updates import plan_updates
from agl_ray.types.training import Credit, Group
from tests.support import agents
from tests.support.batches import backward, gradient_of, learner_config, mixed_batch, relative_error, step
from tests.support.models import END, plain_distributions, plain_logprobs, plain_model
from tests.unit.test_learner import EXACT, start
from tests.unit.test_maths import outcome

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize(
    ("rewards", "fraction", "kept"),
    [
        ([[1, 1, 1], [1, 0, 0]], 0.5, ["0.0", "1.0", "0.1"]),  # each task's best comes first
        ([[0, 1], [0, 0]], 0.5, ["0.1"]),  # failures do not make up the number
        ([[0, 0], [0, None]], 0.5, []),
        ([[1, 1], [1, 1]], 0.5, ["0.0", "1.0"]),
        ([[-3, -1], [-2, None]], 0.1, ["0.1"]),
    ],
)
def test_the_best_fraction_by_hand(rewards, fraction, kept):
    groups = [
        Group("", [outcome(f"{g}.{n}", reward) for n, reward in enumerate(each)]) for g, each in enumerate(rewards)
    ]
    assert [each.rollout_id for each in best_rollouts(groups, fraction)] == kept


@given(st.lists(st.integers(1, 50), max_size=12), st.integers(1, 15), st.integers(1, 3))
def test_each_epoch_has_every_rollout_once_and_each_update_is_a_mean(lengths, mini_batches, epochs):
    advantages = {outcome(str(n), 1.0, tokens=length): 1.0 for n, length in enumerate(lengths)}
    for aggregation in ("rollout_mean", "token_mean"):
        updates = plan_updates(advantages, aggregation, mini_batches, epochs)
        assert sorted(int(name) for update in updates for name in update) == sorted([*range(len(lengths))] * epochs)
        for update in filter(None, updates):
            assert sum(credit.weight * lengths[int(name)] for name, credit in update.items()) == pytest.approx(1)


def test_sfts_gradient_is_that_of_cross_entropy(tiny):
    trajectories, credits = mixed_batch(tiny())
    credits = {name: Credit(1.0, credit.weight) for name, credit in credits.items()}
    learner, model = start(tiny(), "algorithm.name=sft"), plain_model(tiny())
    backward(learner, trajectories, credits)
    for name, credit in credits.items():
        for call in trajectories[name].calls:
            logprobs = plain_distributions(model, call.prompt_ids, call.output_ids, 1.0)
            (
                credit.weight
                * torch.nn.functional.nll_loss(logprobs, torch.tensor(call.output_ids).long(), reduction="sum")
            ).backward()
    assert relative_error(gradient_of(learner), {name: each.grad for name, each in model.named_parameters()}) < EXACT


def test_a_conversation_trains_on_exactly_its_replies_and_their_end_tokens(tiny):
    messages = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["hello", "there", "and", "the user"], strict=True)
    ]
    tokenizer, codec = AutoTokenizer.from_pretrained(tiny()), ChatCodec(tiny())
    first, second = (record.call for record in as_calls(codec, {"messages": messages}))
    assert first.output_ids.tolist() == [*tokenizer.encode("there"), END]
    assert tokenizer.decode([*second.prompt_ids, *second.output_ids]) + "\n" == tokenizer.apply_chat_template(
        messages, tokenize=False
    )
    for bad, reason in (
        (messages[:3], "end with"),
        (messages * 40, "context holds 512"),
        ([{"role": "user"}, messages[1]], "message 1"),
    ):
        with pytest.raises(ValueError, match=reason):
            as_calls(codec, {"messages": bad})


async def test_iterative_sft_learns_from_its_best_rollouts_alone(fit, exported):
    options = [
        "algorithm.name=sft",
        "algorithm.group_size=8",
        "algorithm.keep_fraction=0.25",
        "sampler.temperature=0.8",
        "train.steps=4",
    ]
    steps = await fit(agents.letters, *options, "train.lr=1e-2", "train.mini_batches=2", "train.epochs=2")
    assert steps[-1]["train/reward"] > steps[0]["train/reward"] + 0.2
    assert steps[0]["train/updated"] == 4 and steps[-1]["policy/logprob_gap"] < 1e-4
    rewards = sorted((each["reward"], each["step"] or 0) for each in exported()[:16])
    assert [step for _, step in rewards] == [0] * 12 + [1] * 4


def test_loras_gradient_is_pefts_and_training_goes_on_exactly_after_a_checkpoint(tiny, tmp_path):
    trajectories, credits = batch = mixed_batch(tiny())
    options = [
        "model.lora_rank=4",
        "model.lora_alpha=8",
        "algorithm.name=sft",
        "train.lr=1e-2",
        "learner.activation_checkpointing=true",
    ]
    learner = start(tiny(), *options)
    step(learner, *batch)
    learner.save(tmp_path / "saved")
    resumed = start(tiny(), *options, checkpoint=tmp_path / "saved")
    plain = PeftModel.from_pretrained(
        plain_model(tiny()), tmp_path / "saved/adapter", is_trainable=True, torch_device="cpu"
    )
    for name, credit in credits.items():
        for call in trajectories[name].calls:
            logprobs = plain_distributions(plain, call.prompt_ids, call.output_ids, 1.0)
            (-credit.weight * credit.advantage * logprobs[range(len(logprobs)), call.output_ids].sum()).backward()
    backward(resumed, *batch)
    expected = {name: each.grad for name, each in plain.base_model.model.named_parameters() if each.requires_grad}
    assert relative_error(gradient_of(resumed), expected) < EXACT
    resumed.policy.zero_grad()
    for each in (learner, resumed):
        step(each, *batch)
    assert step(resumed, *batch)["train/loss"] == pytest.approx(step(learner, *batch)["train/loss"], abs=1e-5)


async def test_a_lora_run_exports_the_policy_that_it_sampled_from_merged_or_alone(fit, exported, tiny, tmp_path):
    steps = await fit(agents.letters, "model.lora_rank=4", "train.steps=3", "train.lr=1e-2", val=["v"])
    assert max(step["policy/logprob_gap"] for step in steps[1:]) < 1e-4
    export_run(tmp_path / "run", tmp_path / "merged", None, tmp_path / "adapter")
    (call,) = exported()[-1]["calls"]
    adapted = PeftModel.from_pretrained(plain_model(tiny()), tmp_path / "adapter")
    merged, alone, base = (
        plain_logprobs(model, call["prompt_ids"], call["output_ids"])
        for model in (plain_model(tmp_path / "merged"), adapted, plain_model(tiny()))
    )
    np.testing.assert_allclose([merged, alone], [call["logprobs"]] * 2, atol=1e-3)
    assert np.abs(base - merged).max() > 0.1


@agl.rollout
def team(task, llm):
    for name in ("writer", "helper"):
        with agl.operation(**{"agent.name": name}):
            text = agents.ask(llm, name)
    agl.reward(lambda: agents.share_of_letters(text + agents.ask(llm, "judge")))()


@pytest.mark.parametrize(("match", "trained"), [("null", [True, True, False]), ("writ", [True, False, False])])
async def test_only_the_matching_agent_is_trained_and_never_a_judge(fit, exported, match, trained):
    (step,) = await fit(team, f"algorithm.agent_match={match}", "learner.packing=flat")
    calls = [call for rollout in exported() for call in rollout["calls"]]
    assert [not call["excluded"] for call in calls] == trained * 8
    kept = sum(len(call["prompt_ids"]) + len(call["output_ids"]) - 1 for call in calls if not call["excluded"])
    assert step["tokens/flat"] + step["tokens/skipped"] == kept


async def test_a_pattern_that_matches_nothing_stops_the_run(fit):
    with pytest.raises(agl.RunError, match="agent_match"):
        await fit(team, "algorithm.agent_match=nobody")


def test_an_adapter_of_an_earlier_release_that_covers_the_experts_still_resumes_and_merges(tiny, tmp_path):
    """0.1.0 named its layers so that peft adapted the joined experts too."""
    base, names = tiny("shared_expert"), ["q_proj", "gate_proj", "up_proj", "down_proj"]
    adapted = get_peft_model(plain_model(base), LoraConfig(r=4, target_modules=names, init_lora_weights=False))
    assert any(".experts." in name and "lora" in name for name, _ in adapted.named_parameters())
    adapted.save_pretrained(tmp_path / "adapter")
    trained = {name: each for name, each in adapted.base_model.model.named_parameters() if each.requires_grad}
    dcp.save(Optimizer(trained, 0.0, learner_config(base)).state(), checkpoint_id=tmp_path / "optimizer")
    (call,) = mixed_batch(base)[0]["long"].calls
    expected = plain_logprobs(adapted.eval(), call.prompt_ids, call.output_ids)

    write_merged(tmp_path / "adapter", tmp_path / "merged")
    merged = plain_logprobs(plain_model(tmp_path / "merged"), call.prompt_ids, call.output_ids)
    resumed = start(base, "model.lora_rank=4", checkpoint=tmp_path).policy(tree_pack([Sample("", call, 1, 1)]))
    np.testing.assert_allclose([merged, resumed.logprobs.detach().cpu().numpy()], [expected] * 2, atol=1e-3)
