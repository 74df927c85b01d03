"""The same programs give the same results here as on Agent Lightning 0.3.0.

`results.json` is what they gave there. `scripts/test --full` runs them there again.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.compat.programs import PROGRAMS
from tests.support.runs import ROOT, succeeds

RESULTS = json.loads((ROOT / "tests/compat/results.json").read_text())
PEER = ROOT / ".venv-agl/bin/python"


def result_of(python, package, program, file):
    command = [python, "-m", "tests.compat.programs", package, program, file]
    env = os.environ | {"PYTHONPATH": str(ROOT), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    succeeds(subprocess.run(command, cwd=file.parent, env=env, capture_output=True, text=True, timeout=300))
    return json.loads(file.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_here(program, tmp_path):
    assert result_of(sys.executable, "agl_ray", program, tmp_path / "result") == RESULTS[program]


@pytest.mark.full
@pytest.mark.parametrize("program", PROGRAMS)
def test_there(program, tmp_path):
    assert result_of(PEER, "agentlightning", program, tmp_path / "result") == RESULTS[program]
