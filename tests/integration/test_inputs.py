"""Configs, as people really write them, and what `agl` says when they are wrong."""

import shutil
import sys

import pytest
import yaml
from omegaconf import OmegaConf
from typer.testing import CliRunner

from agl_ray.cli import app
from agl_ray.config.load import search_folders
from agl_ray.config.sources import load_data
from agl_ray.config.tasks import check_tasks, load_tasks
from agl_ray.litagent import LitAgent
from agl_ray.litagent.configured import agent_of, with_agents_of_sources
from agl_ray.litagent.source import resolve_agent
from tests.support.configs import load_config
from tests.support.runs import ROOT, write_project


def read(path):
    tasks = load_tasks("data.train", str(path))
    check_tasks("data.train", tasks)
    return list(tasks)


@pytest.mark.parametrize("file", sorted((ROOT / "configs").iterdir()), ids=lambda file: file.name)
def test_a_shipped_config_loads_from_any_folder(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = load_config(file)
    agent, folders = agent_of(config, search_folders(file)), search_folders(file)
    assert config.data.train != config.data.val
    if isinstance(config.data.train, dict):
        data = {key: load_data(key, getattr(config.data, key[5:])) for key in ("data.train", "data.val")}
        agent = with_agents_of_sources(agent, config, folders, data)
        assert not {task["seed"] for task in data["data.train"]} & {task["seed"] for task in data["data.val"]}
    elif not config.data.train.startswith(("openai/", "data/")):  # on the hub, or made by a recipe
        assert not set(map(str, read(config.data.train))) & set(map(str, read(config.data.val)))
    assert isinstance(resolve_agent(agent), LitAgent)


def test_the_kuberay_job_asks_for_the_gpus_that_its_command_needs():
    job = list(yaml.safe_load_all((ROOT / "recipes/kuberay/rayjob.yaml").read_text()))[-1]["spec"]
    file, *overrides = job["entrypoint"].partition(" train /agl-ray/")[2].split()
    config = load_config(ROOT / file, overrides)
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    cards = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert config.learner.ranks + config.sampler.replicas == group["replicas"] * cards


def test_a_path_a_dict_and_omegaconf_give_the_same_config(tmp_path):
    (tmp_path / "c.yaml").write_bytes("\ufeffmodel: {name: a/b}\r\ntrain: {lr: 1e-5}\r\nsampler:\r\n".encode())
    tree = {"model": {"name": "a/b"}, "train": {"lr": 1e-5}}
    assert load_config(tmp_path / "c.yaml") == load_config(tree) == load_config(OmegaConf.create(tree))
    assert load_config(tree, ["train.lr=1", "run.seed=3"]).train.lr == 1


def test_a_path_is_looked_for_beside_the_config_and_then_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()
    for name in ("configs/both.jsonl", "both.jsonl", "here.jsonl"):
        (tmp_path / name).touch()
    (tmp_path / "configs/c.yaml").write_text("model: {name: a/b}\ndata: {train: both.jsonl, val: here.jsonl}")
    data = load_config("configs/c.yaml").data
    assert (data.train, data.val) == (str(tmp_path / "configs/both.jsonl"), str(tmp_path / "here.jsonl"))


@pytest.fixture
def refused(tmp_path, tiny, monkeypatch):
    """Runs `agl train` on a sound project with a change, and returns the error. Ray must not start."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = write_project(tmp_path, tiny())

    def refused(*overrides, file=config):
        result = CliRunner().invoke(app, ["train", str(file), *overrides])
        assert result.exit_code == 2, result.output
        assert not (tmp_path / "run").exists()
        return result.stderr

    return refused


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.setps=3", "train.setps: unknown key. Did you mean train.steps?"),
        ("lr=0.1", "lr: unknown key. Did you mean train.lr or critic.lr?"),
        ("train.steps=many", "train.steps: 'many' will not do: it should be a valid integer"),
        ("sampler.share_gpus=maybe", "'maybe' will not do: it should be a valid boolean, or 'auto'"),
        ("train.steps=010", "train.steps: '010' will not do"),
        ("train.steps=true", "train.steps: True will not do"),
        ("train.lr=.nan", "train.lr: nan will not do"),
        ("train=3", "train"),
        ("algorithm.group_size=1", "algorithm.group_size: 1 will not do"),
        ("sampler.engine=sglang", "'auto', 'vllm' or 'torch'"),
        ("train.steps", "Write key=value"),
        ("run.dir=${nowhere}", "run.dir: "),
        ("data.train=missing.jsonl", "data.train: there is no file missing.jsonl"),
        ("data.val=missing.csv", "data.val: there is no file missing.csv"),
        ("agent=null", "agent: missing"),
        ("agent=solve", "must have the form module:attribute"),
        ("agent=no_such_module:solve", "agent: there is no module no_such_module"),
        ("agent=tests.support.agents:leters", "Did you mean letters?"),
        ("agent=os:sep", "is no agent"),
        ("agent=tests.support.agents:ask", "The first argument must be `task`"),
        ("model.name=not a model", "model.name: not a model is not a folder"),
        ("sampler.max_context=9999", "9999 is over the 512 tokens"),
    ],
)
def test_a_bad_setting_exits_with_2_before_ray_starts(refused, override, message):
    assert message in refused(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot be read"), ("", "must hold keys and values"), ("a: [", "not valid YAML"), ("a: 1\na: 2", "YAML")],
)
def test_a_bad_config_file_exits_with_2(refused, tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad.yaml").write_text(text)
    assert message in refused(file=tmp_path / "bad.yaml")


def test_a_code_in_a_config_stays_text(tmp_path):
    text = "\ufeffmodel: {name: m}\r\n\r\nagent: [é, 007, 1:30, 0, 10]\r\nagent_config: {id: 010, rate: 0.5}\r\n"
    (file := tmp_path / "CONFIG.YAML").write_bytes(text.encode())
    config = load_config(file, ["run.dir=007"])
    assert (config.agent, config.run.dir) == (["é", "007", "1:30", "0", "10"], "007")
    assert config.agent_config == {"id": "010", "rate": 0.5}


def test_an_agent_that_fails_to_import_shows_its_own_error(refused, tmp_path):
    (tmp_path / "needy_agent.py").write_text("import a_missing_library\n")
    error = refused("agent=needy_agent:solve")
    assert "needy_agent.py" in error and error.rstrip().endswith("No module named 'a_missing_library'")


@pytest.mark.parametrize(
    ("missing", "message"),
    [("chat_template.jinja", "has no chat template"), ("model.safetensors", "lacks"), ("config.json", "no config")],
)
def test_an_incomplete_model_exits_with_2(refused, tiny, tmp_path, missing, message):
    shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns(missing))
    error = refused("model.name=model")
    assert error.startswith("error: model.name: ") and message in error


@pytest.mark.parametrize("command", [["status"], ["export", "--rollouts", "out.jsonl"]])
def test_a_folder_that_is_no_run_exits_with_2(tmp_path, command):
    result = CliRunner().invoke(app, [*command, str(tmp_path)])
    assert result.exit_code == 2 and "is not a run folder" in result.stderr
