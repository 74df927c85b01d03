"""A batch with every kind of sharing, and its loss written the slow, obvious way."""

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from agl_ray.types.calls import Call
from agl_ray.types.training import Credit, Trajectory
from tests.support.models import VOCABULARY, plain_distributions, plain_logprobs, plain_model


def learner_config(folder, *overrides):
    from tests.support.configs import load_config  # the rest of this file needs no pydantic

    return load_config({"model": {"name": str(folder), "precision": "fp32"}, "train": {"lr": 1e-6}}, overrides)


def step(learner, trajectories, credits):
    return learner.learn(trajectories, [credits])


def backward(learner, trajectories, credits):
    (samples,), metrics = learner.prepare(trajectories, [credits])
    return metrics | learner.backward(samples)


def mixed_batch(folder, noise=0.4):
    """Two groups under one system prompt: single turns, three turns, a fork, twins, and a zero advantage.

    `noise` moves the recorded logprobs, so that some tokens reach each clip.
    """
    random, model = np.random.default_rng(0), plain_model(folder)

    def ids(count):
        return random.integers(2, VOCABULARY, count).astype(np.int32)

    def call(prompt, output, temperature=1.0):
        logprobs = plain_logprobs(model, prompt, output, temperature) + random.normal(0, noise, len(output)) * 2
        return Call(prompt, output, logprobs.astype(np.float32), temperature, 0, "stop")

    def after(earlier, observation):
        return np.concatenate([earlier.prompt_ids, earlier.output_ids, ids(observation)])

    system = ids(6)
    first, second = np.concatenate([system, ids(5)]), np.concatenate([system, ids(9)])
    turns = [call(first, ids(4))]
    turns.append(call(after(turns[0], 3), ids(1)))
    turns.append(call(after(turns[1], 7), ids(6)))
    twin = ids(5)
    rollouts = {
        "three turns": (turns, 1.2),
        "same start": ([call(first, np.concatenate([turns[0].output_ids[:2], ids(3)]), 0.7)], -0.5),
        "forked": ([call(first, ids(3)), call(np.concatenate([first, ids(8)]), ids(4))], -0.7),
        "twin": ([call(second, twin)], 0.9),
        "other twin": ([call(second, twin)], -1.1),
        "long": ([call(second, ids(25))], 0.2),
        "average": ([call(second, ids(7))], 0.0),
    }
    trajectories = {name: Trajectory(name, calls) for name, (calls, _) in rollouts.items()}
    credits = {
        name: Credit(advantage, 1 / (len(rollouts) * sum(len(call.output_ids) for call in calls)))
        for name, (calls, advantage) in rollouts.items()
    }
    return trajectories, credits


def plain_gradient(folder, trajectories, credits, kl_coef=0.0, entropy_coef=0.0, reference=None):
    """One sequence and one token at a time, with the default clips."""
    model, loss = plain_model(folder), 0
    for name, credit in credits.items():
        for call in trajectories[name].calls:
            arguments = call.prompt_ids, call.output_ids, call.temperature
            for place, distribution in enumerate(plain_distributions(model, *arguments)):
                logprob = distribution[call.output_ids[place]]
                ratio = torch.exp(logprob - float(call.logprobs[place]))
                if credit.advantage >= 0:
                    term = -credit.advantage * (ratio if ratio < 1.2 else 1.2)
                else:
                    term = -credit.advantage * (ratio if 0.8 < ratio < 3 else 0.8 if ratio < 1 else 3)
                if kl_coef:
                    difference = float(plain_logprobs(plain_model(reference), *arguments)[place]) - logprob
                    term += kl_coef * min(difference.exp() - difference - 1, 10)
                loss += credit.weight * (term + entropy_coef * (distribution.exp() * distribution).sum())
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def gradient_of(learner):
    return {name: whole(weights.grad) for name, weights in learner.actor.trained().items()}


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([each[name].flatten() for name in expected]) for each in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
