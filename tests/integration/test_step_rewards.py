"""Rewards of single calls, from the agent to the export and the update; and batches that refill."""

import pytest
from openai import OpenAI

import agl_ray as agl
from agl_ray.runs.folder import RunFolder
from agl_ray.store import SqliteLightningStore
from agl_ray.training.rl.advantages import call_rewards
from tests.support import agents
from tests.support.episodes import HELLO

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def out_of_order(ask):
    first, second, third = ask(), ask(), ask()
    agl.emit_reward(3, call=third)
    agl.emit_reward({"progress": 1, "style": 5}, primary_key="progress", call=first.id, observation="a door")
    agl.emit_reward(2, call=second)


def in_turn(*rewards, returns=None):
    def play(ask):
        for reward in rewards:
            ask()
            if reward is not None:
                agl.emit_reward(reward)
        return returns

    return play


def linked_to_operations(ask):
    for number in range(2):
        with agl.operation(step_count=number):
            ask()
    for number in (1, 0):
        agl.emit_reward(number + 1, attributes=agl.make_link_attributes({"step_count": str(number)}))


def with_a_helper(ask):
    ask()
    with agl.operation(**{"agent.name": "helper"}):
        agl.emit_reward(2, call=ask())


def misplaced(ask):
    agl.emit_reward(7)
    agl.emit_reward(1, call=ask())
    agl.emit_reward(9, call="chatcmpl-of-another")
    return 0.5


CASES = {  # the agent, its total, and what each call earns
    "out of order": (out_of_order, 6, [1, 2, 3]),
    "only a total": (in_turn(None, None, returns=4), 4, [0, 4]),
    "only steps": (in_turn(1, 0, 1), 1, [1, 0, 1]),
    "steps and their sum": (in_turn(1, 2, returns=3), 3, [1, 5]),
    "steps and a prize": (in_turn(-0.25, -0.25, returns=1), 1, [-0.25, 0.75]),
    "links": (linked_to_operations, 3, [1, 2]),
    "another agent's": (with_a_helper, 2, [2]),
    "misplaced": (misplaced, 0.5, [1.5]),
}


def scripted(task, llm):
    with OpenAI(base_url=llm.endpoint, api_key="any") as client, agl.operation(**{"agent.name": "player"}):
        return CASES[task][0](lambda: client.chat.completions.create(model="any", messages=HELLO))


async def test_each_reward_is_on_its_own_call(fit, exported, tmp_path, capsys):
    (step,) = await fit(
        scripted,
        "algorithm.name=ppo",
        "algorithm.group_size=1",
        "algorithm.agent_match=player",
        "train.shuffle=false",
        tasks=[*CASES],
    )
    lines = exported()
    store, run_id = SqliteLightningStore(tmp_path / "run/store.db"), RunFolder(tmp_path / "run").id
    outcomes = [group.outcomes[0] for group in await store.get_groups(run_id, 1, "train")]
    assert [(each.reward, call_rewards(each)) for each in outcomes] == [case[1:] for case in CASES.values()]
    assert [turn.observation for turn in outcomes[0].turns] == ["a door", "hello there", "hello there"]
    assert [call["reward"] for call in lines[0]["calls"]] == [1, 2, 3]
    assert lines[0]["calls"][0]["reward_parts"] == {"progress": 1, "style": 5}
    assert (step["train/parts/style"], step["train/part_shares/style"]) == (5, 1 / 8)
    assert (step["rewards/unplaced"], step["train/updated"]) == (2, 1)
    assert "belongs to no call" in capsys.readouterr().out


def only_odd_tasks_differ(task, llm):
    said = agents.ask(llm, task)
    return sum(said.encode()) * (task % 2)


async def test_groups_of_equal_rewards_are_refilled_and_a_replay_finds_them(fit, exported, tmp_path):
    settings = ["algorithm.variant=dapo", "train.batch_size=4", "train.shuffle=false"]
    (step,) = await fit(only_odd_tasks_differ, *settings, tasks=range(8))
    lines = exported()
    trained = [line["task"] for line in lines if line["step"]]
    assert len(trained) == 16 and all(task % 2 for task in trained)
    assert step["groups/refilled"] == len(lines) / 4 - 4 > 0
    (tmp_path / "run/checkpoints/step-000001").rename(tmp_path / "aside")
    await fit(only_odd_tasks_differ, *settings, tasks=range(8))
    assert exported() == lines


async def test_refilling_is_bounded_and_says_so(fit, capsys):
    (step,) = await fit(only_odd_tasks_differ, "algorithm.refill_rounds=2", tasks=[0, 2])
    assert (step["groups/refilled"], step["train/updated"]) == (4, 0)
    assert "only 0 of 2 groups whose rewards differ, after sampling 6" in capsys.readouterr().out
