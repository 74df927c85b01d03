"""The docs say what the code does."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

import agl_ray
from agl_ray.algorithm.verl import keys
from agl_ray.cli import app
from tests.support import agents
from tests.support.configs import load_config
from tests.support.runs import ROOT, agl, read_lines, succeeds
from tests.support.surface import PAGES, config_table

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_readme_shows_the_hello_agent_as_it_is():
    assert blocks("README.md", "python")[0] == (ROOT / "recipes/hello/agent.py").read_text()


def test_the_table_of_config_keys_is_the_schemas():
    assert config_table() + "\n" in (ROOT / "docs/config.md").read_text(), "Run scripts/renew."


def test_every_public_name_is_documented():
    named = set(re.findall(r"\bagl\.(\w+)", "".join(page.read_text() for page in PAGES)))
    assert named == set(agl_ray.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


def test_every_verl_key_that_is_mapped_is_listed():
    listed = re.findall(
        r"^\| `([\w.]+)` \| (?:goes into )?`([\w.]+)` \|$",
        (ROOT / "docs/from-agent-lightning.md").read_text(),
        re.MULTILINE,
    )
    mapped = {key: ours for key, (ours, _) in keys.RENAMED.items()} | keys.DERIVED
    assert dict(listed) == {key.removeprefix("actor_rollout_ref"): ours for key, ours in mapped.items()}


def test_the_api_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(blocks("docs/api.md", "python")[0])
    output = subprocess.check_output([sys.executable, tmp_path / "example.py"], text=True, timeout=120)
    assert output.splitlines() == ["Say {task} [1.0, 1.0]", "Would you please say {task} [0.0, 0.0]"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_and_snippet_is_well_formed(page, monkeypatch):
    """The real parser takes each `agl` command, and the schema each config and override. Each import exists."""
    monkeypatch.chdir(ROOT)
    commands, model = get_command(app).commands, {"model": {"name": SMOL}}
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        for text in re.findall(r"(?:^|&& )agl (\w[^&]*)", line):
            name, *arguments = shlex.split(text, comments=True)
            commands[name].make_context(name, list(arguments))
            file = next((each for each in arguments if each.startswith("configs/")), model)
            load_config(file, [each for each in arguments if re.match(r"[\w.]+=", each)])
    for text in blocks(page, "yaml"):
        load_config(model | yaml.safe_load(text))
    for text in blocks(page, "python"):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("agl_ray"):
                exec(ast.unparse(node), {})


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("page", "place", "name", "tasks"),
    [
        ("README.md", 0, "hello", ["1"]),
        ("docs/agents.md", 0, "solve", [{"question": "Why?", "answer": "e"}]),
        ("docs/agents.md", 1, "Guesser", [7]),
        ("docs/agents.md", 6, "agent", [{}]),
    ],
)
async def test_the_agents_of_the_docs_train(fit, page, place, name, tasks):
    exec(blocks(page, "python")[place], names := {"__name__": "snippet"})
    (step,) = await fit(names[name], tasks=tasks)
    assert step["rollouts/succeeded"] == 4 <= step["calls/total"]


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_algorithm_of_the_docs_trains(fit, tmp_path):
    (file := tmp_path / "my_algorithm.py").write_text(blocks("docs/algorithms.md", "python")[2])
    (step,) = await fit(
        agents.TwoTurns, f"algorithm.advantage={file}:later_is_better", f"algorithm.loss={file}:reinforce"
    )
    assert step["train/updated"]


@pytest.mark.slow
def test_the_whole_algorithm_of_the_docs_trains_on_ray_and_resumes(tmp_path, tiny):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/brief.py").write_text(blocks("docs/algorithms.md", "python")[3])
    (tmp_path / "project/tasks.jsonl").write_text('"a"\n"b"\n')
    config = {
        "agent": "tests.support.agents:letters",
        "model": {"name": str(tiny()), "precision": "fp32"},
        "data": {"train": "tasks.jsonl"},
        "algorithm": {"name": "brief.py:Brief", "token_cost": 0.02},
        "train": {"steps": 2, "batch_size": 2, "lr": 1e-2},
        "sampler": {"max_tokens": 6},
        "run": {"dir": str(tmp_path / "run")},
    }
    (file := tmp_path / "project/config.yaml").write_text(yaml.safe_dump(config))
    output = succeeds(agl("train", file))
    first, second = read_lines(tmp_path / "run/metrics.jsonl")
    assert first["policy/drift"] < 1e-9 < second["policy/drift"] and 1 <= first["brief/longest"] <= 6
    assert "Starting, " in output and "step rewards" not in output
    assert "token_cost changed from 0.02 to 0.5" in succeeds(agl("train", file, "algorithm.token_cost=0.5"))
    (tmp_path / "project/brief.py").unlink()  # a run can be read without the code of its algorithm
    assert "findings" in json.loads(succeeds(agl("explain", tmp_path / "run", "--json")))


def in_shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = ["bash", "-euc", script]
    return succeeds(subprocess.run(shell, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True))


@pytest.mark.full
def test_the_commands_of_the_readme_and_of_the_tour_run(tmp_path, tiny):
    """With a tiny model and one step. What serves until it is stopped has tests of its own."""
    lines = "".join(
        [*blocks("README.md", "sh"), blocks("docs/monitoring.md", "sh")[0], *blocks("docs/evaluation.md", "sh")]
    ).splitlines()
    commands = [line for line in lines if line.startswith("agl ") and not re.search("dashboard|host", line)]
    commands.insert(1, f"sed -i 's|{SMOL}|{tiny()}|; s|steps: 8|steps: 1|' mine/config.yaml")
    shown = in_shell("\n".join(dict.fromkeys(commands)), tmp_path)
    assert "constant_rewards" in shown and "pass@4" in shown and (tmp_path / "my-model/README.md").exists()


@pytest.mark.full
def test_the_program_of_the_docs_trains(tmp_path, tiny):
    (tmp_path / "my_agent.py").write_text(blocks("README.md", "python")[0])
    (tmp_path / "program.py").write_text(blocks("docs/runs.md", "python")[0].replace(SMOL, str(tiny())))
    in_shell("python program.py", tmp_path)
    assert json.loads((tmp_path / "runs/from-python/summary.json").read_text())["steps"] == 4
