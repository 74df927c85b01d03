"""Joins the Ray cluster that the user chose, or starts a private one that talks to nothing outside the machine."""

import logging
import os
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from agl_ray.types import RunError

_PARENT_DEATH = Path(__file__).with_name("parent_death.py")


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


class _OnMainThread:
    def __bool__(self) -> bool:
        return threading.current_thread() is threading.main_thread()


def _connect() -> None:
    # Any call into Ray starts a cluster if there is none. Serve leaves threads behind, which would do that after a run.
    if auto_init_hook.enable_auto_connect is True:
        vars(auto_init_hook)["enable_auto_connect"] = _OnMainThread()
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
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` packages are found through HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            # At Ray's own pace, these two take 8% of a slow core from the model.
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
            "REPORTER_UPDATE_INTERVAL_MS": "30000",
            "RAY_worker_niceness": "0",  # at Ray's 15, any other program stalls a thread, and the rest wait for it
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # puts the node on 127.0.0.1
            **_auth_token(),
        }
        try:
            # Ray read that last variable when it was imported, so this process needs the constant set too.
            with (
                mock.patch.dict(os.environ, environment),
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                mock.patch.object(services, "ConsolePopen", _apart(services.ConsolePopen)),
            ):
                _init(
                    "local",
                    include_dashboard=False,
                    runtime_env={"env_vars": {"HOME": str(user_home)}},
                    _system_config={"task_events_report_interval_ms": 0},  # only Ray's dashboard would read them
                )
            started = set(psutil.Process().children()) - older
        except BaseException:
            _end(set(psutil.Process().children()) - older)
            raise
        try:
            yield
        finally:
            _end(started)


def _apart(popen: Any) -> Any:
    """A SIGTERM to the driver's whole process group must leave Ray up, for the last checkpoint.

    Only on Linux: elsewhere it is by that group that Ray ends its processes when the driver is killed.
    """

    def start(command: list[str], preexec_fn: object, **options: Any) -> Any:  # the wrapper does that function's work
        return popen([sys.executable, "-IS", _PARENT_DEATH, str(os.getpid()), *command], process_group=0, **options)

    return start if sys.platform == "linux" else popen


def _auth_token() -> dict[str, str]:
    """Keeps Ray's token where a plain `ray.init` would, under the user's HOME and not the private one."""
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    usual = Path.home() / ".ray" / "auth_token"
    chosen_by_user = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {"RAY_AUTH_TOKEN_PATH": str(usual)} if usual.is_file() and not chosen_by_user else {}


def _end(ray_processes: set[psutil.Process]) -> None:
    """Shuts Ray down. It returns before its workers are gone, and knows nothing of what agents have started."""
    ours = set(ray_processes)
    for process in ray_processes:
        with suppress(psutil.Error):
            ours.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=2)
