"""EMPO2's memory with the real encoder, its modes, and whole steps."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.algorithm.empo2 import mode_of
from agl_ray.algorithm.empo2.memory import Memory
from agl_ray.algorithm.empo2.tips import Tips, TipsConfig
from agl_ray.contrib import EMPO2Agent
from tests.integration.test_environments import Corridor
from tests.support.batches import relative_error
from tests.support.models import plain_logprobs, plain_model
from tests.unit.test_estimators import episode

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
KITCHEN, ALMOST_KITCHEN, SNOW = "You are in a kitchen with a stove.", "A kitchen. There is a stove.", "Snow is falling."


def visit(*states, reward=0, tip=None, bucket="one"):
    tips = Tips(bucket, [(states[0], tip)] if tip else [])
    return replace(
        episode("", [(state, 0) for state in states]), reward=reward, attachments={"agl.tips": json.dumps(vars(tips))}
    )


def test_the_modes_have_their_shares():
    counts = Counter(mode_of(step, 0, TipsConfig()) for step in range(10_000))
    assert counts == pytest.approx({"off-policy": 1700, "on-policy-with-tips": 800, "on-policy": 7500}, abs=120)


def test_like_situations_recall_the_best_tips_of_their_bucket_and_the_oldest_go(tmp_path):
    memory = Memory(config := TipsConfig(count=2, capacity=4))
    given = [
        (KITCHEN, 9, "evicted"),
        (KITCHEN, 1, "fair"),
        (KITCHEN, 0, "poor"),
        (KITCHEN, 5, "best"),
        (SNOW, 9, "far"),
    ]
    rollouts = [visit(state, reward=reward, tip=tip) for state, reward, tip in [*given, given[1]]]
    assert memory.absorb(1, [rollouts])[1] == {"tips/stored": 4, "tips/evicted": 1}
    (tmp_path / "memory.json").write_text(memory.dumps())
    for each in (memory, Memory(config, tmp_path / "memory.json")):
        assert each.recall("one", ALMOST_KITCHEN) == ["best", "fair"]
        assert each.recall("one", "Tax law changed in 1998.") == each.recall("other", KITCHEN) == []


def test_novelty_is_one_over_the_visits_and_a_step_counts_once():
    memory, rollouts = Memory(TipsConfig()), [visit(KITCHEN, SNOW, KITCHEN), visit(SNOW)]
    for _ in range(2):
        assert memory.absorb(1, [rollouts])[0] == [[1, 1, 1 / 2], [1]]
    assert memory.absorb(2, [rollouts, [visit(SNOW, bucket="other")]])[0] == [[1 / 3, 1 / 3, 1 / 4], [1 / 3], [1]]


def test_a_rollout_that_left_no_tips_is_counted_with_its_group():
    memory = Memory(TipsConfig())
    memory.absorb(1, [[visit(SNOW)]])
    assert memory.absorb(2, [[replace(visit(SNOW), attachments={}), visit(SNOW)]])[0] == [[1 / 2], [1 / 2]]


def test_tasks_that_cannot_be_told_their_mode_are_refused(tiny, tmp_path):
    config = {"model": {"name": str(tiny())}, "run": {"dir": str(tmp_path / "run")}}
    with pytest.raises(agl.InputError, match=r"data.train: task 2 cannot be used: EMPO2 .* must be a dict"):
        agl.Trainer(algorithm=agl.EMPO2(config)).fit(EMPO2Agent({}, Corridor), [{"n": 1}, 2])


@pytest.mark.parametrize("mode", ["off_policy", "on_policy", None])
async def test_what_each_mode_samples_from_and_trains_on(fit, exported, mode):
    shares = [f"tips.{key}={int(key == mode)}" for key in ("off_policy", "on_policy")]
    settings = ["algorithm.name=empo2", "algorithm.group_size=2", "train.steps=2", "train.lr=0", "tips.count=1"]
    steps = await fit(EMPO2Agent({"max_steps": 2}, Corridor), *settings, *shares, tasks=[{"n": 1}], val=[{"n": 1}])
    decode, lines = AutoTokenizer.from_pretrained(fit.model).decode, exported()
    assert not any(
        "<tip>" in decode(call["prompt_ids"]) for line in lines if line["mode"] == "val" for call in line["calls"]
    )
    *played, tip_call = next(line for line in lines if line["step"] == 2)["calls"]
    assert (tip_call["excluded"], steps[2]["calls/total"], steps[2]["tips/episodes_without"]) == (True, 4, 0)
    for call in played:
        assert ("<tip>" in decode(call["prompt_ids"])) == bool(mode)
        sampled = plain_logprobs(plain_model(fit.model), call["prompt_ids"], call["output_ids"])
        assert call["logprobs"] == pytest.approx(sampled, abs=1e-4)
        assert (call["train_prompt_ids"] is not None) == (mode == "off_policy")
    if mode == "off_policy":
        bare = decode(played[1]["train_prompt_ids"])
        assert "ip" not in bare.replace(played[0]["text"], "") and "door.<|im_end|>" in bare and "kitchen" in bare
        assert "policy/masked_fraction" in steps[2]


async def test_novelty_alone_moves_the_policy_and_a_replay_rebuilds_the_memory(fit, tmp_path):
    class Barren(Corridor):
        def step(self, action):
            return ["A dark kitchen.", "You are at the door."][len(action) % 2], 0, False, {}

    def saved():
        folder = tmp_path / "run/checkpoints/step-000002"
        return json.loads((folder / "memory.json").read_text()), load_file(folder / "model/model.safetensors")

    agent, settings = (
        EMPO2Agent({"max_steps": 3}, Barren),
        ["algorithm.name=empo2", "train.steps=2", "train.save_every=1"],
    )
    steps = await fit(agent, *settings, tasks=[{"n": 1}])
    assert [(step["train/reward"], step["train/updated"]) for step in steps] == [(0, 1)] * 2
    assert steps[0]["tips/novelty"] > steps[1]["tips/novelty"]
    memory, weights = saved()
    shutil.rmtree(tmp_path / "run/checkpoints/step-000002")
    await fit(agent, *settings, tasks=[{"n": 1}])
    assert saved()[0] == memory and relative_error(saved()[1], weights) < 1e-6
    (step,) = await fit(agent, "algorithm.name=empo2", "algorithm.intrinsic_coef=0", tasks=[{"n": 1}], name="without")
    assert step["train/updated"] == 0
