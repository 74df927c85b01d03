"""What we use of Ray's private API is still there, and still does what we need of it."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.runs import ROOT, succeeds

STARTER = """
from ray._private import services
from agl_ray.training.backends.ray import private_api

services.ConsolePopen = private_api._in_own_process_group(services.ConsolePopen)

def start(*command):
    return services.start_ray_process(list(command), "gcs_server", fate_share=True).process
"""
BESIDE_GRPC = """
import grpc
from concurrent.futures import ThreadPoolExecutor

server = grpc.server(ThreadPoolExecutor(1))
channel = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
server.start()
grpc.channel_ready_future(channel).result()
assert {start("true").wait() for _ in range(100)} == {0}
"""
KILLED = """
child = start("sh", "-c", "echo $$; exec sleep 600")
child.wait()
"""


@pytest.mark.slow
def test_they_start_from_a_program_that_uses_grpc():
    succeeds(subprocess.run([sys.executable, "-c", STARTER + BESIDE_GRPC], capture_output=True, text=True, timeout=100))


def test_they_are_killed_with_their_starter():
    with subprocess.Popen([sys.executable, "-c", STARTER + KILLED], stdout=subprocess.PIPE) as starter:
        child = psutil.Process(int(starter.stdout.readline()))
        starter.kill()
        try:
            assert starter.communicate(timeout=20)[0] == b""  # the child holds the pipe open while it lives
        except subprocess.TimeoutExpired:
            child.kill()
            raise


def test_each_private_name_takes_what_we_give_it():
    from ray import serve
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME
    from ray._private import auto_init_hook, ray_constants, services
    from ray.serve._private import replica

    from agl_ray.training.backends.ray import private_api

    inspect.signature(private_api.ensure_token_if_auth_enabled).bind(create_token_if_missing=True)
    inspect.signature(private_api.pin_runtime_env_uri).bind("uri", expiration_s=1)
    for upload in (private_api.upload_py_modules_if_needed, private_api.upload_working_dir_if_needed):
        inspect.signature(upload).bind({}, include_gitignore=True, scratch_dir="")
    inspect.signature(serve.delete).bind("app", _blocking=False)
    assert private_api.HEAD_NODE == HEAD_NODE_RESOURCE_NAME
    # We replace these, which works only while Ray reads them from there.
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert "enable_auto_connect" in inspect.getsource(auto_init_hook.auto_init_ray)
    assert "add_port_to_grpc_server(" in inspect.getsource(replica) and "[::]" in inspect.getsource(replica)
    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    starts = inspect.getsource(private_api.Node)
    assert all(f"self.start_{service}(" in starts for service in ("monitor", "log_monitor", "api_server"))
    assert all(argument in inspect.getsource(services.start_raylet) for argument in private_api._AGENT_COMMANDS)


def test_a_private_node_leaves_this_process_as_it_was(monkeypatch):
    from ray._private import ray_constants, services

    from agl_ray.training.backends.ray import private_api

    def state():
        return dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER, services.ConsolePopen, dict(vars(private_api.Node))

    monkeypatch.setenv("AGL_TEST_KEPT", "before")
    before, variables = state(), {"AGL_TEST_KEPT": "inside", "AGL_TEST_NEW": "1"}
    with pytest.raises(OSError), private_api.starting_a_private_node(variables, Path.home()):
        assert (os.environ["AGL_TEST_KEPT"], ray_constants.ENABLE_RAY_CLUSTER) == ("inside", False)
        raise OSError
    assert state() == before


def test_no_other_file_uses_a_private_name_of_ray_or_a_mock():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|_blocking=|_system_config|__internal_|unittest")
    users = [file.name for file in (ROOT / "agl_ray").rglob("*.py") if private.search(file.read_text())]
    assert users == ["private_api.py"]


def test_only_the_actors_of_a_private_node_get_the_users_home():
    from agl_ray.training.backends.ray import private_api

    start = private_api._with_actors_home(lambda command, env: (command, env["HOME"]), Path("/user"))
    assert start(["gcs_server"], env={"HOME": "/private"}) == (["gcs_server"], "/private")
    raylet = ["raylet", "--python_worker_command=python worker.py", "--dashboard_agent_command=python agent.py --a=1"]
    changed = [*raylet[:2], "--dashboard_agent_command=env HOME=/private python agent.py --a=1"]
    assert start(raylet, env={"HOME": "/private"}) == (changed, "/user")
