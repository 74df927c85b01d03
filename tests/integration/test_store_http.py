"""The store over HTTP: the client, REST, OTLP, and `agl store`."""

import asyncio
import gzip
import json
import multiprocessing
import pickle
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import agl_ray as agl
from agl_ray.store import client_server as client_module, wire
from agl_ray.types.calls import Weights
from tests.support import runs
from tests.unit.test_store import ids_of, record_of

pytestmark = pytest.mark.anyio


@pytest.fixture
async def server(store):
    server = agl.LightningStoreServer(store, port=0)
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
def client(server):
    return agl.LightningStoreClient(server.endpoint)


def http(server, path, body=None, **headers):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    url = server.endpoint + (path if path.startswith("/v1") else wire.PREFIX + path)
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, {k.replace("_", "-"): v for k, v in headers.items()})
        ) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["detail"]


async def test_calls_groups_and_steps_cross_http_unchanged(client, store):
    await client.open_batch("r", 1, "train", [{"text": "é\ud800"}], 1, agl.RolloutConfig(), 0)
    await client.publish_weights("r", Weights(3, "path"))
    rollout = await client.dequeue_rollout()
    assert rollout.input == {"text": "é\ud800"}
    assert (await client.begin_call("r", *ids_of(rollout))).weights == Weights(3, "path")
    await client.add_call(*ids_of(rollout), record_of(1, [1, 2], [3, 4]))
    await client.finish_attempt(*ids_of(rollout), "succeeded", last_spans=[agl.emit_reward(2, propagate=False)])
    assert await client.get_groups("r", 1, "train") == await store.get_groups("r", 1, "train")
    (call,) = (await client.get_trajectories([rollout.rollout_id]))[rollout.rollout_id].calls
    assert (call.output_ids.tolist(), call.output_ids.dtype, call.logprobs.tolist()) == ([3, 4], "int32", [-3, -4])
    await client.commit_step("r", 1, {"count": 3, "mean": 0.5}, {rollout.rollout_id: [1.0]})
    assert json.dumps(await client.get_steps("r")) == '[{"step": 1, "count": 3, "mean": 0.5}]'
    assert (await client.get_steps("other"), await client.get_groups("other", 1, "train")) == ([], [])


async def test_none_clears_a_field_and_leaving_it_out_does_not(client):
    rollout = await client.enqueue_rollout("task", mode="val", metadata={"a": 1})
    assert (await client.update_rollout(rollout.rollout_id, metadata=None)).mode == "val"
    assert (await client.update_rollout(rollout.rollout_id, mode=None)).mode is None


def enqueue_from(store, task):
    asyncio.run(store.enqueue_rollout(task))


async def test_a_client_and_a_server_work_from_threads_forks_and_pickles(server, client):
    await client.statistics()
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                enqueue_from,
                [client, pickle.loads(pickle.dumps(client)), pickle.loads(pickle.dumps(server))] * 4,
                range(12),
            )
        )
    for task, each in enumerate((client, server), 12):
        child = multiprocessing.get_context("fork").Process(target=enqueue_from, args=(each, task))
        child.start()
        child.join()
    assert sorted(rollout.input for rollout in await client.query_rollouts()) == list(range(14))


async def test_a_request_whose_answer_is_lost_takes_effect_once(client, monkeypatch):
    real, lost = client_module._Sender._post, []

    def post(courier, body):
        answer = real(courier, body)
        if not lost:
            lost.append(answer)
            raise ConnectionResetError("injected")
        return answer

    monkeypatch.setattr(client_module._Sender, "_post", post)
    rollout = await client.enqueue_rollout("task")
    assert [each.rollout_id for each in await client.query_rollouts()] == [rollout.rollout_id]


async def test_one_bad_request_does_not_spoil_those_sent_with_it(client):
    deep = []
    for _ in range(200):
        deep = [deep]
    requests = [
        client.enqueue_rollout(1),
        client.start_attempt("none"),
        client.enqueue_rollout(deep),
        client.enqueue_rollout(2, "bogus"),
        client.enqueue_rollout(3),
    ]
    first, unknown, nested, mode, last = await asyncio.gather(*requests, return_exceptions=True)
    assert (first.input, last.input) == (1, 3)
    assert [(isinstance(each, ValueError), str(each).partition(":")[0]) for each in (unknown, nested, mode)] == [
        (True, "rollout_id"),
        (True, "body"),
        (True, "mode"),
    ]


async def test_a_client_that_gives_up_says_where_it_looked():
    url = f"http://127.0.0.1:{runs.free_port()}"
    with pytest.raises(ConnectionError, match=f"{url} does not answer"):
        await agl.LightningStoreClient(url, retry_delays=[0.01]).statistics()
    with pytest.raises(agl.InputError, match="not the URL of a store"):
        agl.LightningStoreClient("localhost:4747")


