"""Distillation: the gradient against a plain one, whole runs, and the teachers that are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from openai import OpenAI
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.algorithm.teacher_endpoint import TeacherEndpoint
from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.runs.findings.evidence import Evidence
from agl_ray.runs.findings.metrics import vanishing_updates
from agl_ray.runs.scores import Floor, train_metrics
from agl_ray.training.learner.sharding import Rank
from agl_ray.training.review import as_trained
from agl_ray.training.spec import RunSpec
from agl_ray.types.training import Group
from agl_ray.utils.http import HttpServer
from tests.support import agents
from tests.support.batches import backward, gradient_of, learner_config, mixed_batch, relative_error
from tests.support.configs import learner_of
from tests.support.models import plain_distributions, plain_logprobs, plain_model, write_tiny_model
from tests.unit.test_estimators import episode

pytestmark = pytest.mark.anyio
DISTILL = "algorithm.name=distill"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("teacher"), seed=1)


def plain_gradient(student, teacher, trajectories, credits, coef):
    student, teacher, loss = plain_model(student), plain_model(teacher), 0
    for name, credit in credits.items():
        for call in trajectories[name].calls:
            prompt, output = call.prompt_ids, call.output_ids
            teachers = plain_logprobs(teacher, np.r_[np.int32(credit.hint), prompt], output, call.temperature)
            for place, distribution in enumerate(plain_distributions(student, prompt, output, call.temperature)):
                advantage = credit.advantage + coef * float(teachers[place] - call.logprobs[place])
                loss -= credit.weight * advantage * distribution[output[place]]
    loss.backward()
    return {name: parameter.grad for name, parameter in student.named_parameters()}


def gradient(student, batch, *settings):
    learner = learner_of(learner_config(student, DISTILL, "teacher.coef=0.5", *settings), Rank())
    metrics = backward(learner, *batch)
    assert metrics["teacher/kl"] > 0 and metrics["tokens/skipped"] == 0
    return gradient_of(learner)


@pytest.mark.parametrize(("kind", "packing"), [("llama", "tree"), ("llama", "flat"), ("convolution", "tree")])
def test_a_local_teacher_of_any_architecture_gives_the_plain_gradient(tiny, tmp_path, kind, packing):
    teacher, batch = write_tiny_model(tmp_path, kind, seed=1), mixed_batch(tiny(), noise=0)
    found = gradient(tiny(), batch, f"teacher.name={teacher}", f"learner.packing={packing}", "learner.pack_tokens=60")
    assert relative_error(found, plain_gradient(tiny(), teacher, *batch, 0.5)) < 1e-4


def test_the_policy_teaches_itself_by_what_a_hint_changes(tiny):
    trajectories, credits = mixed_batch(tiny(), noise=0)
    batch = trajectories, {name: replace(each, hint=tuple(range(9, 9 + len(name)))) for name, each in credits.items()}
    found = gradient(tiny(), batch, "teacher.demonstration=answer")
    assert relative_error(found, plain_gradient(tiny(), tiny(), *batch, 0.5)) < 1e-4


@pytest.fixture
def server(teacher):
    """A teacher's server, which can fail. tests/e2e/test_distill.py asks the real vLLM."""
    model, tokenizer = plain_model(teacher), AutoTokenizer.from_pretrained(teacher)

    async def complete(request):
        ids = np.array((await request.json())["prompt"])
        running.keys.append(request.headers.get("authorization"))
        if running.statuses:
            return JSONResponse({"error": "injected"}, running.statuses.pop())
        with torch.no_grad():
            logprobs = [None, *plain_logprobs(model, ids[:1], ids[1:]).tolist(), -1.0]
        choice = {"text": tokenizer.decode(ids + running.shift), "logprobs": {"token_logprobs": logprobs}}
        return JSONResponse({"choices": [choice]})

    running = HttpServer(
        Starlette(routes=[Route("/v1/completions", complete, methods=["POST"])]), "127.0.0.1", 0, "test"
    )
    running.keys, running.statuses, running.shift = [], [], 0
    running.settings = ["teacher.name=big", f"teacher.api_base={running.url}/v1"]
    yield running
    running.stop()


