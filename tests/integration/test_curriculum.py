"""The curriculum: whom it draws, and that a resumed run draws the same."""

import itertools
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from agl_ray.config.sources import Mix, TaskSet, sources_of
from agl_ray.training.sources.curriculum import CLEAR_PROMISE, Curriculum
from agl_ray.training.sources.order import tasks_of_step
from agl_ray.training.sources.resemblance import Resemblance, features_of
from agl_ray.types.training import Group
from tests.support import agents

pytestmark = pytest.mark.anyio


def draws(tasks, rewards_of, steps, size):
    """Each step's tasks, if their groups get these rewards."""
    curriculum = Curriculum(sources_of(tasks), 0, None)
    for step in range(1, steps + 1):
        yield (batch := curriculum.edit(tasks_of_step(tasks, step, size, 0), step))
        for each in batch:
            outcomes = [SimpleNamespace(reward=reward, calls=1) for reward in rewards_of(each.task, step)]
            curriculum.learn_from([Group("id", outcomes, source=each.source, task_index=each.index)])


def one_in_five_differs(task, step):
    return [0, 1, 1, 0] if task % 5 == 0 else [task % 2] * 4


def test_most_places_go_to_tasks_that_differ_and_the_others_are_still_retried():
    batches = list(draws(list(range(200)), one_in_five_differs, 400, 10))
    late = Counter(each.task for batch in batches[100:] for each in batch)
    assert 0.85 < sum(count for task, count in late.items() if task % 5 == 0) / late.total() < 0.95
    assert len(late) > 150
    assert all(len({each.task for each in batch}) == 10 for batch in batches)


def test_a_task_that_is_solved_gives_its_place_to_one_that_has_come_within_reach():
    def rewards_of(task, step):
        return [0, 1] if (task < 30 if step < 150 else task >= 90) else [float(task < 30)] * 2

    late = [each.task for batch in list(draws(list(range(120)), rewards_of, 900, 5))[600:] for each in batch]
    assert sum(task >= 90 for task in late) > 0.85 * len(late)


def test_the_only_task_that_differs_is_not_drawn_in_every_step():
    batches = list(draws(list(range(100)), lambda task, step: [0, int(task == 7)], 400, 5))[100:]
    assert 0.25 < sum(each.task == 7 for batch in batches for each in batch) / len(batches) < 0.45


def questions(count):
    """Random words, and a level."""
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefgh", k=4)) for _ in range(500)]
    return [{"text": " ".join(chance.choices(words, k=30)), "level": chance.randrange(5)} for _ in range(count)]


@pytest.mark.parametrize("shown_by", ["a field", "a word", "its numbers"])
def test_untried_tasks_are_chosen_for_resembling_those_that_differ(shown_by):
    tasks = questions(5000)
    within_reach = {task["text"] for task in tasks if task["level"] == 2}
    if shown_by != "a field":
        signs = ("plus", "times") if shown_by == "a word" else ("7", "7341")
        tasks = [
            {"text": task["text"], "then": "and " * 10 + sign} for task in tasks for sign in [signs[task["level"] != 2]]
        ]
    seen, new = set(), []
    for batch in draws(tasks, lambda task, step: [0, int(task["text"] in within_reach and step % 2)], 40, 10):
        new += [each.task["text"] in within_reach for each in batch if each.index not in seen]
        seen |= {each.index for each in batch}
    assert sum(new[50:]) > 0.4 * len(new[50:])  # a fifth by chance


@pytest.mark.parametrize(("rare", "common"), [(2, 30), (30, 2)])
def test_while_no_task_differs_a_rare_kind_is_tried_often_whether_it_is_short_or_long(rare, common):
    lengths = itertools.cycle([rare, *[common] * 9])
    tasks = ["Sort these words: " + " ".join(task["text"].split()[: next(lengths)]) for task in questions(5000)]
    is_rare = [each.index % 10 == 0 for batch in draws(tasks, lambda *_: [0, 0], 30, 8) for each in batch]
    assert 0.3 < sum(is_rare) / len(is_rare) < 0.6  # a tenth by chance


def test_features_come_from_nested_fields_and_the_longest_texts_but_not_from_images():
    task = {"choices": list("abcdefghijklmnopqrstuvwxy"), "meta": {"level": 3}, "question": "data: 3 45. Their mean?"}
    assert {".meta.level=3", "mean", "2 digits"} <= features_of(task)
    assert features_of(task | {"image": "data:image/png;base64,Ab3/"}) == features_of(task)


def test_one_task_is_too_little_evidence_for_a_word_and_several_are_enough():
    resemblance = Resemblance()
    for index in range(200):
        resemblance.record(index, "plain", differs=False)
    resemblance.record(200, "lucky", differs=True)
    assert resemblance.promise("lucky") < CLEAR_PROMISE
    for index in range(201, 205):
        resemblance.record(index, "lucky", differs=True)
    assert resemblance.promise("lucky") > CLEAR_PROMISE


