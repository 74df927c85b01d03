"""Starts `agl` and Ray as a user would, and ends them by their process ids."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

ROOT = Path(__file__).parents[2]
AGL = [sys.executable, "-m", "agl_ray"]
RAY = str(Path(sys.executable).with_name("ray"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def agl(*arguments, env=None, cwd=ROOT):
    return subprocess.run([*AGL, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=env, timeout=1600)


def succeeds(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_project(folder, model, agent="letters", tasks=("a", "b"), val=("v", "w")):
    """A config for the tiny model, with its task files. The run goes to `folder/run`."""
    for name, rows in (("train", tasks), ("val", val)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tree = {
        "agent": f"tests.support.agents:{agent}",
        "model": {"name": str(model), "precision": "fp32"},
        "data": {"train": "train.jsonl", "val": "val.jsonl"},
        "train": {"steps": 2, "batch_size": len(tasks), "lr": 1e-2},
        "sampler": {"max_tokens": 6, "engine": "torch"},
        "rollout": {"workers": 1},
        "run": {"dir": str(folder / "run")},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(tree))
    return folder / "config.yaml"


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(command, log, env=None, cwd=ROOT):
    """A process in a group of its own, as a shell would start it. It and its descendants end with the block."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
    with log.open("w") as output:
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=output, cwd=cwd, env=env, start_new_session=True
        )
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if is_running(process) else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=10)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def ray_head(*options):
    """`ray start --head`, on loopback. Yields the environment in which to join it, and its job server's URL."""
    with TemporaryDirectory(prefix="ray") as name:  # a short path, since it holds Unix sockets
        home, port, dashboard = Path(name), free_port(), free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray queries cloud metadata addresses
        env = os.environ | {
            "HOME": name,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONUNBUFFERED": "1",
            "GRPC_ENABLE_FORK_SUPPORT": "0",  # or the child that serves a ray:// client now and then dies as it forks
        }
        succeeds(subprocess.run([RAY, "get-auth-token", "--generate"], env=env, capture_output=True, text=True))
        command = [RAY, "start", "--head", "--block", f"--temp-dir={name}", f"--port={port}"]
        command += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
        with started([*command, f"--ray-client-server-port={free_port()}", *options], home / "head.log", env) as head:
            wait_until(lambda: "--block" in (home / "head.log").read_text() or not is_running(head))
            assert is_running(head), (home / "head.log").read_text()
            yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, f"http://127.0.0.1:{dashboard}"