def test_a_teachers_server_gives_the_plain_gradient_and_is_asked_once_for_a_conversation(
    tiny, teacher, server, monkeypatch
):
    monkeypatch.setenv("TEACHERS_KEY", "a-key")
    trajectories, credits = mixed_batch(tiny(), noise=0)
    del credits["same start"]  # it has another temperature
    server.statuses = [503]
    found = gradient(tiny(), (trajectories, credits), *server.settings, "teacher.api_key_env=TEACHERS_KEY")
    assert relative_error(found, plain_gradient(tiny(), teacher, trajectories, credits, 0.5)) < 1e-4
    assert server.keys == ["Bearer a-key"] * (1 + len(credits) + 1)  # the failure, and the forked rollout's second row


def check(model, *settings, tasks=("a",)):
    algorithm = load_algorithm(learner_config(model, DISTILL, *settings))
    return algorithm.checked_spec(RunSpec(algorithm.config, tasks))


def test_a_server_that_cannot_teach_is_refused_at_the_start(tiny, server):
    check(tiny(), *server.settings)
    server.statuses = [404]
    with pytest.raises(agl.InputError, match=r"teacher.api_base: .*status 404"):
        check(tiny(), *server.settings)
    server.shift = -1
    with pytest.raises(agl.InputError, match=r"teacher.name: big has another vocabulary"):
        check(tiny(), *server.settings)
    assert "a-key" not in repr(TeacherEndpoint("url", "big", "a-key"))


def test_another_vocabulary_is_refused_at_the_start(tiny, teacher, tmp_path):
    check(tiny(), f"teacher.name={teacher}")
    file = shutil.copytree(teacher, tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(agl.InputError, match=r"teacher.name: .*other has another vocabulary"):
        check(tiny(), f"teacher.name={file.parent}")
    file.unlink()
    with pytest.raises(agl.InputError, match=r"teacher.name: .*other has no tokenizer"):
        check(tiny(), f"teacher.name={file.parent}")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([], "teacher.name: missing"),
        (["teacher.demonstration=answer"], "data.train.*no text in the field 'answer'"),
        (["teacher.name=a", "teacher.api_base=http://127.0.0.1:1", "sampler.temperature=0.5"], "sampler.temperature"),
        (
            ["teacher.name=a", "teacher.api_base=http://127.0.0.1:1", "teacher.api_key_env=UNSET"],
            "api_key_env.*not set",
        ),
        (["teacher.name=a/b", "teacher.reward_coef=1", "algorithm.group_size=1"], "algorithm.group_size"),
        (["teacher.name=a/b", "algorithm.variant=dapo"], "algorithm.refill_rounds: .*teacher.reward_coef"),
        (["teacher.name=a/b", "algorithm.token_penalty=0.1"], "algorithm.token_penalty: .*teacher.reward_coef"),
    ],
)
def test_bad_settings_are_refused(tiny, settings, said):
    with pytest.raises(agl.InputError, match=said):
        check(tiny(), *settings)


def test_the_context_leaves_room_for_the_longest_demonstration(tiny):
    tasks, own = [{"answer": "short"}, {"answer": "long " * 20}], "teacher.demonstration=answer"
    room = check(tiny(), own, tasks=tasks).config.sampler.max_context
    assert 200 < room < 412
    check(tiny(), own, f"sampler.max_context={room}", tasks=tasks)
    with pytest.raises(agl.InputError, match=rf"sampler.max_context: the teacher reads 512 tokens.*Set it to {room}"):
        check(tiny(), own, f"sampler.max_context={room + 1}", tasks=tasks)
    tokens_per_word = (check(tiny(), own, tasks=[{"answer": "long " * 10}]).config.sampler.max_context - room) / 10
    for repeats in (20 + int((room - 64) / tokens_per_word), 600):  # the first fits, but leaves only 64 tokens
        with pytest.raises(agl.InputError, match=r"teacher.demonstration: .*Shorten it"):
            check(tiny(), own, tasks=[{"answer": "long " * repeats}])


