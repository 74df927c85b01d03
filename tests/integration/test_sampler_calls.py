"""Calls that share a request to a real Serve replica still end, fail and are cancelled one by one."""

import json
import subprocess
import sys

import pytest

from tests.support.runs import succeeds

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
import ray
import asyncio, json, os
from ray import serve
from agl_ray.training.backends.ray.sampler_calls import BatchReceiver, ReplicaRouter, CallBatcher
from agl_ray.training.backends.ray.session import ray_session

routing = {"request_router_class": ReplicaRouter}

@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0}, request_router_config=routing)
class Scripted(BatchReceiver):
    def __init__(self):
        super().__init__()
        self.cancelled = asyncio.Event()

    async def generate(self, order, *_):
        if order == "fail":
            raise KeyError("broken")
        if order == "hang":
            try:
                await asyncio.sleep(600)
            finally:
                self.cancelled.set()
        if order == "await the cancel":
            await self.cancelled.wait()
        return os.getpid(), 0

async def main(lanes):
    def ask(order, group="one"):
        return asyncio.ensure_future(lanes.generate((order, None, None), group))

    hangs, fails, quick, last = map(ask, ["hang", "fail", "quick", "await the cancel"])
    await asyncio.wait([fails, quick])
    seen = {"error": str(fails.exception()), "still running": not (hangs.done() or last.done())}
    hangs.cancel()
    seen["same replica"] = await last == await quick
    seen["replicas"] = len(set(await asyncio.gather(*(ask("quick", str(group)) for group in range(16)))))
    print(json.dumps(seen))

with ray_session():
    serve.start(proxy_location="Disabled")
    asyncio.run(asyncio.wait_for(main(CallBatcher(serve.run(Scripted.bind(), route_prefix=None), 2)), 60))

with mock.patch("ray.init") as init, ThreadPoolExecutor() as threads:
    threads.submit(ray.put, 1).exception()
    assert not init.called, "a thread that is left over must not start another Ray"
"""


@pytest.mark.full
def test_calls_of_one_request_are_independent_and_groups_spread_over_replicas():
    output = succeeds(subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=200))
    (seen,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert seen == {"error": "KeyError('broken')", "still running": True, "same replica": True, "replicas": 2}
