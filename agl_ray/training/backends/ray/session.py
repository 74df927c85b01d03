"""Joins the Ray cluster that the user chose, or starts a private one that talks to nothing outside the machine."""

import logging
import os
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray

from agl_ray.training.backends.ray import private_api
from agl_ray.types import RunError
from agl_ray.utils.imports import call_without_importing
from agl_ray.utils.processes import adopting_orphans, kill_all, with_descendants


def _init(address: str, **options: Any) -> None:
    """Quietly, and without Ray taking over a SIGTERM that the program handles."""
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def joins_a_cluster() -> bool:
    return ray.is_initialized() or bool(os.environ.get("RAY_ADDRESS"))


def count_gpus() -> int:
    """Of the cluster that a run would use."""
    if joins_a_cluster():
        with ray_session():
            return int(ray.cluster_resources().get("GPU", 0))
    return call_without_importing("torch", _count_local_gpus)


def _count_local_gpus() -> int:
    import torch

    return torch.cuda.device_count()


class _Connection:
    """Shared by the runs of this process. The last to leave ends it."""

    lock = threading.Lock()
    users = 0
    private = False
    stack = ExitStack()
    # Linux ends Ray's processes with the thread that started them, so that must be one that stays.
    starter = ThreadPoolExecutor(1, "agl-ray-starter")


@contextmanager
def ray_session() -> Iterator[bool]:
    """Yields whether the cluster is our own. One that was running before stays up."""
    with _Connection.lock:
        if not _Connection.users and threading.current_thread() is threading.main_thread():
            _connect()
        elif not _Connection.users:
            _Connection.starter.submit(_connect).result()
        _Connection.users += 1
    try:
        yield _Connection.private
    finally:
        with _Connection.lock:
            _Connection.users -= 1
            if not _Connection.users:
                _Connection.stack.close()


def _connect() -> None:
    private_api.auto_connect_only_on_main_thread()
    _Connection.private = not joins_a_cluster()
    if _Connection.private:
        _Connection.stack.enter_context(_private_cluster())
    elif not ray.is_initialized():
        try:
            _init(address := os.environ["RAY_ADDRESS"])
        except ConnectionError as error:
            raise RunError(
                f"RAY_ADDRESS={address} cannot be joined: {error}\nUnset it to run on this machine."
            ) from None
        _Connection.stack.callback(ray.shutdown)


@contextmanager
def _private_cluster() -> Iterator[None]:
    user_home, older = Path.home(), set(psutil.Process().children())
    with tempfile.TemporaryDirectory(prefix="agl-ray-home-") as home:
        # Without this file in its HOME, Ray's dashboard process queries cloud metadata addresses.
        # We do not start that process, but Ray may move the query to another of its services.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` packages are found through HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            # At Ray's own pace, these two take 8% of a slow core from the model.
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
            "REPORTER_UPDATE_INTERVAL_MS": "30000",
            "RAY_worker_niceness": "0",  # at Ray's 15, any other program stalls a thread, and the rest wait for it
            **_auth_token(),
        }
        try:
            with private_api.starting_a_private_node(environment, user_home):
                _init("local", include_dashboard=False, **private_api.LEAN_NODE)
            started = set(psutil.Process().children()) - older
        except BaseException:
            _end(set(psutil.Process().children()) - older)
            raise
        try:
            yield
        finally:
            _end(started)


def _auth_token() -> dict[str, str]:
    """Keeps Ray's token where a plain `ray.init` would, under the user's HOME and not the private one."""
    private_api.ensure_auth_token()
    usual = Path.home() / ".ray" / "auth_token"
    chosen_by_user = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {"RAY_AUTH_TOKEN_PATH": str(usual)} if usual.is_file() and not chosen_by_user else {}


def _end(ray_processes: set[psutil.Process]) -> None:
    """Shuts Ray down. It returns before its workers are gone, and knows nothing of what agents have started."""
    ours = with_descendants(ray_processes)
    with adopting_orphans():  # or this would wait for init to reap them, which in a container can take seconds
        try:
            ray.shutdown()
        finally:
            kill_all(ours)
            psutil.wait_procs(ours, timeout=2)
