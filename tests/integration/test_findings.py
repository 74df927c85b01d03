"""A run that is broken in some way gets that finding, in the terminal and from `agl explain`."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import statistics
import time

import pytest
from openai import BadRequestError, OpenAI

import agl_ray as agl
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.cli.explain import explain_run
from agl_ray.runs.findings import Evidence, diagnose
from agl_ray.types.calls import Reply, Weights
from agl_ray.types.training import Group, Outcome
from tests.support import agents
from tests.support.configs import load_config
from tests.support.local import generate_with, local_replica
from tests.support.runs import ROOT


def constant(task, llm):
    agents.ask(llm, task)
    return 0.5


def forgets_the_reward(task, llm):
    agents.ask(llm, task)


def breaks_on_b(task, llm):
    return {"a": agents.letters}[task](task, llm)


def swallows_a_refusal(task, llm):
    with contextlib.suppress(BadRequestError):
        return agents.letters("hello " * 600 if task == "b" else task, llm)
    return 0.0


def rewrites_history(task, llm):
    with OpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        messages = [{"role": "user", "content": task}]
        client.chat.completions.create(model=llm.model, messages=messages)
        messages += [{"role": "assistant", "content": "Something else."}, {"role": "user", "content": "Go on."}]
        reply = client.chat.completions.create(model=llm.model, messages=messages)
    return agents.share_of_letters(reply.choices[0].message.content)


def slow_tool(task, llm):
    time.sleep(4)
    return agents.letters(task, llm)


def slow_on_a(task, llm, rollout):
    reward = agents.letters(task, llm)
    time.sleep(3 * (task == "a"))
    return reward


def cannot_judge_b(task, conversations):
    return {"a": list(range(len(conversations)))}[task]


def not_a_number(logprobs, old_logprobs, advantages, calls):
    return logprobs * math.nan


def explained(folder, capsys, *arguments):
    capsys.readouterr()
    explain_run(folder, *arguments)
    return capsys.readouterr().out


BROKEN = [
    ("constant_rewards", constant, ["train.steps=4"], "earned 0.5"),
    ("no_rewards", forgets_the_reward, [], "finite number"),
    ("no_model_calls", lambda task, llm: 1.0, [], "base_url=llm.endpoint"),
    ("agent_errors", breaks_on_b, ["train.steps=2"], "KeyError: 'b'"),
    ("judge_errors", agents.letters, [f"algorithm.group_reward={__name__}:cannot_judge_b"], "KeyError: 'b'"),
    ("prompts_too_long", swallows_a_refusal, [], "sampler.max_context"),
    ("truncated_replies", constant, ["sampler.max_tokens=1", "algorithm.group_size=8"], "sampler.max_tokens (now 1)"),
    (
        "entropy_collapse",
        constant,
        ["sampler.temperature=0.01", "sampler.max_tokens=64"],
        "sampler.temperature (now 0.01)",
    ),
    ("history_forks", rewrites_history, [], "8 of the last 16 calls"),
    ("sampler_starved", slow_tool, [], "tools quicker"),
    ("learner_starved", slow_tool, ["rollout.concurrency=4", "rollout.workers=1"], "Only 4 of a step's 8"),
    (
        "vanishing_updates",
        agents.letters,
        ["train.lr=1e-12", "train.steps=8"],
        "Raise train.lr (now 1e-12)",
    ),
    ("nonfinite_gradients", agents.letters, [f"algorithm.loss={__name__}:not_a_number"], "step 1"),
]


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.parametrize(("code", "agent", "settings", "said"), BROKEN, ids=[each[0] for each in BROKEN])
async def test_a_broken_run_says_why(fit, tmp_path, capsys, code, agent, settings, said):
    with contextlib.suppress(agl.RunError):
        await fit(agent, *settings)
    assert said in await only_once(code, tmp_path, capsys)


async def only_once(code, tmp_path, capsys):
    """Returns the finding's message, having checked that its rollout can be looked at."""
    assert capsys.readouterr().out.count(f"finding {code}:") == 1
    report = await asyncio.to_thread(explained, tmp_path / "run", capsys, None, True)
    (finding,) = [each for each in json.loads(report)["findings"] if each["code"] == code]
    shown = await asyncio.to_thread(explained, tmp_path / "run", capsys, finding["rollout_id"], False)
    assert re.match(r"Task: [a-d]\nro-", shown)
    return finding["message"]


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_sampler_that_keeps_old_weights_shows_in_the_gap(fit, tmp_path, capsys):
    frozen = generate_with(local_replica(fit.model))

    async def generate(prompt, sampling, weights, group):
        return (await frozen(prompt, sampling, Weights(0, None), group))[0], weights.version

    await fit(agents.letters, "train.steps=3", "train.lr=1e-2", generate=generate)
    assert "differ by" in await only_once("logprob_gap", tmp_path, capsys)


@pytest.mark.anyio
@pytest.mark.slow
async def test_groups_that_outlast_their_weights_are_found(fit, tmp_path, capsys):
    settings = "train.steps=5", "train.batch_size=1", "train.max_staleness=1", "train.shuffle=false"
    await fit(slow_on_a, *settings, tasks=list("abcd"))
    assert "train.max_staleness (now 1)" in await only_once("stale_drops", tmp_path, capsys)


