"""The first part of scripts/gpu-check, at a size for a CPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

MISSING = "pydantic pydantic_core omegaconf ray openai opentelemetry llguidance hypothesis jsonschema"
BARE = f"import sys; sys.modules.update(dict.fromkeys({MISSING!r}.split()))\n"
PROGRAM = """
sys.path.append("scripts/benchmarks")
import gpu
{fault}
sizes = dict(hidden_size=96, intermediate_size=128, num_hidden_layers=2, vocab_size=320)
gpu.main(sizes, dict(groups=2, size=3, briefing=40, turns=3, reply=4))
"""


def run(fault=""):
    return subprocess.run(
        [sys.executable, "-c", BARE + PROGRAM.format(fault=fault)], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.full
def test_it_runs_with_only_torch_and_transformers():
    result = run()
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["merged"]["gradient_gap"] < 1e-4


@pytest.mark.full
def test_it_fails_if_the_sampler_is_at_another_temperature():
    result = run("real = gpu.Sampling; gpu.Sampling = lambda count, _, *rest: real(count, 0.5, *rest)")
    assert result.returncode == 1
    assert "tree's logprob_gap" in result.stderr


def run_bare_tests(*options, fault=""):
    arguments = ["--confcutdir=tests/bare", "tests/bare", *options]
    program = f"{BARE}import pytest\n{fault}\nsys.exit(pytest.main({arguments!r}))"
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.full
def test_the_learners_tests_need_only_torch_transformers_peft_and_pytest():
    result = run_bare_tests("-k", "shared_expert")
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout


@pytest.mark.full
def test_a_skipped_test_of_the_learner_fails_the_check():
    fault = "import tests.support.bare as bare; bare.bare_learner = lambda *_: pytest.skip('no GPU')"
    result = run_bare_tests("-k", "shared_expert", fault=fault)
    assert result.returncode == 1 and "2 failed" in result.stdout, result.stdout
