"""Whose doing a failure is, with real agents, clients, proxy and loop."""

import asyncio
import json
import math
import sys
import time

import anthropic
import pytest
from openai import OpenAI

import agl_ray as agl
from agl_ray.cli.evaluate import Evaluation, describe, evaluate
from agl_ray.cli.export import export_run
from agl_ray.contrib import EnvAgent
from agl_ray.runner.network import had_trouble
from agl_ray.runs.view import FolderView
from agl_ray.types.calls import Reply
from tests.support import agents
from tests.support.models import END
from tests.support.runs import free_port, write_project

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
TOO_LONG = "hello " * 600


def raise_(error):
    raise error


def overflow_through_anthropic(llm):
    with anthropic.Anthropic(base_url=llm.endpoint, api_key="any") as client:
        client.messages.create(model=llm.model, max_tokens=4, messages=[{"role": "user", "content": TOO_LONG}])


def in_a_task_group(llm):
    raise ExceptionGroup("tools", [agl.ToolUnavailableError("the database is down")])


def call_a_tool_that_is_down(llm):
    OpenAI(base_url=f"http://127.0.0.1:{free_port()}/v1", api_key="any", max_retries=0).models.list()


# What the agent does after a reply: how it ends, in how many attempts.
AFTER_A_REPLY = {
    "raises": (lambda llm: raise_(ValueError("no JSON")), "failed", 1),
    "breaks a pipe": (lambda llm: raise_(BrokenPipeError()), "failed", 1),
    "cannot reach its own tool": (call_a_tool_that_is_down, "failed", 1),
    "overflows": (lambda llm: agents.ask(llm, TOO_LONG), "failed", 1),
    "overflows through Anthropic's SDK": (overflow_through_anthropic, "failed", 1),
    "says that a tool is down": (lambda llm: raise_(agl.ToolUnavailableError()), "lost", 3),
    "says so in a task group": (in_a_task_group, "lost", 3),
    "returns NaN": (lambda llm: math.nan, "no_reward", 1),
    "emits NaN": (lambda llm: agl.emit_reward(math.nan), "no_reward", 1),
    "returns nothing": (lambda llm: None, "no_reward", 1),
}


async def test_each_ending_is_retried_trained_on_and_scored_by_its_cause(fit, exported):
    def agent(task, llm):
        if task == "raises before any reply":
            raise KeyError(task)
        agents.ask(llm, "hello")
        return 1.0 if task == "finishes" else AFTER_A_REPLY[task][0](llm)

    expected = {task: each[1:] for task, each in AFTER_A_REPLY.items()}
    expected |= {"finishes": ("finished", 1), "raises before any reply": ("lost", 3)}
    tasks = list(expected)
    start, step = await fit(agent, "algorithm.group_size=2", "rollout.failure_reward=-1", tasks=tasks, val=tasks)
    for rollout in exported():
        assert (rollout["ending"], rollout["attempts"]) == expected[rollout["task"]], rollout["task"]
        assert (rollout["step"] == 1) == (rollout["mode"] == "train" and rollout["ending"] in ("finished", "failed"))
    assert start["val/reward"] == step["train/reward"] == pytest.approx((1 - 8) / 9)
    assert (start["val/failed"], start["val/missing"], step["rollouts/missing"]) == (11, 3, 6)


async def test_an_agent_that_raises_on_what_it_cannot_parse_learns_by_default(fit):
    def agent(task, llm):
        if agents.letters(task, llm) < 0.6:
            raise ValueError("This cannot be parsed.")
        return 1.0

    steps = await fit(agent, "train.steps=6", "train.lr=1e-2", tasks=range(6), val=range(24))
    assert steps[1]["train/updated"] and not steps[1]["rollouts/retried"]
    assert steps[-1]["val/reward"] > steps[0]["val/reward"] + 0.3


async def test_running_out_of_time_after_a_reply_is_the_episodes_doing(fit, exported):
    def agent(task, llm):
        reward = agents.letters(task, llm)
        time.sleep(20 * (task == "slow"))
        return reward

    await fit(agent, "rollout.timeout_s=4", "algorithm.group_size=2", tasks=["quick", "slow"])
    assert {(each["ending"], each["attempts"], each["step"]) for each in exported() if each["task"] == "slow"} == {
        ("failed", 1, 1)
    }


def failing_once(how):
    """A sampler that answers at once, except for the second call that it gets with a longer prompt."""
    failed = []

    async def generate(prompt, sampling, weights, group):
        if len(prompt) > 40 and not failed:
            failed.append(1)
            await how()
        return Reply([70, END], [-1.0, -1.0], "stop"), 0

    return generate


async def breaks():
    raise RuntimeError("injected")


@pytest.mark.parametrize(("how", "catches"), [(breaks, False), (breaks, True), (lambda: asyncio.sleep(60), False)])
async def test_our_error_after_a_reply_is_retried_even_if_the_agent_catches_it(fit, exported, how, catches):
    def agent(task, llm):
        client = OpenAI(base_url=llm.endpoint, api_key="any", max_retries=0)
        try:
            for text in ("a", "b " * 40):
                client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": text}])
        except Exception:
            if catches:
                return 0.0
            raise
        return 1.0

    settings = ["algorithm.group_size=2", "rollout.timeout_s=4"]
    (step,) = await fit(agent, *settings, tasks=["a"], generate=failing_once(how))
    assert (step["train/reward"], step["rollouts/retried"]) == (1, 1)
    assert sorted(each["attempts"] for each in exported()) == [1, 2]


