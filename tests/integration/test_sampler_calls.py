"""Calls that share a request to a real Serve replica still end, fail and are cancelled one by one, and stream."""

import asyncio
import json
import subprocess
import sys

import pytest

from agl_ray.training.backends.ray import sampler_calls
from agl_ray.training.backends.ray.sampler_calls import BatchReceiver
from agl_ray.training.sampler.resuming import ResumableStream
from agl_ray.types.calls import Reply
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
    def ask(order, replica=0):
        return asyncio.ensure_future(lanes.generate((order, None, None), replica))

    hangs, fails, quick, last = map(ask, ["hang", "fail", "quick", "await the cancel"])
    await asyncio.wait([fails, quick])
    seen = {"error": str(fails.exception()), "still running": not (hangs.done() or last.done())}
    hangs.cancel()
    seen["same replica"] = await last == await quick
    seen["replicas"] = len(set(await asyncio.gather(*(ask("quick", replica) for replica in range(2)))))
    print(json.dumps(seen))

with ray_session():
    serve.start(proxy_location="Disabled")
    asyncio.run(asyncio.wait_for(main(CallBatcher(serve.run(Scripted.bind(), route_prefix=None), 2)), 60))

with mock.patch("ray.init") as init, ThreadPoolExecutor() as threads:
    threads.submit(ray.put, 1).exception()
    assert not init.called, "a thread that is left over must not start another Ray"
"""


@pytest.mark.full
def test_calls_of_one_request_are_independent_and_each_replica_is_reached():
    output = succeeds(subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=200))
    (seen,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert seen == {"error": "KeyError('broken')", "still running": True, "same replica": True, "replicas": 2}


STREAMING = """
import asyncio, json, os, sys
from pathlib import Path
from types import SimpleNamespace
import ray
from ray import serve
from agl_ray.training.backends.ray.sampler import Sampler
from agl_ray.training.backends.ray.sampler_calls import BatchForwarder, BatchReceiver, ReplicaRouter
from agl_ray.training.backends.ray.session import ray_session
from agl_ray.types.calls import Reply, Weights

folder = Path(sys.argv[1])

async def until(path):
    while not path.exists():
        await asyncio.sleep(0.01)

class Scripted(BatchReceiver):
    async def generate(self, order, files, at_least, on_tokens):
        def say(*ids):
            tops = [[(each, -1.0)] for each in ids]
            on_tokens(Reply(list(ids), [-1.0] * len(ids), "length", tops, [version] * len(ids)))

        version = 4 if (files / "died").exists() else 3

        if order == "plain":
            return on_tokens, 0
        if order == "hang":
            try:
                say(1)
                await asyncio.sleep(600)
            finally:
                (files / "stopped").touch()
        if (files / "died").exists():
            say(1, 2 if order == "same" else 9, 3)
            return None, 4
        say(1, 2)
        await until(files.with_name("same") / "heard")
        await until(files.with_name("other") / "heard")
        for each in ("same", "other"):
            (files.with_name(each) / "died").touch()
        os._exit(1)

    async def check_health(self):
        pass

class Forwarding(BatchForwarder):
    def __init__(self):
        super().__init__(ray.remote(num_cpus=0)(Scripted).remote())

    async def check_health(self):
        await self._host.check_health.remote()

async def main(name):
    sampler, heard = Sampler(SimpleNamespace(tag="test", launch=name), 1), {}

    def ask(order, case, listens=True):
        (files := folder / name / case).mkdir(parents=True)

        def listen(run):
            heard.setdefault(case, []).append(run)
            (files / "heard").touch()
            if case == "raises":
                raise KeyError("listener")

        return asyncio.ensure_future(sampler.generate(order, files, Weights(3, None), 0, listen if listens else None))

    plain, cancelled, raises = ask("plain", "plain", False), ask("hang", "cancelled"), ask("hang", "raises")
    await until(folder / name / "cancelled/heard")
    cancelled.cancel()
    for case in ("cancelled", "raises"):
        await until(folder / name / case / "stopped")
    seen = {"plain": await plain, "listener": repr(raises.exception())}
    (reply, version), other = await asyncio.gather(ask("same", "same"), ask("other", "other"), return_exceptions=True)
    seen |= {"whole": reply == Reply.join(heard["same"]), "version": version, "other": "other tokens" in str(other)}
    print(json.dumps(seen | {"heard": {case: [run.ids for run in runs] for case, runs in heard.items()}}))
    sampler.close()

with ray_session():
    serve.start(proxy_location="Disabled")
    for kind in (Scripted, Forwarding):
        deployment = serve.deployment(
            ray_actor_options={"num_cpus": 0},
            request_router_config={"request_router_class": ReplicaRouter},
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
        )
        name = kind.__name__
        serve.run(deployment(kind).bind(), name=f"test-{name}", route_prefix=None)
        asyncio.run(asyncio.wait_for(main(name), 200))
"""


@pytest.mark.full
def test_streams_arrive_early_stop_when_left_and_survive_a_replica_also_through_a_forwarder(tmp_path):
    command = [sys.executable, "-c", STREAMING, str(tmp_path)]
    output = succeeds(subprocess.run(command, capture_output=True, text=True, timeout=600))
    heard = {"cancelled": [[1]], "raises": [[1]], "same": [[1, 2], [3]], "other": [[1, 2]]}
    expected = {"plain": [None, 0], "listener": "KeyError('listener')", "whole": True, "version": 3, "other": True}
    assert [json.loads(line) for line in output.splitlines() if line.startswith("{")] == 2 * [
        expected | {"heard": heard}
    ]


class Counting(BatchReceiver):
    async def generate(self, count, sampling, at_least, on_tokens=None):
        for token in range(count):
            await asyncio.sleep(0)
            if on_tokens:
                on_tokens(Reply([token], [-1.0], "length"))
        return Reply(list(range(count)), [-1.0] * count, "length"), 0


@pytest.mark.anyio
async def test_the_tokens_of_a_request_share_few_messages_and_unstreamed_calls_send_none(monkeypatch):
    monkeypatch.setattr(sampler_calls, "_MIN_PAUSE_S", 3600)
    requests = dict.fromkeys("abc", (200, None, None))
    messages = [message async for message in Counting().generate_many(requests, {"a", "b"})]
    assert [(set(runs), set(ended)) for runs, ended in messages] == [({"a", "b"}, set()), ({"a", "b"}, set("abc"))]
    assert Reply.join([runs["a"] for runs, _ in messages]) == messages[-1][1]["a"][0]
    assert [runs async for runs, _ in Counting().generate_many(requests, set())] == [{}]


def test_a_resumed_stream_keeps_its_first_logprobs_and_refuses_a_shorter_reply():
    heard = []
    stream = ResumableStream(heard.append)
    stream.add(Reply([1, 2, 3], [-1.0] * 3, "length"))
    stream.start_again()
    stream.add(Reply([1], [-2.0], "length"))
    with pytest.raises(RuntimeError, match="other tokens"):
        stream.reply()
    stream.start_again()
    stream.add(Reply([1, 2], [-3.0] * 2, "length"))
    stream.add(Reply([3, 4], [-3.0] * 2, "stop"))
    assert stream.reply() == Reply.join(heard) == Reply([1, 2, 3, 4], [-1.0, -1.0, -1.0, -3.0], "stop")
