"""`EnvAgent` on small environments, with each algorithm."""

import threading

import pytest
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.contrib import EnvAgent
from agl_ray.contrib.prompts import Captioner, History, HistoryEntry, nearest_action, read_action
from agl_ray.litagent.source import AgentName
from agl_ray.types.calls import Reply
from tests.support.models import END
from tests.support.runs import ROOT

pytestmark = pytest.mark.anyio


class Corridor:
    """Neither Gymnasium's class nor its signatures."""

    def __init__(self):
        self.episodes = 0
        MADE.append(self)

    def reset(self):
        self.place, self.episodes = 0, self.episodes + 1
        return "You are at the door."

    def step(self, action):
        self.place += 1
        return (
            ["A dark kitchen.", "Snow falls outside.", "The end."][min(self.place, 3) - 1],
            len(action) % 3,
            False,
            {},
        )

    def close(self):
        self.closed = True


MADE = []


@pytest.fixture(autouse=True)
def no_environments_yet():
    MADE.clear()


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        ("naive", " open door\n", ("open door", True)),
        ("naive", "open door\nand then", ("open door", False)),
        ("naive", "", ("", False)),
        ("naive", "打开 door", ("打开 door", False)),
        ("cot", "<think>not <action>this</action></think><action> go </action>", ("go", True)),
        ("cot", "<action>go</action>", ("go", False)),
        ("cot", "<think>" + "a" * 40, ("a" * 30, False)),
    ],
)
def test_a_reply_is_read_as_an_action(kind, reply, expected):
    assert read_action(reply, Captioner(type=kind)) == expected


def test_an_action_is_corrected_only_to_one_that_shares_a_word():
    valid = ["open red door", "open box", "look around"]
    assert [nearest_action(each, valid) for each in ("Open the door!", "xyzzy", "")] == ["open red door", "xyzzy", ""]


def test_history_is_bounded_and_keeps_the_task():
    moments = [HistoryEntry(f"room {n}", [], f"said {n}", f"did {n}") for n in range(4)]
    chat, single = (
        [
            message["content"]
            for message in History(Captioner(prompt_type=kind, max_history=1), "Win.", "", moments).messages()
        ]
        for kind in ("chat", "single")
    )
    assert chat[1:] == ["Win.\n\nroom 2", "said 2", "room 3"]
    assert single[1:] == ["Win.\n\nYou saw: room 2\nYou did: did 2\n\nSteps taken: 3.\nYou see: room 3"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"env_name": "alfworld"}, "pass its class"),
        ({"env_name": "scienceworld", "captioner": {"typ": "cot"}}, "captioner.typ: unknown key.*prompt_type"),
        ({"env_name": "scienceworld", "max_steps": 0}, "max_steps"),
    ],
)
def test_a_bad_setting_is_named(config, named):
    with pytest.raises(agl.InputError, match=named):
        EnvAgent(config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "ppo", "gigpo"])
async def test_the_gymnasium_recipe_trains(fit, exported, name):
    agent = AgentName("recipes/vault/agent.py:agent", (ROOT,))
    (step,) = await fit(agent, f"algorithm.name={name}", "algorithm.entropy_coef=0.01", tasks=[1, 2])
    assert (step["calls/total"], step["train/parts/steps"], step["train/updated"]) == (24, 3, 1)
    starts = {(line["task"], tuple(line["calls"][0]["prompt_ids"])) for line in exported()}
    assert len(starts) == len({prompt for _, prompt in starts}) == 2


@pytest.mark.slow
async def test_environments_are_reused_and_only_training_is_scaled_and_no_score_has_the_penalty(fit):
    async def two_lines(*_):
        return Reply([*tokenizer.encode("a\nb", add_special_tokens=False), END], [-1.0] * 4, "stop"), 0

    tokenizer = AutoTokenizer.from_pretrained(fit.model)
    agent = EnvAgent({"max_steps": 2, "reawrd_scale": 10, "format_penalty": 0.25}, Corridor)
    steps = await fit(agent, "rollout.concurrency=2", val=["v"], generate=two_lines)
    assert (steps[1]["train/reward"], steps[1]["val/reward"], steps[1]["train/parts/intrinsic_reward"]) == (20, 2, -0.5)
    assert (len(MADE), sum(env.episodes for env in MADE), steps[1]["calls/forked"]) == (2, 10, 0)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hangs", "crashes"])
async def test_a_broken_environment_fails_one_episode_and_is_replaced(fit, fault):
    class Flaky(Corridor):
        def step(self, action):
            if self is MADE[0]:
                threading.Event().wait(60) if fault == "hangs" else 1 / 0
            return super().step(action)

    (step,) = await fit(EnvAgent({"max_steps": 2, "step_timeout_s": 1}, Flaky), "rollout.concurrency=1")
    assert (step["rollouts/succeeded"], step["rollouts/failed"], len(MADE), MADE[0].closed) == (7, 1, 2, True)


@pytest.mark.slow
async def test_a_run_whose_episodes_all_outgrow_the_context_says_so(fit):
    with pytest.raises(agl.RunError, match="maximum context length"):
        await fit(EnvAgent({"max_steps": 99}, Corridor), "sampler.max_context=200")
    with pytest.raises(agl.RunError, match="maximum context length"):
        await fit(EnvAgent({}, Corridor), "sampler.max_context=20", name="never fits")
