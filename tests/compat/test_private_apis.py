"""The processes of a private Ray start reliably, and end with the program that started them."""

import subprocess
import sys

import psutil
import pytest

from tests.support.runs import succeeds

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
