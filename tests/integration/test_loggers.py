"""TensorBoard, Weights & Biases and MLflow, with their real clients and no network."""

import json
import threading
from contextlib import contextmanager

import pytest
import yaml

import agl_ray as agl
from agl_ray.runs import loggers
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from tests.support.configs import load_config

PART = "train/parts/50% (odd)"
EXPECTED = [(1, 0.25), (2, 0.5), (3, 1.0)]


def launch(folder, name, *steps):
    config = load_config(
        {"model": {"name": "m"}, "command": {"env": {"KEY": "secret"}}, "run": {"loggers": [name]}},
        ["train.steps=3", "train.lr=1e-6"],
    )
    run = RunFolder(folder)
    with run.claim(), loggers.logging_to_services(run, config, RunConsole(3)):
        run.config.write_text(yaml.safe_dump(config.model_dump()))
        run.restore_steps(run.logged_steps())
        for step in steps:
            run.log_step(step)


def with_a_resume(folder, name):
    """The second launch replays step 2, and validates it late."""
    first, second, third = ({"step": step, "train/reward": reward, PART: 1} for step, reward in EXPECTED)
    launch(folder, name, first, second)
    launch(folder, name, second, third, second | {"val/reward": 0.75})


@pytest.mark.slow
def test_tensorboard(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    with_a_resume(tmp_path / "run", "tensorboard")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for key, expected in (("train/reward", EXPECTED), ("val/reward", [(2, 0.75)])):
        assert [(each.step, float(make_ndarray(each.tensor_proto))) for each in events.Tensors(key)] == expected
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_mlflow(tmp_path, capsys):
    with_a_resume(tmp_path / "run", "mlflow")
    assert "warning" not in capsys.readouterr().out
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/run/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("agl-ray").experiment_id])
    assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/reward")] == EXPECTED
    assert (run.info.status, run.data.params["train.lr"], run.data.metrics["val/reward"]) == ("FINISHED", "1e-06", 0.75)
    assert "secret" not in str(run.data.params)


@pytest.mark.slow
def test_wandb(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    with_a_resume(tmp_path / "run", "wandb")
    assert "warning" not in capsys.readouterr().out
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for file in sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb")):
        data, place = file.read_bytes(), 7  # a header, and then records of checksum, length, type and content
        assert b"secret" not in data and len(data) < 2**15  # one block, so no record is split
        while place < len(data):
            end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
            items, place = Record.FromString(data[place + 7 : end]).history.item, end
            rows.append({each.key or each.nested_key[0]: json.loads(each.value_json) for each in items})
    assert [(row["step"], row["train/reward"]) for row in rows if "train/reward" in row] == EXPECTED


@pytest.mark.parametrize(
    ("fault", "said"), [("open", "goes on without it: down"), ("log", "at step 1"), ("hang", "missed 2 of 2 steps")]
)
def test_a_logger_that_fails_or_hangs_does_not_stop_the_run(tmp_path, monkeypatch, capsys, fault, said):
    released = threading.Event()

    def log(step, metrics):
        if fault == "hang":
            released.wait()
        elif step == 1:
            raise OSError("down")

    @contextmanager
    def faulty(run, config):
        if fault == "open":
            raise OSError("down")
        yield log

    monkeypatch.setitem(loggers._LOGGERS, "wandb", faulty)
    monkeypatch.setattr(loggers, "_SHUTDOWN_S", 1)
    launch(tmp_path / "run", "wandb", {"step": 1, "a": 1}, {"step": 2, "a": 2})
    assert capsys.readouterr().out.count(said) == 1
    assert len(RunFolder(tmp_path / "run").logged_steps()) == 2
    released.set()


def test_a_logger_that_is_not_installed_is_refused_before_the_run(monkeypatch, tmp_path):
    monkeypatch.setattr(loggers, "find_spec", lambda name: None)
    config = {"model": {"name": "never/fetched"}, "run": {"loggers": ["mlflow"], "dir": str(tmp_path / "run")}}
    with pytest.raises(agl.InputError, match=r"agl-ray\[mlflow\]"):
        agl.Trainer(algorithm=agl.GRPO(config)).fit(lambda task, llm: 0, ["a"])
