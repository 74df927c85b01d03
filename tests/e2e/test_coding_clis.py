"""The real Claude Code and Codex, with a scripted engine, in a sandbox that has no network but its own loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.runs import ROOT

pytestmark = pytest.mark.full
COMMAND = "echo $((20 + 22))-found | tee answer.txt"
CALLS = {
    "claude": {"name": "Bash", "arguments": {"command": COMMAND}},
    "codex": {"name": "exec_command", "arguments": {"cmd": COMMAND}},
}
NOTICES = {
    "claude": {"billing_header", "context_management", "max_tokens", "template_option"},
    "codex": set(),
}


@pytest.mark.parametrize("cli", CALLS)
def test_a_coding_cli_runs_a_command_and_its_turns_share_their_tokens(shaped, tmp_path, cli):
    model = shutil.copytree(shaped("qwen3"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    work, home = tmp_path / "work", tmp_path / "home"
    work.mkdir()
    home.mkdir()
    sandbox = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    sandbox += ["--tmpfs", "/run", "--tmpfs", "/tmp", "--bind", tmp_path, tmp_path, "--setenv", "HOME", home]
    for folder in filter(None, [ROOT, sys.prefix, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]):
        sandbox += ["--ro-bind-try", folder, folder]  # it may be under /tmp
    replies = [f"<think>\nAdd.\n</think>\n\n<tool_call>\n{json.dumps(CALLS[cli])}\n</tool_call>", "It is written."]
    program = [sys.executable, "-m", "tests.support.coding_cli", ROOT / f"recipes/coding_clis/{cli}.sh", model, work]
    done = subprocess.run([*sandbox, *program, *replies], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout.splitlines()[-1])
    assert (run["code"], run["stdout"].strip()) == (0, "It is written."), run["stdout"] + run["stderr"]
    first, second = run["calls"]
    assert "42-found" in second["prompt"], second["prompt"][-2000:]
    assert (work / "answer.txt").read_text() == "42-found\n"
    assert "x-anthropic-billing-header" not in first["prompt"]
    assert not second["forked"]
    assert set(run["notices"]) == NOTICES[cli]