def test_an_untried_task_that_clearly_promises_comes_before_one_that_has_been_seen():
    batches = draws(questions(5000), lambda task, step: [0, int(task["level"] == 2)], 40, 10)
    within_reach = [each.index for batch in batches for each in batch if each.task["level"] == 2]
    assert len(set(within_reach)) > 0.8 * len(within_reach) > 200


def test_words_that_say_nothing_do_not_crowd_out_the_tasks_that_differ():
    tasks = [{"text": task["text"]} for task in questions(5000)]
    within_reach = {task["text"] for task in tasks[::10]}
    batches = list(draws(tasks, lambda task, step: [0, int(task["text"] in within_reach)], 40, 16))
    late = [each.task["text"] in within_reach for batch in batches[20:] for each in batch]
    assert sum(late) > 0.4 * len(late)  # a tenth by chance


def test_a_resumed_curriculum_draws_the_same_and_forgets_tasks_that_are_gone(tmp_path):
    tasks = questions(300)
    curriculum = Curriculum(sources_of(tasks), 0, None)
    for index, rewards in [*((n, [0, n % 2]) for n in range(280, 300)), *[(281, [0, 0])] * 2, (280, [0, 1])]:
        outcomes = [SimpleNamespace(reward=reward, calls=1) for reward in rewards]
        curriculum.learn_from([Group("id", outcomes, task_index=index)])
    (tmp_path / "curriculum.json").write_text(curriculum.dumps())
    resumed = Curriculum(sources_of(tasks), 0, tmp_path)
    for step in range(1, 6):
        usual = tasks_of_step(tasks, step, 20, 0)
        assert resumed.edit(usual, step) == curriculum.edit(usual, step)
    assert sum(Curriculum(sources_of(tasks[:290]), 0, tmp_path).counts().values()) == 10


def test_each_source_keeps_its_share_even_if_none_of_its_tasks_differ():
    tasks = Mix([TaskSet("some", list(range(50)), 3), TaskSet("none", [1, 2, 3, 4], 1)])
    for batch in draws(tasks, one_in_five_differs, 30, 8):
        assert Counter(each.source for each in batch) == {"some": 6, "none": 2}


def test_it_knows_its_tasks_after_a_shuffle_and_draws_a_step_only_once(tmp_path):
    def chosen(curriculum, tasks, step):
        usual = [sources_of(tasks)[0].task_at(tasks.index(task)) for task in (1, 2, 3)]
        return [each.task for each in curriculum.edit(usual, step)]

    def learn(task, rewards):
        outcomes = [SimpleNamespace(reward=reward, calls=1) for reward in rewards]
        curriculum.learn_from([Group("id", outcomes, task_index=task)])

    curriculum = Curriculum(sources_of(tasks := list(range(9))), 0, None)
    before = chosen(curriculum, tasks, 1)
    for task in tasks:
        learn(task, one_in_five_differs(task, 1))
    assert chosen(curriculum, tasks, 1) == before
    assert any(chosen(curriculum, tasks, step) != before for step in range(2, 9))
    (tmp_path / "curriculum.json").write_text(curriculum.dumps())
    resumed = Curriculum(sources_of(shuffled := tasks[::-1]), 0, tmp_path)
    assert {task for step in range(9, 30) for task in chosen(resumed, shuffled, step)} - {1, 2, 3} == {0, 5}


turn = itertools.count()


def differs_on_a_to_d(task, llm):
    agents.ask(llm, task)
    return next(turn) % 2 if task in "abcd" else 0


@pytest.mark.slow
async def test_a_run_that_was_stopped_or_lost_its_checkpoint_draws_the_same_tasks(fit, exported, tmp_path, capsys):
    async def tasks_by_step(name, *ends, forgets=False):
        for end in ends:
            if forgets:
                shutil.rmtree(tmp_path / name / "checkpoints", ignore_errors=True)
            settings = "train.curriculum=true", "train.batch_size=2", "algorithm.group_size=2", "rollout.concurrency=1"
            steps = await fit(differs_on_a_to_d, *settings, f"train.steps={end}", tasks=list("abcdefgh"), name=name)
        assert steps[-1]["curriculum/differing"] == 4 and sum(step["curriculum/replaced"] for step in steps) > 3
        return sorted((each["step"], each["task"]) for each in exported(name))

    whole = await tasks_by_step("whole", 14)
    assert "chosen by the curriculum" in capsys.readouterr().out
    assert await tasks_by_step("stopped", 7, 14) == await tasks_by_step("replayed", 7, 14, forgets=True) == whole
