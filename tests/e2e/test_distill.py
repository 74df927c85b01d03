"""Distillation on Ray with two learner ranks, and a teacher behind the real vLLM."""

import numpy as np
import pytest

from agl_ray import InputError
from agl_ray.algorithm.teacher_endpoint import TeacherEndpoint
from agl_ray.runs.folder import RunFolder
from tests.e2e.test_host import client_of, vllm_on_this_machine
from tests.integration.test_distill import check
from tests.support.models import plain_logprobs, plain_model, write_tiny_model
from tests.support.runs import agl, read_lines, succeeds, write_project


@pytest.mark.full
def test_two_ranks_distill_as_one_does(tiny, tmp_path):
    config, teacher = write_project(tmp_path, tiny()), write_tiny_model(tmp_path / "teacher", seed=1)
    settings = "algorithm.name=distill", f"teacher.name={teacher}", "teacher.reward_coef=1", "data.val=null"
    found = []
    for ranks in (1, 2):
        succeeds(agl("train", config, *settings, f"learner.ranks={ranks}", f"run.dir={tmp_path / str(ranks)}"))
        first = read_lines(tmp_path / f"{ranks}/metrics.jsonl")[0]
        found.append((first["teacher/kl"], first["train/grad_norm"]))
    assert found[0][0] > 0.1 and found[1] == pytest.approx(found[0], rel=1e-3)


@pytest.mark.full
def test_a_policy_that_teaches_itself_gets_a_context_with_room_for_the_demonstration(tiny, tmp_path):
    tasks = [{"answer": "long " * 20}, {"answer": "short"}]
    config = write_project(tmp_path, tiny(), tasks=tasks)
    settings = "algorithm.name=distill", "teacher.demonstration=answer", "data.val=null", "train.steps=1"
    shown = [succeeds(agl(command, config, *settings)) for command in ("dev", "train")]
    context = RunFolder(tmp_path / "run").read_config().sampler.max_context
    assert 200 < context < 412 and all(f"sampler.max_context is not set, so it is {context}" in each for each in shown)
    assert abs(read_lines(tmp_path / "run/metrics.jsonl")[0]["teacher/kl"]) > 0.01


@pytest.mark.vllm
def test_vllm_gives_a_teachers_logprobs(tiny, tmp_path):
    options, environment = vllm_on_this_machine(tmp_path)
    command = ["vllm", "serve", tiny(), "--host", "127.0.0.1", "--served-model-name", "big", "--dtype", "float32"]
    ids = np.random.default_rng(0).integers(2, 256, 70)
    with client_of([*command, *options], tmp_path / "log", env=environment) as client:
        settings = "teacher.name=big", f"teacher.api_base={client.base_url}"
        with pytest.raises(InputError, match="Set it to 511 or less"):
            check(tiny(), *settings)
        check(tiny(), *settings, "sampler.max_context=511")
        for _ in range(2):  # the second time, the prompt is in vLLM's cache
            found = TeacherEndpoint(str(client.base_url), "big", None)(ids)
            assert found == pytest.approx(plain_logprobs(plain_model(tiny()), ids[:1], ids[1:]), abs=1e-3)
