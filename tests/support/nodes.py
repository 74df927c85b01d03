"""A Ray cluster of several nodes on this machine. Each has its own network, and none has a route out. It needs root."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from tests.support.runs import RAY, ROOT, is_running, started, wait_until

HEAD = "10.77.0.1:6379"


class Node:
    def __init__(self, number, logs):
        self.name, self.address, self._logs = f"node{number}", f"10.77.0.{number}", logs
        self._stack = ExitStack()
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo apart; exec sleep infinity"]
        self.pid = self._stack.enter_context(started(holder, log := logs / f"{self.name}.log")).pid
        wait_until(log.read_text, 10)
        self.sh(f"hostname {self.name}; ip link set lo up")

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wdns={ROOT}", *map(str, command)]

    def sh(self, script, *arguments):
        return subprocess.run(self.inside("sh", "-ec", script, "sh", *arguments), check=True, stdout=subprocess.PIPE)

    def start_ray(self, env, *options):
        # Without that file Ray queries cloud metadata addresses.
        self.sh('mkdir -p "$1"; echo "{}" >"$1/ray_bootstrap_config.yaml"', env["HOME"])
        command = self.inside(RAY, "start", "--block", f"--node-ip-address={self.address}", *options)
        ray = self._stack.enter_context(started(command, log := self._logs / f"{self.name}-ray.log", env))
        wait_until(lambda: "--block" in log.read_text() or not is_running(ray))
        assert is_running(ray), log.read_text()

    def lose(self):
        """As at a power cut: the others hear nothing more, not even that a connection has closed."""
        self.sh("ip link set eth0 down")
        self.close()

    def close(self):
        self._stack.close()


class Cluster(ExitStack):
    """Only the head sees the temporary folder, which holds the run, and the downloaded models."""

    def __init__(self, logs, *options):
        super().__init__()
        self._logs, self._options, self._count = logs, options, 0

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            home = self.enter_context(TemporaryDirectory(prefix="ray"))
            self.env = os.environ | {
                "HOME": home,
                "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
                "HF_HUB_OFFLINE": "1",
                "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                "PYTHONUNBUFFERED": "1",
                "RAY_AUTH_TOKEN": secrets.token_hex(24),
                "RAY_USAGE_STATS_ENABLED": "0",
            }
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # left by a learner in this process
                self.env.pop(variable, None)
            self.head = self._node()
            self.head.sh(f"ip link add hub type bridge; ip addr add {self.head.address}/24 dev hub; ip link set hub up")
            self.head.start_ray(self.env, "--head", "--include-dashboard=false", f"--temp-dir={home}", *self._options)
            self.env["RAY_ADDRESS"] = HEAD
            on_failure.pop_all()
        return self

    def add_node(self, *options):
        node = self._node()
        port = node.name
        self.head.sh(f"ip link add {port} type veth peer name eth0 netns {node.pid}; ip link set {port} master hub up")
        node.sh(f"ip addr add {node.address}/24 dev eth0; ip link set eth0 up")
        for hidden in (self.env["HF_HOME"], gettempdir()):
            if Path(hidden).exists() and not ROOT.is_relative_to(hidden):
                node.sh('mount -t tmpfs none "$1"', hidden)
        node.start_ray(self.env, f"--address={HEAD}", *options)
        return node

    def _node(self):
        self._count += 1
        self.callback((node := Node(self._count, self._logs)).close)
        return node
