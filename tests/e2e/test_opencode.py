"""The real OpenCode in its sandbox: with a scripted engine that solves the tasks, and with the real 135M model."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.cli.export import export_run
from agl_ray.types.calls import Reply
from tests.support.models import END
from tests.support.runs import AGL, ROOT, free_port, read_lines, started, succeeds, wait_until
from tests.support.swarm import local_swarm

RECIPE = ROOT / "recipes/opencode"
# What a command can reach. It tries only the sandbox's own loopback.
PROBE = (
    "echo interfaces: $(tail -n +3 /proc/net/dev | cut -d: -f1); ls -d /verifier /tests /oracle /home 2>&1 | wc -l; "
    "env | grep -c 'agl-\\|AGL_TOKEN'; exec 3<>/dev/tcp/127.0.0.1/4100; "
    "printf 'POST /stop_engine HTTP/1.0\\r\\nContent-Length: 0\\r\\n\\r\\n' >&3; head -1 <&3"
)


@pytest.fixture
def read_tasks(monkeypatch):
    monkeypatch.syspath_prepend(RECIPE)
    return importlib.import_module("task_folders").read_tasks


def train(url, *options):
    command = [sys.executable, RECIPE / "train.py", "--server", url, "--sandbox", "bwrap", *options]
    return succeeds(subprocess.run(command, capture_output=True, text=True, timeout=1600))


def test_both_layouts_are_read_also_as_windows_saves_them(read_tasks, tmp_path):
    copy = shutil.copytree(RECIPE / "tasks", tmp_path / "tasks")
    for file in [*copy.glob("*/*.md"), *copy.glob("*/task.toml")]:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    tasks = read_tasks(copy)
    assert [(task.instruction[:5], task.verifier.name, task.verifier_timeout_s) for task in tasks] == [
        ("Count", "verifier", 30), ("`bash", "verifier", 30), ("Write", "tests", 30)
    ]  # fmt: skip
    assert [task.instruction for task in tasks] == [task.instruction for task in read_tasks(RECIPE / "tasks")]
    (copy / "sort-names/tests/test.sh").unlink()
    with pytest.raises(agl.InputError, match="sort-names needs an instruction, and a verifier"):
        read_tasks(copy)


@pytest.mark.full
def test_a_scripted_engine_drives_opencode_to_solve_each_task(read_tasks, shaped, tmp_path):
    tokenizer, tasks = AutoTokenizer.from_pretrained(shaped("qwen3")), read_tasks(RECIPE / "tasks")
    played = set()

    async def script(prompt, *_):
        """The first episode of a task runs its solution. The second only looks around."""
        text, said = tokenizer.decode(prompt), "Done."
        if "<tool_response>" not in text:
            task = next(task for task in tasks if task.instruction in text)
            command = PROBE if task in played else next(task.path.glob("*/solve.sh")).read_text()
            played.add(task)
            said = f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"
        ids = [*tokenizer.encode(said), END]
        return Reply(ids, [-1.0] * len(ids), "stop"), 0

    with local_swarm(tmp_path / "run", shaped("qwen3"), "train.batch_size=3", "train.steps=1", generate=script) as url:
        train(url, "--parallel", "2")
    export_run(tmp_path / "run", None, tmp_path / "rollouts.jsonl")
    lines, (step,) = read_lines(tmp_path / "rollouts.jsonl"), read_lines(tmp_path / "run/metrics.jsonl")
    expected = [(task.path.name, reward) for task in tasks for reward in (0, 1)]
    assert sorted((line["task"]["task_id"], line["reward"]) for line in lines) == expected
    assert (step["calls/total"], step["calls/forked"], step["train/updated"]) == (12, 0, 1)
    seen = tokenizer.decode(next(line for line in lines if not line["reward"])["calls"][1]["prompt_ids"])
    assert "interfaces: lo\n4\n0\nHTTP/1.0 404" in seen


@pytest.mark.full
def test_opencode_finishes_episodes_on_the_real_model_and_a_step_trains_on_them(smol, tmp_path):
    """It solves none, so all advantages are zero: the gradient is that of an entropy bonus."""
    port, run = free_port(), tmp_path / "run"
    settings = [f"run.dir={run}", "algorithm.entropy_coef=0.01", "sampler.max_tokens=48"]
    with started([*AGL, "serve", RECIPE / "server.yaml", *settings, "--port", port], tmp_path / "serve.log") as server:
        wait_until(lambda: "The swarm server is at" in (tmp_path / "serve.log").read_text())
        print(train(f"http://127.0.0.1:{port}"))
        assert server.wait(120) == 0
    (step,) = read_lines(run / "metrics.jsonl")
    print((tmp_path / "serve.log").read_text(), step)
    assert (step["rollouts/succeeded"], step["rollouts/without_calls"], step["train/updated"]) == (6, 0, 1)
    assert step["agent/train/opencode_failed"] == step["agent/train/timed_out"] == 0
    assert step["policy/logprob_gap"] < 0.1