@pytest.mark.slow
async def test_a_teacher_is_held_to_the_samplers_grammar(fit):
    def asks_for_json(task, llm):
        client = OpenAI(base_url=llm.endpoint, api_key="unused")
        messages, options = [{"role": "user", "content": task}], {"response_format": {"type": "json_object"}}
        client.chat.completions.create(model=llm.model, messages=messages, **options)

    (step,) = await fit(asks_for_json, DISTILL, f"teacher.name={fit.model}")
    assert step["teacher/kl"] == pytest.approx(0, abs=1e-4)


def without_reward(task, llm):
    agents.ask(llm, task["question"] if isinstance(task, dict) else task)


@pytest.mark.slow
async def test_a_student_nears_its_teacher_without_any_reward(fit, teacher, capsys):
    settings = DISTILL, f"teacher.name={teacher}", "train.steps=8", "algorithm.group_size=8", "train.lr=3e-3"
    steps = await fit(without_reward, *settings)
    assert not any("train/reward" in step or step["rollouts/failed"] for step in steps)
    divergences = [step["teacher/kl"] for step in steps]
    assert np.mean(divergences[-3:]) < 0.8 * np.mean(divergences[:3])
    shown = capsys.readouterr()
    assert "KL to the teacher" in shown.out and "reward" not in shown.out and "Finding" not in shown.out + shown.err


@pytest.mark.slow
async def test_only_the_teacher_sees_the_demonstration(fit, exported):
    tasks = [{"question": "a", "answer": "so"}, {"question": "b", "answer": "thus"}]
    (step,) = await fit(
        without_reward,
        DISTILL,
        "teacher.demonstration=answer",
        "algorithm.group_size=1",
        "sampler.max_context=99",
        tasks=tasks,
    )
    assert abs(step["teacher/kl"]) > 0.01 and step["policy/logprob_gap"] < 1e-4
    prompts = AutoTokenizer.from_pretrained(fit.model).decode([each["calls"][0]["prompt_ids"] for each in exported()])
    assert len(prompts) == 2 and not any("example" in prompt for prompt in prompts)


def test_a_student_without_rewards_has_findings_until_it_nears_its_teacher(tiny):
    config = learner_config(tiny(), DISTILL, "teacher.demonstration=answer", "train.steps=100")
    traits = load_algorithm(config).traits
    steps = [{"step": n, "rollouts/succeeded": 8, "train/weights_changed": 0.001} for n in range(1, 10)]
    assert "teacher" in vanishing_updates(Evidence(config, steps, [], ended=False, traits=traits)).evidence
    nearing = [step | {"teacher/kl": 1 / step["step"]} for step in steps]
    assert not vanishing_updates(Evidence(config, nearing, [], ended=False, traits=traits))


def test_a_source_without_rewards_has_no_score_but_one_that_only_crashed_has(tiny):
    config = learner_config(tiny(), DISTILL, "teacher.demonstration=answer")
    rewarded = episode("a", [("", 1)])
    unrewarded, crashed = (replace(rewarded, reward=None, ending=ending) for ending in ("no_reward", "failed"))
    by_source = {"graded": [rewarded, crashed], "ungraded": [unrewarded, crashed], "broken": [crashed]}
    groups = [Group(name, outcomes, source=name) for name, outcomes in by_source.items()]
    trained = as_trained(config, load_algorithm(config).traits, groups)
    metrics = train_metrics(groups, trained, Floor(0, True), needs_rewards=False)
    assert [metrics.get(f"train/sources/{name}/reward") for name in by_source] == [0.5, None, 0]
    assert (metrics["rollouts/succeeded"], metrics["rollouts/failed"]) == (2, 3)
    alone = train_metrics(groups[1:2], trained[1:2], Floor(0, True), needs_rewards=False)
    assert "train/reward" not in alone and (alone["rollouts/succeeded"], alone["rollouts/failed"]) == (1, 1)
