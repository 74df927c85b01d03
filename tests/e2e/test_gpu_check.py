"""The first part of scripts/gpu-check, at a size for a CPU."""

import json
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys("pydantic pydantic_core omegaconf ray openai opentelemetry llguidance".split()))
sys.path.append("scripts/benchmarks")
import gpu
{fault}
sizes = dict(hidden_size=96, intermediate_size=128, num_hidden_layers=2, vocab_size=320)
gpu.main(sizes, dict(groups=2, size=3, briefing=40, turns=3, reply=4))
"""


def run(fault=""):
    return subprocess.run([sys.executable, "-c", PROGRAM.format(fault=fault)], cwd=ROOT, capture_output=True, text=True)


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
