"""All that we use of Ray's private API. pyproject.toml caps Ray's version for it, and a test fails when it moves."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.runtime_env.packaging import pin_runtime_env_uri
from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

from agl_ray.utils.access import LOOPBACK

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has
LEAN_NODE = {
    "_system_config": {
        "task_events_report_interval_ms": 0,  # only Ray's dashboard would read them
        "enable_worker_prestart": False,  # or each core gets an idle process
        "prestart_worker_first_driver": False,
    }
}
_AGENT_COMMANDS = "--dashboard_agent_command=", "--runtime_env_agent_command="  # arguments of the raylet
_PARENT_DEATH = Path(__file__).with_name("parent_death.py")


@contextmanager
def starting_a_private_node(environment: Mapping[str, str], actors_home: Path) -> Iterator[None]:
    """A node that starts inside this gets these variables, listens on 127.0.0.1, and has its own process groups.

    It runs only the services that a run needs. Its actors have `actors_home` as their HOME.
    """
    environment = {**environment, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    earlier = {name: os.environ.get(name) for name in environment}
    replacements = [
        (ray_constants, "ENABLE_RAY_CLUSTER", False),  # Ray read that variable when it was imported
        (services, "ConsolePopen", _with_actors_home(_in_own_process_group(services.ConsolePopen), actors_home)),
        (services, "start_raylet", _with_free_agent_port(services.start_raylet)),
        # `ray.init` has no argument to leave these out. Together they take 180 MiB, and three seconds to start.
        (Node, "start_monitor", lambda node: None),  # the autoscaler
        (Node, "start_log_monitor", lambda node: None),  # sends actors' output to the driver
        (Node, "start_api_server", _publish_no_dashboard),
    ]
    os.environ.update(environment)
    try:
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
            yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _with_free_agent_port(start_raylet: Any) -> Any:
    """Ray gives the agent a fixed port. A second node on the machine would wait three seconds for it, in vain."""
    return lambda *arguments, **options: start_raylet(*arguments, **options | {"dashboard_agent_listen_port": 0})


def _publish_no_dashboard(node: Node, **_: Any) -> None:
    """The node's agent logs an error every second until the dashboard has an address. Nothing can listen on port 0."""
    key, address = ray_constants.DASHBOARD_ADDRESS.encode(), f"{LOOPBACK}:0".encode()
    node.get_gcs_client().internal_kv_put(key, address, True, ray_constants.KV_NAMESPACE_DASHBOARD)


def _with_actors_home(popen: Any, home: Path) -> Any:
    """Actors inherit HOME from the raylet. So do its two agents, which are told to keep the node's.

    The public way is a runtime environment, but in one of those each actor's process imports Ray twice.
    """

    def start(command: list[str], env: dict[str, str], **options: Any) -> Any:
        if any(argument.startswith(_AGENT_COMMANDS) for argument in command):
            keep = subprocess.list2cmdline(["env", f"HOME={env['HOME']}"])
            command = [
                each.replace("=", f"={keep} ", 1) if each.startswith(_AGENT_COMMANDS) else each for each in command
            ]
            env = env | {"HOME": str(home)}
        return popen(command, env=env, **options)

    return start


def _in_own_process_group(popen: Any) -> Any:
    """A SIGTERM to the driver's whole process group must leave Ray up, for the last checkpoint.

    Only on Linux: elsewhere it is by that group that Ray ends its processes when the driver is killed.
    """

    def start(command: list[str], preexec_fn: object, **options: Any) -> Any:  # the wrapper does that function's work
        return popen([sys.executable, "-IS", _PARENT_DEATH, str(os.getpid()), *command], process_group=0, **options)

    return start if sys.platform == "linux" else popen


class _OnMainThread:
    def __bool__(self) -> bool:
        return threading.current_thread() is threading.main_thread()


def auto_connect_only_on_main_thread() -> None:
    """Any call into Ray starts a cluster if there is none. The threads that Serve leaves would do that after a run."""
    if auto_init_hook.enable_auto_connect is True:
        vars(auto_init_hook)["enable_auto_connect"] = _OnMainThread()


def ensure_auth_token() -> None:
    ensure_token_if_auth_enabled(create_token_if_missing=True)


def upload_local_folders(environment: dict[str, Any], scratch: str) -> dict[str, Any]:
    """Ray's public API uploads the folders of a runtime environment only for a whole job."""
    for upload in (upload_py_modules_if_needed, upload_working_dir_if_needed):
        environment = upload(environment, include_gitignore=True, scratch_dir=scratch)
    return environment


def pin_upload(uri: str, seconds: int) -> None:
    pin_runtime_env_uri(uri, expiration_s=seconds)


def keep_serve_replica_on_loopback() -> None:
    """After a replica's constructor, Serve opens a gRPC port on every interface, even if Ray keeps to loopback."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))


def delete_app_without_waiting(name: str) -> None:
    from ray import serve

    serve.delete(name, _blocking=False)