async def test_a_rollouts_life_over_rest(server):
    status, (rollout,) = http(
        server, "/queues/rollouts/enqueue", {"rollouts": [{"input": "task"}]}, Idempotency_Key="k"
    )
    assert http(server, "/queues/rollouts/enqueue", {"rollouts": [{"input": "task"}]}, Idempotency_Key="k") == (
        status,
        [rollout],
    )
    _, (taken,) = http(server, "/queues/rollouts/dequeue", {"worker_id": "w"})
    ids = {"rollout_id": rollout["rollout_id"], "attempt_id": taken["attempt"]["attempt_id"]}
    assert http(server, "/spans/next", ids) == (200, {"sequence_id": 1})
    assert http(server, "/spans", agl.Span.from_attributes(attributes={}, **ids).model_dump())[0] == 201
    assert http(server, "/rollouts/{rollout_id}/attempts/latest".format(**ids), {"status": "succeeded"})[0] == 200
    assert http(server, "/rollouts?status_in=failed&status_in=succeeded&limit=5")[1]["total"] == 1
    assert http(server, "/spans?rollout_id={rollout_id}".format(**ids))[1]["total"] == 1
    assert http(server, "/waits/rollouts", {"rollout_ids": [ids["rollout_id"]]})[1][0]["status"] == "succeeded"


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/rollouts/none", None, 404, "rollout_id"),
        ("/rollouts/none/attempts", None, 404, "rollout_id"),
        ("/waits/rollouts", {"rollout_ids": ["none"]}, 404, "rollout_id"),
        ("/workers/none", None, 404, "worker_id"),
        ("/rollouts/ID/attempts/none", {"status": "failed"}, 404, "attempt_id"),
        ("/rollouts/ID", {"status": "failed", "mode": "val"}, 400, "status"),
        ("/rollouts/ID", {"mode": "val", "config": {"max_attempts": 0}}, 400, "config.max_attempts"),
        ("/rollouts/ID", {"stauts": "queuing"}, 400, "stauts"),
        ("/rollouts", {}, 400, "input"),
        ("/rollouts", {"input": 1, "config": {"timeout": 5}}, 400, "config.timeout"),
        ("/rollouts", b"{", 400, "body"),
        ("/rollouts", b"[" * 100_000, 400, "body"),
        ("/rollouts", b'{"input": NaN}', 400, "input"),
        ("/rollouts?sort_by=1;drop", None, 400, "sort_by"),
        ("/rollouts?limit=" + "9" * 30, None, 400, "limit"),
        ("/queues/rollouts/enqueue", {"rollouts": [{"input": 1}, {"input": 2, "mode": "x"}]}, 400, "rollouts.1.mode"),
        ("/spans", {"name": "x"}, 400, "span.rollout_id"),
        ("/v1/traces", b"x", 415, "Content-Type"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_names_its_field_and_changes_nothing(server, store, path, body, status, named):
    rollout = await store.start_rollout("task")
    await store.update_attempt(*ids_of(rollout), status="succeeded")
    before = await store.query_rollouts()
    answer = http(server, path.replace("ID", rollout.rollout_id), body)
    assert (answer[0], answer[1][: len(named)]) == (status, named)
    assert await store.query_rollouts() == before


async def test_large_bodies_and_foreign_pages_are_refused(server, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 2**10)
    assert http(server, "/rollouts", {"input": "x" * 2**11})[0] == 413
    packed = {"Content_Type": "application/x-protobuf", "Content_Encoding": "gzip"}
    assert http(server, "/v1/traces", gzip.compress(bytes(2**16)), **packed)[0] == 413
    assert http(server, "/rollouts", {"input": 1}, Origin="http://page.test")[0] == 403


async def test_a_stock_exporter_sends_spans_and_a_reward(server, store):
    rollout = await store.start_rollout("task")
    place = dict(zip(("agentlightning.rollout_id", "agentlightning.attempt_id"), ids_of(rollout), strict=True))
    provider = TracerProvider(resource=Resource(place))
    provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(server.otlp_traces_endpoint(), compression=Compression.Gzip))
    )
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("outer", attributes={"list": [1, 2], "flag": False}) as outer:
        outer.add_event("event", {"n": 1})
        tracer.start_span("reward", attributes={"agentlightning.reward.0.value": 0.5}).end()
        tracer.start_span("lost", attributes={"agentlightning.attempt_id": "none"}).end()
    provider.shutdown()
    reward, outer = spans = await store.query_spans(rollout.rollout_id)
    assert (agl.find_final_reward(spans), reward.parent_id) == (0.5, outer.span_id)
    assert (outer.attributes, outer.events[0].attributes, outer.resource.attributes) == (
        {"list": [1, 2], "flag": False},
        {"n": 1},
        place,
    )


async def test_agl_store_loses_nothing_to_a_kill_and_its_client_carries_on(tmp_path):
    port = runs.free_port()
    command = [*runs.AGL, "store", "--port", port, "--db", tmp_path / "new/store.db"]
    client = agl.LightningStoreClient(f"http://127.0.0.1:{port}")
    early = asyncio.ensure_future(asyncio.gather(*map(client.enqueue_rollout, range(50))))  # before there is a store
    with runs.started(command, tmp_path / "log") as process:
        acknowledged = await early
        refused = runs.agl(*command[3:])
        process.kill()
    assert (refused.returncode, f"Port {port} is in use" in refused.stderr) == (2, True)
    assert str(tmp_path / "new/store.db") in (tmp_path / "log").read_text()
    with runs.started(command, tmp_path / "log"):
        assert await client.query_rollouts() == acknowledged


def test_what_is_left_out_says_so():
    from agl_ray.store.mongo import MongoLightningStore
    from agl_ray.tracer.weave import WeaveTracer

    for missing, instead in ((MongoLightningStore, "SQLite"), (WeaveTracer, "OtelTracer")):
        with pytest.raises(NotImplementedError, match=instead):
            missing()
