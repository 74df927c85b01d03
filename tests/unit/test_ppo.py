"""PPO's learner, the reference model and the other losses, against plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel

from agl_ray.types.training import Trajectory
from tests.support.batches import backward, gradient_of, mixed_batch, plain_gradient, relative_error, step
from tests.support.models import plain_logprobs, plain_model
from tests.unit.test_learner import EXACT, start, weights_of

pytestmark = pytest.mark.slow
PPO = ["algorithm.name=ppo", "algorithm.gamma=0.9", "algorithm.lam=0.8", "critic.clip=100"]


@pytest.fixture(scope="module")
def batch(tiny):
    """With a reward for each call."""
    trajectories, credits = mixed_batch(tiny(), noise=0.01)
    return trajectories, {
        name: replace(credit, advantage=tuple(credit.advantage - n for n in range(len(trajectories[name].calls))))
        for name, credit in credits.items()
    }


def plain_ppo(folder, reference, trajectories, credits, head, shared, kl_coef):
    """One sequence at a time, with ratios that reach no clip. Returns the models, with their gradients."""
    policy, rows = plain_model(folder), []
    critic = policy if shared else plain_model(reference)
    for name, credit in credits.items():
        tokens = []
        for call, reward in zip(trajectories[name].calls, credit.advantage, strict=True):
            ids = torch.tensor([[*call.prompt_ids, *call.output_ids]])
            states, logits = critic.model(ids).last_hidden_state[0], policy(ids).logits[0]
            frozen = plain_logprobs(plain_model(reference), call.prompt_ids, call.output_ids, call.temperature)
            for n, token in enumerate(call.output_ids):
                before = len(call.prompt_ids) + n - 1
                logprob = (logits[before] / call.temperature).log_softmax(-1)[token]
                earned = reward * (n == len(call.output_ids) - 1) - kl_coef * (logprob.item() - frozen[n])
                tokens.append((earned, head(states[before])[0], (logprob - float(call.logprobs[n])).exp()))
        values = [value.item() for _, value, _ in tokens] + [0]
        errors = [token[0] + 0.9 * values[t + 1] - values[t] for t, token in enumerate(tokens)]
        for t, (_, value, ratio) in enumerate(tokens):
            rows.append((sum(0.72**k * error for k, error in enumerate(errors[t:])), value, ratio, credit.weight))
    mean, spread = np.mean([row[0] for row in rows]), np.std([row[0] for row in rows], ddof=1)
    sum(
        weight * (-float((advantage - mean) / spread) * ratio + 0.5 * (value - float(advantage + value.item())) ** 2)
        for advantage, value, ratio, weight in rows
    ).backward()
    return policy, critic


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(("kind", "packing"), [("head", "tree"), ("head", "flat"), ("separate", "tree")])
def test_the_gradients_of_policy_and_critic_are_the_plain_ones(tiny, batch, tmp_path, kind, packing):
    settings = [*PPO, f"critic.kind={kind}", f"learner.packing={packing}", "learner.pack_tokens=70", "critic.lr=0"]
    settings += ["critic.policy_share=1", "algorithm.kl_coef=0.5", "algorithm.kl_in_reward=true", "train.lr=1e-4"]
    learner = start(tiny(), *settings, "algorithm.clip_low=1", "algorithm.clip_high=9", "algorithm.dual_clip=99")
    step(learner, *batch)  # so that the policy differs from the reference
    learner.export(tmp_path)
    torch.manual_seed(0)
    head = torch.nn.Linear(learner.critic.head.in_features, 1)
    learner.critic.head.load_state_dict(head.state_dict())
    assert backward(learner, *batch)["policy/kl"] != 0
    policy, critic = plain_ppo(tmp_path, tiny(), *batch, head, kind == "head", 0.5)
    assert relative_error(gradient_of(learner), gradients(policy)) < EXACT
    assert relative_error(gradients(learner.critic.head.cpu()), gradients(head)) < EXACT
    if kind == "separate":
        ours = {name: each.grad.cpu() for name, each in learner.critic.network.trained().items()}
        assert (
            relative_error(ours, {name: each for name, each in gradients(critic).items() if each is not None}) < EXACT
        )


@pytest.mark.parametrize("more", [[], ["critic.kind=separate"], ["critic.kind=separate", "model.lora_rank=2"]])
def test_the_critic_warms_up_alone_and_goes_on_exactly_after_a_checkpoint(tiny, batch, tmp_path, more):
    settings = [*PPO, *more, "critic.warmup_steps=1", "critic.lr=2e-3", "train.lr=1e-3"]
    learner = start(tiny(), *settings)
    before = weights_of(learner)
    first = learner.learn(batch[0], [batch[1]] * 8)
    assert (first["train/updated"], first["critic/explained_variance"]) == (0, 0)
    assert relative_error(weights_of(learner), before) == 0
    learner.save(tmp_path)
    resumed = start(tiny(), *settings, checkpoint=tmp_path)
    learner.version = resumed.version = 1
    ours, theirs = (each.learn(batch[0], [batch[1]] * 2) for each in (learner, resumed))
    timed = {key: ours[key] for key in ours if key.startswith(("time/", "learner/"))}
    assert ours == pytest.approx(theirs | timed, abs=1e-5)
    assert ours["train/updated"] == 2 and ours["critic/explained_variance"] > 0.05


def test_with_lora_the_reference_is_the_policy_without_its_adapters(tiny, tmp_path):
    trajectories, credits = mixed_batch(tiny())
    learner = start(tiny(), "model.lora_rank=4", "algorithm.kl_coef=0.1", "train.lr=1e-2")
    step(learner, trajectories, credits)
    learner.export(tmp_path)
    models = plain_model(tiny()), PeftModel.from_pretrained(plain_model(tiny()), tmp_path, torch_device="cpu")
    calls = [
        (call.prompt_ids, call.output_ids, call.temperature) for each in trajectories.values() for call in each.calls
    ]
    drift = np.concatenate([plain_logprobs(models[0], *call) - plain_logprobs(models[1], *call) for call in calls])
    plain = np.minimum(np.expm1(drift) - drift, 10).mean()
    assert backward(learner, trajectories, credits)["policy/kl"] == pytest.approx(plain, rel=1e-3) != 0
    assert len(learner._networks) == 1


def test_gspo_takes_its_ratio_against_the_learner_and_clips_only_later_updates(tiny):
    trajectories, credits = mixed_batch(tiny())
    learner = start(tiny(), "algorithm.variant=gspo", "train.lr=1e-3")
    metrics = backward(learner, trajectories, credits)
    assert (metrics["policy/clip_fraction"], metrics["policy/logprob_gap"] > 0.1) == (0, True)
    assert relative_error(gradient_of(learner), plain_gradient(tiny(), *mixed_batch(tiny(), noise=0))) < EXACT
    assert learner.learn(trajectories, [credits] * 2)["policy/clip_fraction"] > 0.1


def test_a_loss_of_ones_own(tiny, tmp_path):
    (tmp_path / "my_loss.py").write_text("def reinforce(logprobs, advantages, **_): return -advantages * logprobs")
    learner = start(tiny(), f"algorithm.loss={tmp_path}/my_loss.py:reinforce")
    backward(learner, *mixed_batch(tiny()))
    assert relative_error(gradient_of(learner), plain_gradient(tiny(), *mixed_batch(tiny(), noise=0))) < EXACT


def test_off_policy_tokens_below_the_floor_are_masked_and_no_part_of_the_gap(tiny):
    trajectories, credits = mixed_batch(tiny(), noise=0)
    (call,), credit = trajectories["long"].calls, credits["long"]
    floor = float(np.median(call.logprobs)) + 1e-3
    learner = start(tiny(), f"algorithm.off_policy_floor={floor}")
    tipped = replace(call, off_policy=True, logprobs=call.logprobs + 0.1)
    metrics = backward(learner, {"": Trajectory("", [tipped])}, {"": credit})
    assert (metrics["policy/masked_fraction"], "policy/logprob_gap" in metrics) == (13 / 25, False)
    model = plain_model(tiny())
    logits = model(torch.tensor([[*call.prompt_ids, *call.output_ids]])).logits[0, len(call.prompt_ids) - 1 :]
    logprobs = logits.log_softmax(-1)[range(25), call.output_ids.tolist()]
    ratios = (logprobs - torch.tensor(tipped.logprobs)).exp()
    (-credit.weight * credit.advantage * ratios[logprobs >= floor].sum()).backward()
    assert relative_error(gradient_of(learner), gradients(model)) < EXACT
