"""The real Tinker SDK, through our engine and learner, against a loopback server that trains the tiny model."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from agl_ray.training.backends.tinker import learner as tinker_learner
from agl_ray.training.backends.tinker.engine import TinkerEngine
from agl_ray.training.backends.tinker.learner import TinkerLearner, TinkerSettings, connect, disconnect
from agl_ray.training.sampler import Replica
from agl_ray.types import InputError, RunError
from agl_ray.types.calls import Call, Sampling, Weights
from agl_ray.types.training import Credit, Trajectory
from tests.support.batches import mixed_batch
from tests.support.models import VOCABULARY, plain_logprobs, plain_model
from tests.support.tinker_server import tinker_server

# The SDK warns with FutureWarning of calls that it is about to remove.
pytestmark = [pytest.mark.filterwarnings("error::FutureWarning"), pytest.mark.slow]
SETTINGS = TinkerSettings("any/model", 4, 1e-3, "importance_sampling", 0.0, 0, None)
EXACT = 1e-3
sampling = partial(Sampling, max_tokens=6, temperature=1.0, seed=0, stop_ids=())


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).astype(np.int32)


def generate(engine, *samplings):
    async def together():
        return await asyncio.gather(*(engine.generate(ids(7), each) for each in samplings))

    return asyncio.run(together())


def call_of(model, prompt, output):
    return Call(prompt, output, plain_logprobs(model, prompt, output), 1.0, 0, "stop")


def batch_of(rollouts):
    """From {rollout id: (calls, advantage)}."""
    trajectories = {name: Trajectory(name, calls) for name, (calls, _) in rollouts.items()}
    return trajectories, {name: Credit(advantage, 0.5) for name, (_, advantage) in rollouts.items()}


def scores(server, path):
    return plain_logprobs(server.model(path), ids(5), ids(20, seed=1))


@pytest.fixture(scope="module")
def running(tiny):
    with tinker_server(tiny()) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch, tmp_path):
    """Hides the developer's own keys, and makes this server the only one that the SDK can choose."""
    for name in [name for name in os.environ if name.startswith(("TINKER_", "CLOUDFLARE_ACCESS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TINKER_TELEMETRY", "1")
    monkeypatch.setattr("tinker.lib.base_url.DEFAULT_BASE_URL", running.url)
    running.key = None
    for each in (running.requests, running.batches, running.statuses, running.failing, running.withheld):
        each.clear()
    yield running
    assert not [route for route, _, _ in running.requests if "telemetry" in route]


@pytest.fixture
def service(server):
    service = connect(server.url)
    yield service
    disconnect(service, "success")  # telemetry would be flushed here


@pytest.fixture
def engine(service):
    return TinkerEngine(service, SETTINGS.model_name)


@pytest.fixture(scope="module")
def model(tiny):
    return plain_model(tiny())


@pytest.fixture(scope="module")
def batch(model):
    good, bad = call_of(model, ids(7), ids(5, seed=1)), call_of(model, ids(7), ids(6, seed=2))
    return batch_of({"good": ([good], 1.0), "bad": ([bad], -1.0)})


def test_sampled_logprobs_are_those_of_plain_transformers(engine, model):
    temperatures = (1.0, 0.6, 0.0)
    replies = generate(engine, *(sampling(temperature=each) for each in temperatures))
    for temperature, reply in zip(temperatures, replies, strict=True):
        assert (len(reply.ids), reply.finish_reason) == (6, "length")
        expected = plain_logprobs(model, ids(7), reply.ids, temperature or 1)
        np.testing.assert_allclose(reply.logprobs, expected, atol=EXACT)


def test_a_stream_is_one_run_and_top_logprobs_that_the_service_lacks_are_an_error(engine):
    runs = []
    assert [asyncio.run(engine.generate(ids(7), sampling(), runs.append))] == runs
    with pytest.raises(NotImplementedError, match="top logprobs"):
        generate(engine, Sampling(6, 1.0, 0, (), top_logprobs=3))


def test_top_logprobs_are_asked_for_and_lose_the_services_padding(engine, monkeypatch):
    from tinker.types import SampledSequence
    from tinker.types.topk_logprobs import TopkLogprobs

    top = TopkLogprobs(np.int32([[4, 5, 0], [7, 6, 8]]), np.float32([[-1, -2, -99999], [-2, -1, -np.inf]]))
    sequence = SampledSequence(
        sequence_id="one",
        stop_reason="length",
        tokens_np=np.int32([5, 6]),
        logprobs_np=np.float32([-2, -1]),
        topk_logprobs_np=top,
    )
    monkeypatch.setattr(
        engine._client, "sample", sample := mock.AsyncMock(return_value=mock.Mock(sequences=[sequence]))
    )
    (reply,) = generate(engine, Sampling(2, 1.0, 0, (), top_logprobs=3))
    assert sample.call_args.kwargs == {"topk_sample_logprobs": 3}
    assert reply.top_logprobs == [[(4, -1), (5, -2)], [(6, -1), (7, -2)]]


def test_the_seed_decides_the_reply(engine):
    seeds = (0, 1, 2**56 - 5, -7, 2**70 + 9, 0)
    *others, again = (tuple(reply.ids) for reply in generate(engine, *(sampling(seed=seed) for seed in seeds)))
    assert len(set(others)) == len(others)
    assert again == others[0]


def test_a_reply_keeps_its_end_token(engine, server):
    (whole,) = generate(engine, sampling())
    stopping = sampling(stop_ids=(whole.ids[3],))
    (reply,) = generate(engine, stopping)
    assert (reply.ids, len(reply.logprobs), reply.finish_reason) == (whole.ids[:4], 4, "stop")
    assert not engine.notices

    server.withheld.add("end token")
    generate(engine, stopping, stopping)
    assert ["end token" in notice for notice in engine.notices] == [True]


@pytest.mark.parametrize(("withheld", "message"), [("tokens", "no token ids"), ("logprobs", "0 logprobs for 6")])
def test_a_reply_that_cannot_be_trained_on_is_an_error(engine, server, withheld, message):
    server.withheld.add(withheld)
    with pytest.raises(RuntimeError, match=message):
        generate(engine, sampling())


@pytest.mark.anyio
async def test_a_cancelled_request_is_cancelled_on_the_server(service, server):
    engine = await asyncio.to_thread(TinkerEngine, service, SETTINGS.model_name)
    request = asyncio.create_task(engine.generate(ids(7), sampling(max_tokens=500)))
    async with asyncio.timeout(20):
        while not (server.sampling and server.bodies("retrieve_future")):
            await asyncio.sleep(0.005)
        request.cancel()
        while server.sampling or not server.bodies("cancel_future"):
            await asyncio.sleep(0.005)
    assert len((await engine.generate(ids(7), sampling())).ids) == 6


@pytest.mark.anyio
async def test_an_update_favours_rewarded_replies_and_the_sampler_follows(service, server):
    engine = await asyncio.to_thread(TinkerEngine, service, SETTINGS.model_name)
    learner = await asyncio.to_thread(TinkerLearner, service, SETTINGS, None)
    replica, weights, prompt = Replica(engine, base_folder=""), Weights(0, None), ids(7)
    for step in (1, 2):
        answers = await asyncio.gather(*(replica.generate(prompt, sampling(seed=seed), weights) for seed in (1, 2)))
        assert {version for _, version in answers} == {step - 1}
        good, bad = (
            Call(prompt, np.array(reply.ids, np.int32), np.array(reply.logprobs, np.float32), 1.0, version, "length")
            for reply, version in answers
        )
        rollouts = batch_of({"good": ([good], 1.0), "bad": ([bad], -1.0)})
        metrics = await asyncio.to_thread(learner.step, *rollouts)
        assert metrics["train/updated"] == 1
        assert metrics["policy/logprob_gap"] < EXACT

        await replica.sleep()
        weights = Weights(step, await asyncio.to_thread(learner.export, "the same name"))
        trained = server.model(weights.path)
        assert plain_logprobs(trained, prompt, good.output_ids).sum() > good.logprobs.sum() + 0.5
        assert plain_logprobs(trained, prompt, bad.output_ids).sum() < bad.logprobs.sum() - 0.5

    assert (await asyncio.to_thread(learner.step, *rollouts))["policy/logprob_gap"] > 0.05  # stale replies show
    adam = {"learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0, "grad_clip_norm": 0}
    assert [body["adam_params"] for body in server.bodies("optim_step")] == [adam] * 3
    assert not learner.notices


@pytest.mark.parametrize("loss_fn", ["importance_sampling", "ppo"])
def test_the_loss_is_that_of_each_call_taken_alone(service, server, tiny, model, loss_fn):
    trajectories, credits = mixed_batch(tiny())
    learner = TinkerLearner(service, replace(SETTINGS, loss_fn=loss_fn), None)
    metrics = learner.step(trajectories, credits)

    loss, gaps, flat = 0, [], 0
    for name, credit in credits.items():
        for call in trajectories[name].calls if credit.advantage else []:
            gap = plain_logprobs(model, call.prompt_ids, call.output_ids) - call.logprobs
            gains = np.exp(gap) * credit.advantage
            if loss_fn == "ppo":
                gains = np.minimum(gains, np.exp(gap).clip(0.8, 1.2) * credit.advantage)
            loss -= credit.weight * gains.sum()
            gaps += list(abs(gap))
            flat += len(call.prompt_ids) + len(call.output_ids) - 1
    ((_, data),) = server.batches
    assert len(data) == 7  # of ten calls, three are one conversation and one has no advantage
    assert metrics == {
        "train/loss": pytest.approx(loss, abs=1e-4),
        "policy/logprob_gap": pytest.approx(np.mean(gaps), abs=1e-4),
        "train/updated": 1,
        "tokens/flat": flat,
        "tokens/skipped": 15 + 7 - 1,
        "tokens/computed": sum(len(datum.tokens) for datum in data),
    }
    assert ["temperature" in notice for notice in learner.notices] == [True]


def test_turns_are_merged_with_advantages_on_sampled_tokens_only(service, server, model):
    tokens = ids(12)
    turns = [call_of(model, tokens[:3], tokens[3:5]), call_of(model, tokens[:9], tokens[9:])]
    metrics = TinkerLearner(service, SETTINGS, None).step(*batch_of({"rollout": (turns, 3.0)}))
    ((_, (datum,)),) = server.batches
    assert (datum.tokens.tolist(), datum.target_tokens.tolist()) == (tokens[:-1].tolist(), tokens[1:].tolist())
    assert datum.advantages.tolist() == [0, 0, 1.5, 1.5, 0, 0, 0, 0, 1.5, 1.5, 1.5]
    assert (metrics["tokens/flat"], metrics["tokens/computed"]) == (4 + 11, 11)
    assert metrics["policy/logprob_gap"] < EXACT


def test_calls_that_disagree_on_a_target_are_not_merged(service, server, model):
    tokens = ids(9)
    first = call_of(model, tokens[:3], tokens[3:5])
    without_end_token = call_of(model, np.delete(tokens[:7], 4), tokens[7:])
    rollouts = {"repeated": ([first, first], 1.0), "edited": ([first, without_end_token], 1.0)}
    metrics = TinkerLearner(service, SETTINGS, None).step(*batch_of(rollouts))
    assert len(server.batches[0][1]) == 4
    assert metrics["train/loss"] == pytest.approx(-0.5 * 8, abs=EXACT)


def test_a_batch_that_the_sdk_splits_is_one_update(service, server, model):
    call = call_of(model, ids(2), ids(1))
    metrics = TinkerLearner(service, SETTINGS, None).step(*batch_of({str(n): ([call], 1.0) for n in range(1030)}))
    assert (len(server.batches), len(server.bodies("optim_step"))) == (2, 1)
    assert metrics["train/loss"] == pytest.approx(-0.5 * 1030, rel=EXACT)


def test_nothing_is_sent_when_no_rollout_has_an_advantage(service, server, model):
    learner = TinkerLearner(service, SETTINGS, None)
    metrics = learner.step(*batch_of({"average": ([call_of(model, ids(7), ids(4))], 0.0)}))
    assert metrics == {"tokens/flat": 0, "tokens/skipped": 10, "tokens/computed": 0, "train/updated": 0}
    assert learner.step({}, {})["train/updated"] == 0
    assert not server.batches and not server.bodies("optim_step")


def test_the_kl_term_is_added_to_every_rollouts_advantage(service, server, model):
    drifts = np.array([0.5, -0.25, 0.0], np.float32), np.array([1.0, 0.25], np.float32)
    calls = [call_of(model, ids(4), ids(len(drift), seed=len(drift))) for drift in drifts]
    first, second = (replace(call, logprobs=call.logprobs + drift) for call, drift in zip(calls, drifts, strict=True))
    learner = TinkerLearner(service, replace(SETTINGS, kl_penalty_coef=0.1), None)
    for _ in range(2):  # the reference stays the base model
        metrics = learner.step(*batch_of({"a": ([first], 2.0), "b": ([second], 0.0)}))
        assert (metrics["policy/kl"], metrics["tokens/skipped"]) == (pytest.approx(0.3, abs=1e-4), 0)
        for datum, advantage, drift in zip(server.batches[-1][1], (2.0, 0.0), drifts, strict=True):
            expected = [0, 0, 0, *(0.5 * (advantage + 0.1 * (0.3 - drift)))]
            np.testing.assert_allclose(datum.advantages, expected, atol=1e-5)


def test_a_resumed_learner_continues_exactly(service, server, batch, tmp_path):
    earlier = connect(server.url)
    learner = TinkerLearner(earlier, SETTINGS, None)
    learner.step(*batch)
    learner.save(tmp_path / "checkpoint")
    learner.save(tmp_path / "checkpoint")
    saved = scores(server, learner.export("saved"))
    metrics, expected = learner.step(*batch), scores(server, learner.export("next"))
    disconnect(earlier, "interrupted")
    paths = json.loads((tmp_path / "checkpoint/tinker.json").read_text())
    assert paths.keys() == {"state_path", "sampler_path"}
    np.testing.assert_array_equal(scores(server, paths["sampler_path"]), saved)
    assert ["ttl_seconds" in body for body in server.bodies("save_weights_for_sampler")] == [False, False, True, True]

    resumed = TinkerLearner(service, replace(SETTINGS, load_checkpoint_path="tinker://unused"), tmp_path / "checkpoint")
    assert resumed.step(*batch) == metrics
    np.testing.assert_array_equal(scores(server, resumed.export("next")), expected)

    with pytest.raises(InputError, match="it is 8, but the checkpoint has rank 4"):
        TinkerLearner(service, replace(SETTINGS, lora_rank=8, load_checkpoint_path=paths["state_path"]), None)
    warm = TinkerLearner(service, replace(SETTINGS, load_checkpoint_path=paths["state_path"]), None)
    assert warm.step(*batch) == metrics  # the same weights, but a new optimiser
    assert abs(scores(server, warm.export("next")) - expected).max() > 0.01

    with pytest.raises(InputError, match="is of any/model"):
        TinkerLearner(service, replace(SETTINGS, model_name="other/model"), tmp_path / "checkpoint")


def test_a_start_that_cannot_work_is_an_input_error(service, server, tmp_path):
    with pytest.raises(InputError, match="not a Tinker checkpoint"):
        TinkerLearner(service, SETTINGS, tmp_path)
    for path in ("tinker://gone/weights/final", "runs/hello"):
        with pytest.raises(InputError, match=f"{path}.*load_checkpoint_path"):
            TinkerLearner(service, replace(SETTINGS, load_checkpoint_path=path), None)
    server.statuses.update(create_model=400, create_sampling_session=400)
    with pytest.raises(InputError, match=r"any/model.*model_name"):
        TinkerLearner(service, SETTINGS, None)
    with pytest.raises(InputError, match=r"any/model.*model_name"):
        TinkerEngine(service, SETTINGS.model_name)


def test_failures_during_training_are_run_errors(service, server, engine, model, batch, tmp_path):
    learner = TinkerLearner(service, SETTINGS, None)
    for route, action in {
        "forward_backward": lambda: learner.step(*batch),
        "optim_step": lambda: learner.step(*batch),
        "save_weights": lambda: learner.save(tmp_path),
        "save_weights_for_sampler": lambda: learner.export("name"),
        "asample": lambda: generate(engine, sampling()),
    }.items():
        server.failing = {route}
        with pytest.raises(RunError, match="asked for this failure"):
            action()
    assert not (tmp_path / "tinker.json").exists()
    with pytest.raises(RunError, match="tinker://gone"):
        asyncio.run(engine.load("tinker://gone"))
    with pytest.raises(RunError, match="not finite"):
        learner.step(*batch_of({"rollout": ([call_of(model, ids(3), ids(3))], float("inf"))}))


def test_a_step_that_gets_no_answer_ends_at_its_limit_or_on_disconnecting(service, server, batch, monkeypatch):
    first, second = (TinkerLearner(service, SETTINGS, None) for _ in range(2))
    server.statuses["retrieve_future"] = 429
    with monkeypatch.context() as patch, pytest.raises(RunError, match="no answer within"):
        patch.setattr(tinker_learner, "_REQUEST_S", 0.2)
        first.step(*batch)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(second.step, *batch)
        while len(server.batches) < 2 and not waiting.done():
            time.sleep(0.01)
        disconnect(service, "interrupted")
        assert isinstance(waiting.exception(timeout=20), RunError)


def test_the_key_sent_is_the_sdks_own_or_else_a_placeholder(server, monkeypatch, tmp_path):
    def keys_sent(base_url):
        server.requests.clear()
        disconnect(connect(base_url), "success")
        assert server.requests[0][:2] == ("healthz", None)
        return {key for _, key, _ in server.requests[1:]}

    assert keys_sent(server.url) == {"tml-dummy"}
    (tmp_path / ".tinker").mkdir()
    stored = {"default": "a", "keys": {"a": {"type": "manual", "name": "a", "key": "tml-stored"}}}
    (tmp_path / ".tinker/credentials.json").write_text(json.dumps(stored))
    assert keys_sent(None) == {"tml-stored"}
    monkeypatch.setenv("TINKER_API_KEY", "tml-given")
    assert keys_sent(server.url) == {"tml-given"}


@pytest.mark.parametrize(
    ("key", "message"),
    [("sk-secret", "malformed"), ("tml-secret\n", "malformed"), ("tml-secret", "refused the key"), ("", "wants a key")],
)
def test_a_bad_key_is_an_input_error_that_does_not_show_it(server, monkeypatch, key, message):
    server.key = "tml-right"
    monkeypatch.setenv("TINKER_API_KEY", key)
    with pytest.raises(InputError, match=message) as raised:
        connect(server.url)
    assert "Set TINKER_API_KEY" in str(raised.value) and "secret" not in str(raised.value)


def test_tinkers_own_service_needs_a_key(server):
    with pytest.raises(InputError, match="no usable Tinker key"):
        connect(None)
    assert not server.requests


def test_a_server_that_cannot_be_used_is_an_input_error(server, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for url in (f"http://{address}", address):
            with pytest.raises(InputError, match=f"{url} cannot be reached"):
                connect(url)
    with pytest.raises(InputError, match=r"404.*base_url"):
        connect(f"{server.url}/elsewhere")

    monkeypatch.setattr(tinker_learner, "_SESSION_S", 0.3)
    server.statuses["client/config"] = 503
    with pytest.raises(InputError, match="no session within"):
        connect(server.url)
    server.statuses["client/config"], seen = 404, len(server.requests)  # ends the SDK's retries
    while len(server.requests) == seen:
        time.sleep(0.01)


def test_the_sdk_is_needed_only_to_connect():
    program = """
import sys
from agl_ray.training.backends.tinker.learner import connect
assert not {"tinker", "torch", "ray"} & set(sys.modules)
sys.modules["tinker"] = None
connect(None)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "InputError" in result.stderr and "Install agl-ray[tinker]" in result.stderr
