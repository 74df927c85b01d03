"""An algorithm declares its own keys, defaults and loss, and nothing else needs to know its name."""

import asyncio
import math
import pickle
import re
import sys

import pytest
from openai import OpenAI
from ray import cloudpickle

import agl_ray as agl
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.config import Config
from agl_ray.runs.history import History
from agl_ray.training.learner.learner import Learner
from agl_ray.training.learner.sharding import Rank
from agl_ray.types.training import Group
from tests.support import agents
from tests.support.batches import mixed_batch
from tests.support.episodes import HELLO
from tests.support.runs import ROOT
from tests.unit.test_estimators import episode
from tests.unit.test_learner import learner_config

MODEL = {"model": {"name": "any"}}
SOURCE = """
import agl_ray as agl

class Mine(agl.GiGPO):
    defaults = agl.GiGPO.defaults | {"clip_high": 0.5}

    class Settings(agl.Section):
        bonus: float = 0.1
        "What a bonus is worth."
"""


@pytest.fixture
def named(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "mine.py").write_text(SOURCE)
    (file := tmp_path / "config.yaml").write_text("model: {name: any}\nalgorithm: {name: 'mine.py:Mine'}\n")
    return lambda *overrides: load_algorithm(file, overrides)


def test_a_class_has_its_keys_and_defaults_whether_a_config_names_it_or_a_program(named):
    from_file = named("algorithm.bonus=2.0")
    from_python = type(from_file)(MODEL | {"algorithm": {"bonus": 2.0}})
    for settings in (from_file.settings, from_python.settings):
        assert (settings.bonus, settings.clip_high, settings.gamma, settings.step_weight) == (2.0, 0.5, 0.95, 1.0)
    assert agl.GiGPO(MODEL).settings.clip_high == 0.2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.bonus=much", "algorithm.bonus: 'much' will not do.*What a bonus is worth"),
        ("algorithm.bonos=1", "Did you mean algorithm.bonus"),
        ("algorithm.name=mine.py:agl", "subclass"),
        ("algorithm.name=mine.py:Mime", "Did you mean Mine"),
        ("algorithm.name=grpo algorithm.bonus=1", "algorithm.bonus: unknown key"),
    ],
)
def test_its_keys_are_checked_like_any(named, override, message):
    with pytest.raises(agl.InputError, match=message):
        named(*override.split())


def test_an_algorithm_survives_pickling_and_actors_need_none_of_its_keys():
    algorithm = agl.EMPO2(MODEL | {"tips": {"count": 3}})
    algorithm.set_store(agl.InMemoryLightningStore())
    assert pickle.loads(cloudpickle.dumps(algorithm)).config == algorithm.config
    assert type(algorithm.config.shared()) is Config


def test_a_key_may_be_required():
    class Distil(agl.GRPO):
        class Settings(agl.Section):
            teacher: str

    assert Distil(MODEL | {"algorithm": {"teacher": "big"}}).settings.teacher == "big"
    with pytest.raises(agl.InputError, match=r"algorithm\.teacher: missing"):
        Distil(MODEL)


def test_more_steps_keep_what_the_trainer_bound():
    algorithm = agl.GRPO(MODEL)
    algorithm.set_store(store := agl.InMemoryLightningStore())
    assert algorithm.with_steps(3).get_store() is store


@pytest.mark.parametrize(
    "wrong",
    [
        lambda group: [0.0] * len(group),
        lambda group: dict.fromkeys(group, math.nan),
        lambda group: dict.fromkeys(group, (1.0, 2.0, 3.0)),
    ],
)
def test_unusable_advantages_name_the_class(wrong):
    class Mine(agl.GRPO):
        def group_advantages(self, group):
            return wrong(group)

    with pytest.raises(agl.RunError, match="Mine gave advantages that cannot be used"):
        Mine(MODEL).assign_credit([Group("g", [episode(n, [("a", 0.0), ("b", n)]) for n in range(2)])])


@pytest.mark.parametrize(
    "compute", [lambda tokens: tokens.logprobs, lambda tokens: (tokens.logprobs, {"mean": tokens.logprobs.mean()})]
)
def test_a_wrong_loss_term_is_found_before_training(compute):
    class Mine(agl.PPO):
        def extra_losses(self):
            return [agl.LossTerm(compute)]

    class Right(agl.PPO):
        pass

    Right(MODEL | {"algorithm": {"kl_coef": 0.1, "loss": "gspo"}}).check_losses()
    with pytest.raises(agl.InputError, match=r"must return \(losses, metrics\)"):
        Mine(MODEL).check_losses()


def test_a_strategy_of_ones_own_decides_when_a_sync_algorithm_runs():
    events = []

    class Late(agl.ExecutionStrategy):
        def execute(self, algorithm, runner, store):
            work = algorithm(store, agl.ThreadingEvent())
            events.append("made")
            asyncio.run(work)

    agl.Trainer(algorithm=agl.algo(lambda: events.append("ran")), strategy=Late()).fit(None)
    assert events == ["made", "ran"]


def test_a_term_of_the_wrong_shape_is_refused(tiny):
    class Summed(agl.GRPO):
        def extra_losses(self):
            return [agl.LossTerm(lambda tokens: (tokens.logprobs.sum(), {}))]

    algorithm, (trajectories, credits) = Summed(learner_config(tiny())), mixed_batch(tiny())
    with pytest.raises(agl.RunError, match="one loss for each token"):
        Learner(algorithm.config, algorithm.objective(), Rank()).learn(trajectories, [credits])


@pytest.mark.parametrize("name", ["grpo", "ppo", "gigpo", "empo2", "sft"])
def test_a_run_of_the_first_release_gets_the_traits_of_its_algorithm(name):
    algorithm = load_algorithm(MODEL, [f"algorithm.name={name}"])
    assert History.of_first_release(algorithm.config.model_dump(mode="json")).traits == algorithm.traits


def test_no_code_outside_the_algorithms_tests_their_names():
    tests_a_name = re.compile(r"""name (==|!=|in) \(?["'](grpo|ppo|gigpo|empo2|sft)""")
    files = (file for file in (ROOT / "agl_ray").rglob("*.py") if "verl" not in file.parts)  # it translates names
    assert [file.name for file in files if tests_a_name.search(file.read_text())] == []


@pytest.mark.slow
@pytest.mark.anyio
async def test_only_a_run_with_step_rewards_is_told_that_they_are_ignored(fit, capsys):
    def stepwise(task, llm):
        for value in (0.25, 0.5):
            reply = OpenAI(base_url=llm.endpoint, api_key="unused").chat.completions.create(
                model=llm.model, messages=HELLO
            )
            agl.emit_reward(value, call=reply)

    await fit(agents.letters)
    assert "ignores step rewards" not in capsys.readouterr().out
    await fit(stepwise, name="stepwise")
    assert "ignores step rewards" in capsys.readouterr().out