async def test_a_client_that_stops_waiting_does_not_blame_the_model(fit):
    def agent(task, llm):
        client = OpenAI(base_url=llm.endpoint, api_key="any", max_retries=0, timeout=3)
        for text in ("a", "b " * 40):
            client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": text}])
        return 1.0

    (step,) = await fit(agent, "algorithm.group_size=2", tasks=["a"], generate=failing_once(lambda: asyncio.sleep(60)))
    assert (step["train/reward"], step["rollouts/retried"]) == (1, 1)


async def test_a_judges_reply_does_not_hide_our_error(fit):
    def agent(task, llm):
        client, reward = OpenAI(base_url=llm.endpoint, api_key="any", max_retries=0), 1.0
        for model, text in ((llm.model, "a"), (llm.model, "b " * 40), ("judge", "c")):
            try:
                client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}])
            except Exception:
                reward = 0.0
        return reward

    settings = ["algorithm.group_size=2", "models.judge=untrained"]
    (step,) = await fit(agent, *settings, tasks=["a"], generate=failing_once(breaks))
    assert (step["train/reward"], step["rollouts/retried"]) == (1, 1)


async def test_a_proxy_that_is_down_or_has_restarted_is_noticed(episode):
    def resources(url):
        return {"main_llm": agl.ProxyLLM(endpoint=f"{url}/v1", model="any")}

    before = time.monotonic()
    async with episode() as running:
        assert await had_trouble(resources(running.root), before)
        assert not await had_trouble(resources(running.root), time.monotonic())
    assert await had_trouble(resources(running.root), time.monotonic())


async def test_a_verifiers_exit_code_decides_before_what_it_prints(fit, exported, tmp_path):
    (tmp_path / "ask.py").write_text(
        "import os, urllib.request as web\n"
        """body = b'{"messages": [{"role": "user", "content": "a"}]}'\n"""
        'web.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)\n'
    )
    (tmp_path / "check.sh").write_text('echo "$1"; exit "$2"')
    verifier = ["sh", str(tmp_path / "check.sh"), "{task.prints}", "{task.code}"]
    agent = agl.CommandAgent([sys.executable, str(tmp_path / "ask.py")], verifier)
    cases = {("1", 0): "finished", ("102", 1): "failed", ("fine", 0): "no_reward", ("1", 75): "lost"}
    tasks = [{"prints": prints, "code": code} for prints, code in cases]
    (step,) = await fit(agent, "algorithm.group_size=2", "rollout.max_attempts=2", tasks=tasks)
    assert {tuple(each["task"].values()): each["ending"] for each in exported()} == cases
    assert step["train/reward"] == pytest.approx(1 / 3)


class Toll:
    """Each of six steps costs 1. The first episode meets an observation that fills the context."""

    flooded = False

    def reset(self):
        self.left, self.floods, Toll.flooded = 6, not Toll.flooded, True
        return "Go."

    def step(self, action):
        self.left -= 1
        return TOO_LONG if self.floods else "On.", -1, self.left == 0, {}


@pytest.mark.parametrize("name", ["grpo", "gigpo"])
async def test_an_episode_that_fills_its_context_loses_to_those_that_pay_to_the_end(fit, tmp_path, name):
    Toll.flooded = False
    settings = [f"algorithm.name={name}", "rollout.concurrency=1", "sampler.max_tokens=2"]
    (step,) = await fit(EnvAgent({}, Toll), *settings, tasks=[{"a": 1}])
    view = FolderView(tmp_path / "run")
    async with view.reading() as store:
        rollouts = (await store.find_rollouts(view.run_id))["rollouts"]
    (failed,) = (each["advantage"] for each in rollouts if each["status"] == "failed")
    assert max(failed) < 0 and max(failed) <= min(min(each["advantage"]) for each in rollouts)
    assert (step["train/reward"], step["train/reward_is_upper_bound"]) == (-6, 1)
    assert step["train/parts/out_of_context"] == 1 / 4


async def test_a_validation_that_fails_whole_is_on_the_card_and_is_not_the_best(fit, tmp_path):
    validations = []

    def agent(task, llm, rollout):
        reward = agents.letters(task, llm)
        if rollout.mode == "val":
            validations.append(1)
            return raise_(ValueError("no JSON")) if len(validations) == 3 else -1.0
        return reward

    steps = await fit(agent, "train.steps=2", "train.val_every=1", val=["v"])
    assert [step["val/reward"] for step in steps] == [-1, -1, -1]
    assert json.loads((tmp_path / "run/summary.json").read_text())["best_step"] == 1
    export_run(tmp_path / "run", tmp_path / "model", None)
    assert "| 2 | at most -1.000 | 0 | 1 | 0 |" in (tmp_path / "model/README.md").read_text()


CACHING_AGENT = """
import functools, threading
import agl_ray as agl
from tests.support.agents import ask

replies, lock = {}, threading.Lock()

@agl.rollout
def solve(task, llm):
    with lock:
        if task not in replies:
            replies[task] = ask(llm, task)
    return float(task == "v")
"""


def test_tries_that_a_cache_answered_are_not_counted(tmp_path, tiny, capsys):
    (tmp_path / "caching.py").write_text(CACHING_AGENT)
    report = evaluate(write_project(tmp_path, tiny()), [f"agent={tmp_path}/caching.py:solve"], Evaluation(samples=4))
    assert (report["rollouts"], report["without_replies"], report["pass_at"]) == (2, 6, {"1": 0.5})
    assert "6 more never called the model" in describe(report, as_json=False)
    assert "no_model_calls" in capsys.readouterr().err