@pytest.mark.anyio
@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "steps", "level"),
    [("flat_reward", 20, lambda step: 0), ("falling_reward", 6, lambda step: 9 * (step < 2))],
)
async def test_a_reward_that_does_not_rise_is_found(fit, tmp_path, capsys, code, steps, level):
    calls = itertools.count()

    async def generate(prompt, sampling, weights, group):
        reply, version = await real(prompt, sampling, weights, group)
        return Reply(reply.ids, reply.logprobs, "stop"), version

    def agent(task, llm):
        agents.ask(llm, task)
        return level((call := next(calls)) // 8) + call % 8 / 8

    real = generate_with(local_replica(fit.model))
    await fit(agent, f"train.steps={steps}", "sampler.max_tokens=2", generate=generate)
    assert "train.lr (now 0.001)" in await only_once(code, tmp_path, capsys)


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_run_that_failed_and_was_mended_is_judged_by_what_it_does_now(fit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("agl_ray.store.groups._ONE_BATCH_S", 0.5)
    with pytest.raises(agl.RunError):
        await fit(forgets_the_reward, val=["a"])
    assert "no_rewards" in await asyncio.to_thread(explained, tmp_path / "run", capsys, None, False)
    await fit(agents.letters, "train.steps=6", "train.lr=1e-2", tasks=range(6), val=["a"])
    assert (await asyncio.to_thread(explained, tmp_path / "run", capsys, None, False)).endswith("No findings.\n")


def codes(rewards_by_step, *settings, ended=True, **metrics):
    """Of a run of four groups of four a step, whose rewards repeat the given ones."""
    steps, groups = [], []
    for number, rewards in enumerate(rewards_by_step, 1):
        each = [
            Outcome(f"{number}-{place}", "succeeded", "finished", reward, None, 1, 1, 1, 0, 1, 0, 0, 0, 0, 9, 9)
            for place, reward in zip(range(16), itertools.cycle(rewards))
        ]
        groups = [Group("", each[first : first + 4]) for first in range(0, 16, 4)]
        scores = {"train/reward": sum(rewards) / len(rewards), "train/reward_max": max(rewards)}
        own = {key.replace("_", "/", 1): values[number - 1] for key, values in metrics.items()}
        scores["train/reward_error"] = (
            statistics.stdev(sum(one.reward for one in group.outcomes) / 4 for group in groups) / 2
        )
        steps.append({"step": number, "train/reward_min": min(rewards), **scores, **own})
    config = load_config({"model": {"name": "any"}}, settings)
    return [
        finding.code
        for finding in diagnose(Evidence(config, steps, groups, ended, traits=load_algorithm(config).traits))
    ]


def test_a_solved_task_is_no_fault_but_settling_for_less_is():
    entropies = [2.0, 1.0, 0.01, 0.01, 0.01]
    assert codes([[0, 0, 0, 1], [0, 1], [1], [1], [1]], policy_entropy=entropies) == []
    assert codes([[0, 0, 0, 1], [0, 0.5], [0.5], [0.5], [0.5]], policy_entropy=entropies) == [
        "constant_rewards",
        "entropy_collapse",
    ]


def test_a_reward_that_was_always_the_same_is_not_taken_for_success():
    assert codes([[1]] * 3) == ["constant_rewards"]
    assert codes([[1]] * 3, "algorithm.name=sft") == []


def test_neither_rounding_nor_one_bad_rollout_makes_a_dead_run_look_solved():
    assert codes([[0.1] * 3] * 3) == codes([[0] * 15 + [-1], [0], [0], [0]]) == ["constant_rewards"]
    assert codes([[-9, -5], [-3, -1], [0], [0]]) == codes([[1] * 15 + [0], [1], [1]]) == []


def test_a_slow_start_is_given_time_unless_the_run_has_ended():
    assert codes([[0]] * 2, ended=False) == []
    assert codes([[0]] * 3, ended=False) == codes([[0]] * 2) == ["constant_rewards"]


def test_a_critic_learns_from_differences_between_tasks():
    by_task = [[0] * 4 + [1] * 4] * 3
    assert codes(by_task) == ["constant_rewards"]
    assert codes(by_task, "algorithm.name=ppo") == []


def test_a_step_with_little_left_to_learn_does_not_starve_the_learner():
    times = {"time_sample_s": [30] * 3, "time_learn_s": [2] * 3, "time_step_s": [32] * 3, "tokens_flat": [100] * 3}
    assert codes([[0, 1]] * 3, **times, tokens_skipped=[1500] * 3) == []
    assert codes([[0, 1]] * 3, **times, tokens_skipped=[0] * 3) == ["learner_starved"]


def test_the_docs_list_every_finding():
    listed = re.findall(r"^\| `(\w+)` ", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    tested = {each[0] for each in BROKEN} | {"logprob_gap", "stale_drops", "flat_reward", "falling_reward"}
    assert set(listed) == tested
