"""One contract for both engines, then what is particular to the torch engine. With a GPU these run there."""

import asyncio
import importlib.util
import json
import socket
from collections import Counter
from dataclasses import replace
from unittest import mock

import jsonschema
import numpy as np
import pytest
import torch
from peft import PeftModel

from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.grammar import json_rule
from agl_ray.training.sampler import EngineSettings, Replica, start_engine
from agl_ray.types.calls import Channel, Reply, Sampling, Shaping, Weights
from tests.support.bare import bare_learner
from tests.support.batches import mixed_batch, step
from tests.support.models import END, VOCABULARY, plain_distributions, plain_logprobs, plain_model, write_tiny_model

pytestmark = pytest.mark.anyio
NO_VLLM = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
EXACT = 2e-3  # vLLM's kernels add up in another order; other weights or another temperature are off by about 1


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).astype(np.int32)


def sampling(max_tokens=8, temperature=1.0, seed=0, stop_ids=()):
    return Sampling(max_tokens, temperature, seed, stop_ids)


def start(folder, kind="torch", precision="fp32"):
    return start_engine(EngineSettings(kind, str(folder), precision, 512, gpu_memory=0.3, shares_gpu=True))


def assert_plain(model, prompt, reply, temperature=1.0):
    np.testing.assert_allclose(reply.logprobs, plain_logprobs(model, prompt, reply.ids, temperature), atol=EXACT)


async def stream_to(engine, learner):
    listener = socket.create_server(("127.0.0.1", 0))
    channel = Channel(*listener.getsockname(), senders=1, receivers=1, timeout_s=60)
    sent = asyncio.to_thread(learner.stream, channel, listener.detach(), as_stored=hasattr(engine, "_llm"))
    assert await asyncio.gather(sent, engine.load(channel, 5)) == [None, None]


def assert_top(reply, distributions, count):
    assert len(reply.top_logprobs) == len(reply.ids)
    for top, row in zip(reply.top_logprobs, np.asarray(distributions), strict=True):
        tokens, logprobs = map(list, zip(*top, strict=True))
        assert len(set(tokens)) == len(tokens) and logprobs == sorted(logprobs, reverse=True)
        np.testing.assert_allclose(logprobs, np.sort(row[np.isfinite(row)])[::-1][:count], atol=EXACT)
        np.testing.assert_allclose(logprobs, row[tokens], atol=EXACT)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=[pytest.mark.vllm, NO_VLLM])])
async def running(request, tiny):
    engine = start(tiny(), request.param)
    yield engine
    engine.close()


@pytest.fixture
async def engine(running, tiny):
    await running.load(str(tiny()))
    return running


@pytest.fixture(scope="module")
def model(tiny):
    return plain_model(tiny())


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("weights"), seed=seed) for seed in (1, 2, 3)]


@pytest.mark.parametrize(
    "shaping",
    [
        Shaping(top_k=3),
        Shaping(top_p=0.3),
        Shaping(min_p=0.4),
        Shaping(repetition_penalty=1.7, top_k=50, top_p=0.9),
        Shaping(frequency_penalty=0.5, presence_penalty=1.0, logit_bias={5: 9.0, 6: 8.0}),
    ],
)
async def test_a_shaped_reply_follows_the_distribution_of_transformers_own_processors(engine, tiny, shaping):
    from transformers.generation import logits_process as theirs

    reply = await engine.generate(ids(9), replace(sampling(temperature=0.7), shaping=shaping))
    steps = [
        theirs.RepetitionPenaltyLogitsProcessor(shaping.repetition_penalty),
        theirs.TemperatureLogitsWarper(0.7),
        theirs.MinPLogitsWarper(shaping.min_p),
        theirs.TopKLogitsWarper(shaping.top_k or VOCABULARY),
        theirs.TopPLogitsWarper(shaping.top_p),
    ]
    for place, token in enumerate(reply.ids):
        seen = torch.tensor([[*ids(9), *reply.ids[:place]]])
        logits = plain_model(tiny())(seen).logits[:, -1].detach()
        for biased, bias in shaping.logit_bias.items():
            logits[0, biased] += bias
        for earlier, count in Counter(reply.ids[:place]).items():
            logits[0, earlier] -= shaping.frequency_penalty * count + shaping.presence_penalty
        expected = theirs.LogitsProcessorList(steps)(seen, logits).log_softmax(-1)[0, token]
        assert reply.logprobs[place] == pytest.approx(float(expected), abs=EXACT)


@pytest.mark.vllm
@NO_VLLM
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs two GPUs, or none")
async def test_vllm_split_in_two_samples_and_reloads_as_one(tiny, model, other_weights):
    engine = start_engine(EngineSettings("vllm", str(tiny()), "fp32", 512, 0.3, shares_gpu=False, tensor_parallel=2))
    try:
        assert_plain(model, ids(40), await engine.generate(ids(40), sampling()))
        with socket.socket() as dead, pytest.raises(RuntimeError, match="broadcast"):
            dead.bind(("127.0.0.1", 0))
            await engine.load(Channel(*dead.getsockname(), senders=1, receivers=2, timeout_s=1))
        await engine.load(str(other_weights[0]))
        assert_plain(plain_model(other_weights[0]), ids(40), await engine.generate(ids(40), sampling()))
    finally:
        engine.close()


@pytest.mark.vllm
@NO_VLLM
@pytest.mark.parametrize("kind", ["llama", "ignored_window"])  # with experts, adapters need Triton
async def test_vllm_serves_an_adapter_unmerged(tiny, tmp_path, kind):
    learner = bare_learner(tiny(kind), {"model.lora_rank": 4, "train.lr": 1e-2})
    settings = EngineSettings("vllm", str(tiny(kind)), "bf16", 512, 0.3, shares_gpu=False, lora_rank=4, adapters=2)
    engine, models = start_engine(settings), [plain_model(tiny(kind))]
    try:
        for version in range(3):
            if version:
                step(learner, *mixed_batch(tiny(kind)))
                learner.export(tmp_path / str(version), as_stored=True)
                await engine.load(str(tmp_path / str(version)), version)
                learner.export(tmp_path / f"for peft {version}")
                models.append(PeftModel.from_pretrained(plain_model(tiny(kind)), tmp_path / f"for peft {version}"))
            reply = await engine.generate(ids(70), sampling(20))
            *older, own = (np.abs(reply.logprobs - plain_logprobs(each, ids(70), reply.ids)).mean() for each in models)
            assert own < 0.1 and all(gap > 5 * own for gap in older), (own, older)
            assert set(reply.versions) == {version}
    finally:
        engine.close()


@pytest.mark.vllm
@NO_VLLM
async def test_vllm_takes_a_stream_of_experts(tiny, tmp_path):
    other, engine = write_tiny_model(tmp_path, "many_experts", seed=1), start(tiny("many_experts"), "vllm", "bf16")
    try:
        await stream_to(engine, bare_learner(other, {"model.precision": "bf16"}))
        reply = await engine.generate(ids(40), sampling(20))
        assert np.abs(reply.logprobs - plain_logprobs(plain_model(other), ids(40), reply.ids)).mean() < 0.1
    finally:
        engine.close()


@pytest.mark.vllm
@NO_VLLM
async def test_vllm_gets_a_servers_batch_limits_and_the_users_arguments(tiny):
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    engine = start_engine(EngineSettings("vllm", str(tiny()), "fp32", 512, 0.3, False, engine_args={"max_num_seqs": 9}))
    limits = engine._llm.vllm_config.scheduler_config
    engine.close()
    tokens, _ = AsyncEngineArgs.get_batch_defaults(1)
    assert limits.max_num_seqs == 9 and limits.max_num_batched_tokens == min(
        tokens[UsageContext.OPENAI_API_SERVER], 9 * 512
    )


class TestContract:
    @pytest.mark.parametrize("temperature", [1.0, 0.5, 1.6])
    async def test_logprobs_are_the_models_after_temperature(self, engine, model, temperature):
        reply = await engine.generate(ids(20), sampling(12, temperature))
        assert (len(reply.ids), reply.finish_reason) == (12, "length")
        assert_plain(model, ids(20), reply, temperature)

    async def test_temperature_zero_takes_the_likeliest_token(self, engine, model):
        reply = await engine.generate(ids(20), sampling(temperature=0))
        assert reply.ids == plain_distributions(model, ids(20), reply.ids).argmax(-1).tolist()
        assert_plain(model, ids(20), reply)

    async def test_tokens_come_from_the_whole_distribution(self, engine, model):
        count = 600
        replies = await asyncio.gather(*(engine.generate(ids(4), sampling(1, seed=seed)) for seed in range(count)))
        drawn = Counter(reply.ids[0] for reply in replies)
        probabilities, tokens = plain_distributions(model, ids(4), [0])[0].detach().exp().sort(descending=True)
        # By fifths of the probability mass: top-p or top-k would empty the last.
        fifths = (probabilities.cumsum(0) * 5).long().clamp(max=4)
        expected = torch.zeros(5).index_add(0, fifths, probabilities) * count
        observed = torch.zeros(5).index_add(0, fifths, torch.tensor([float(drawn[token]) for token in tokens.tolist()]))
        assert ((observed - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001

    async def test_a_grammar_binds_the_reply_and_the_learners_masks_give_its_logprobs(self, engine, model, tiny):
        schema = {"properties": {"pet": {"enum": ["cat", "hen"]}, "n": {"type": "boolean"}}, "required": ["pet", "n"]}
        grammar = f"start: {json_rule(schema | {'type': 'object', 'additionalProperties': False})}"
        bound = [Sampling(60, 0.8, seed, (END,), grammar) for seed in range(6)]
        free, *replies = await asyncio.gather(*(engine.generate(ids(9), each) for each in [sampling(), *bound]))
        assert_plain(model, ids(9), free)
        codec = ChatCodec(tiny())
        for reply in replies:
            assert reply.ids[-1] == END
            jsonschema.validate(json.loads(codec.decode(reply.ids[:-1])), schema)
            allowed = np.unpackbits(codec.grammars.masks(grammar, reply.ids), axis=1, bitorder="little")
            weights = (
                plain_distributions(model, ids(9), reply.ids, 0.8).detach().exp().numpy() * allowed[:, :VOCABULARY]
            )
            expected = np.log(weights[np.arange(len(reply.ids)), reply.ids] / weights.sum(1))
            np.testing.assert_allclose(reply.logprobs, expected, atol=EXACT)
        assert len({tuple(reply.ids) for reply in replies}) > 1

    @pytest.mark.parametrize("temperature", [0, 0.6])
    async def test_top_logprobs_are_the_likeliest_after_temperature(self, engine, model, temperature):
        asked = [replace(sampling(12, temperature), top_logprobs=count) for count in (0, 1, 5, 20)]
        plain, *replies = await asyncio.gather(*(engine.generate(ids(20), each) for each in asked))
        assert plain.top_logprobs == []
        for reply, count in zip(replies, (1, 5, 20), strict=True):
            assert reply.ids == plain.ids
            assert_top(reply, plain_distributions(model, ids(20), reply.ids, temperature or 1).detach(), count)

    async def test_top_logprobs_hold_only_what_the_grammar_allows(self, engine, model, tiny):
        grammar = f"start: {json_rule({'enum': ['cat', 'hen']})}"
        reply = await engine.generate(ids(9), Sampling(30, 0.8, 0, (END,), grammar, top_logprobs=20))
        allowed = np.unpackbits(ChatCodec(tiny()).grammars.masks(grammar, reply.ids), axis=1, bitorder="little")
        free = plain_distributions(model, ids(9), reply.ids, 0.8).detach()
        assert_top(reply, free.masked_fill(torch.tensor(allowed[:, :VOCABULARY] == 0), -torch.inf).log_softmax(-1), 20)
        assert min(map(len, reply.top_logprobs)) < 20

    @pytest.mark.parametrize("top_logprobs", [0, 3])
    async def test_streamed_runs_add_up_to_the_unstreamed_reply(self, engine, top_logprobs):
        free = await engine.generate(ids(9), sampling(60))
        for stop_ids in ((), (free.ids[-1],)):
            runs, asked = [], replace(sampling(60, stop_ids=stop_ids), top_logprobs=top_logprobs)
            whole = await engine.generate(ids(9), asked)
            assert await engine.generate(ids(9), asked, runs.append) == Reply.join(runs) == whole
            assert all(run.ids for run in runs) and all(run.finish_reason == "length" for run in runs[:-1])
            assert len(runs) > 1 or stop_ids

    async def test_a_stream_ends_when_it_is_cancelled_or_its_listener_raises(self, engine, model):
        runs, failing = [], mock.Mock(side_effect=KeyError("listener"))

        def cancel(run):
            runs.append(run)
            cancelled.cancel()

        cancelled = asyncio.create_task(engine.generate(ids(5), sampling(500), cancel))
        failed = asyncio.create_task(engine.generate(ids(6), sampling(500), failing))
        assert_plain(model, ids(8), await engine.generate(ids(8), sampling(40)))
        with pytest.raises(KeyError, match="listener"):
            await failed
        assert cancelled.cancelled() and len(runs) == failing.call_count == 1
        if hasattr(engine, "batch"):
            assert not engine.batch.requests
        else:
            assert not engine._llm.output_processor.has_unfinished_requests()

    async def test_a_stop_id_ends_the_reply_and_is_kept(self, engine):
        free = await engine.generate(ids(9), sampling(10))
        stop = free.ids[4]
        reply = await engine.generate(ids(9), sampling(10, stop_ids=(stop,)))
        assert (reply.ids, reply.finish_reason) == (free.ids[: free.ids.index(stop) + 1], "stop")
        at_the_limit = await engine.generate(ids(9), sampling(len(reply.ids), stop_ids=(stop,)))
        assert at_the_limit.finish_reason == "stop"

    async def test_a_reply_may_fill_the_context(self, engine, model):
        reply = await engine.generate(ids(509), sampling(3))
        assert len(reply.ids) == 3
        assert_plain(model, ids(509), reply)

    async def test_a_reply_depends_on_its_seed_and_not_on_the_batch(self, engine, model):
        prompts = [np.concatenate([ids(40)[: 10 * (n % 5)], ids(1 + n % 7, n // 2)]) for n in range(24)]

        async def late(n):
            await asyncio.sleep(0.02 * (n // 6))
            return await engine.generate(prompts[n], sampling(3 + 5 * (n % 6), seed=n))

        together = await asyncio.gather(*map(late, range(24)))
        for prompt, reply in zip(prompts, together, strict=True):
            assert_plain(model, prompt, reply)
        assert (await late(5)).ids == together[5].ids
        assert (await engine.generate(prompts[5], sampling(28, seed=99))).ids != together[5].ids

    async def test_a_later_turn_is_right_on_top_of_a_cached_one(self, engine, model):
        prompt = ids(70)
        for turn in range(3):
            reply = await engine.generate(prompt, sampling(seed=turn))
            assert_plain(model, prompt, reply)
            prompt = np.concatenate([prompt, reply.ids, ids(30, turn + 1)]).astype(np.int32)

    @pytest.mark.parametrize("sleeps", [False, True])
    async def test_no_cache_outlives_its_weights(self, engine, other_weights, sleeps):
        await engine.generate(ids(200), sampling())
        for folder in other_weights:
            if sleeps:
                await engine.sleep()
            await engine.load(str(folder))
            assert_plain(plain_model(folder), ids(200), await engine.generate(ids(200), sampling()))

    async def test_a_cancelled_request_disturbs_neither_the_others_nor_a_load(self, engine, model, other_weights):
        cancelled = asyncio.create_task(engine.generate(ids(5), sampling(500)))
        kept = asyncio.create_task(engine.generate(ids(8), sampling(40)))
        await engine.generate(ids(3), sampling(2))
        assert cancelled.cancel()
        assert_plain(model, ids(8), await kept)
        await engine.load(str(other_weights[0]))
        assert_plain(plain_model(other_weights[0]), ids(5), await engine.generate(ids(5), sampling()))
        engine.check_health()

    @pytest.mark.parametrize("sleeps", [False, True])
    async def test_weights_change_in_mid_reply_and_each_token_has_its_own(self, engine, tiny, other_weights, sleeps):
        replica, folders, has_begun = Replica(engine, str(tiny())), [tiny(), *other_weights], asyncio.Event()
        replies = [
            replica.generate(ids(9), sampling(500, seed=n), Weights(0, None), lambda _: has_begun.set()) for n in (0, 1)
        ]
        replies = asyncio.gather(*replies)
        for version in (1, 2):
            await has_begun.wait()
            if sleeps:
                await replica.sleep()
            await replica.serve(Weights(version, str(folders[version])))
            has_begun.clear()
        for reply, first in await replies:
            assert (first, reply.versions[-1]) == (0, 2) and reply.versions == sorted(reply.versions)
            by_version = np.stack([plain_logprobs(plain_model(each), ids(9), reply.ids) for each in folders[:3]])
            np.testing.assert_allclose(reply.logprobs, by_version[reply.versions, range(500)], atol=EXACT)

    async def test_it_takes_weights_from_the_learners_stream(self, engine, other_weights):
        await stream_to(engine, bare_learner(other_weights[0]))
        assert_plain(plain_model(other_weights[0]), ids(40), reply := await engine.generate(ids(40), sampling()))
        assert reply.versions == [5] * 8


class TestTorchEngine:
    async def test_a_shared_prefix_is_prefilled_once(self, tiny):
        engine = start(tiny())
        prompts = [np.concatenate([ids(100), np.full(10, 2 + task)]).astype(np.int32) for task in range(3)]
        replies = await asyncio.gather(*(engine.generate(prompts[n % 3], sampling(5, seed=n)) for n in range(12)))
        # The system prompt, each task, the last prompt token of the nine other members, and four more for each reply.
        assert engine.batch.computed_tokens == (computed := 100 + 3 * 10 + 9 + 12 * 4)
        await engine.generate(np.concatenate([prompts[0], replies[0].ids, ids(6)]).astype(np.int32), sampling(1))
        assert engine.batch.computed_tokens == computed + 1 + 6

    async def test_a_short_request_joins_a_running_batch_and_leaves_first(self, tiny):
        engine = start(tiny())
        long = asyncio.create_task(engine.generate(ids(5), sampling(500)))
        while not engine.batch.computed_tokens:
            await asyncio.sleep(0.001)
        await engine.generate(ids(7, 1), sampling(2))
        assert not long.done()
        long.cancel()
        await engine.sleep()

    @pytest.mark.parametrize(("kind", "shares"), [("windowed", True), ("capped", False), ("convolution", False)])
    async def test_other_architectures(self, tiny, kind, shares):
        engine, prompts = start(tiny(kind)), [ids(12), ids(12), ids(20), ids(3, 1)]
        replies = await asyncio.gather(*(engine.generate(p, sampling(9, seed=n)) for n, p in enumerate(prompts)))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_plain(plain_model(tiny(kind)), prompt, reply)
        assert any("one by one" in notice for notice in engine.notices) != shares

    @pytest.mark.parametrize("kind", ["llama", "windowed"])
    async def test_without_a_compiler_it_says_so_and_is_still_right(self, tiny, compiler, kind):
        compiler("no-such-compiler")
        engine, prompts = start(tiny(kind)), [ids(150), ids(150), ids(20), ids(3, 1)]
        replies = await asyncio.gather(*(engine.generate(p, sampling(9, seed=n)) for n, p in enumerate(prompts)))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_plain(plain_model(tiny(kind)), prompt, reply)
        (notice,) = engine.notices
        assert "C++ compiler" in notice

    # transformers stores a model's experts one by one, and joins them as it builds the model.
    @pytest.mark.parametrize(("kind", "is_kept"), [("llama", True), ("windowed", True), ("experts", False)])
    @pytest.mark.usefixtures("with_and_without_kernels")
    async def test_new_weights_go_into_the_model_that_it_has(self, tiny, tmp_path, kind, is_kept):
        engine, other = start(tiny(kind)), write_tiny_model(tmp_path, kind, seed=1)
        before = engine._model
        await engine.sleep()
        assert all(parameter.is_meta for parameter in before.parameters())
        await engine.load(str(other))
        assert_plain(plain_model(other), ids(30), await engine.generate(ids(30), sampling()))
        assert (engine._model is before) == is_kept

    @pytest.mark.parametrize("oddity", ["a head that is wrongly said to be tied", "stray weight files"])
    async def test_a_folder_gives_the_same_model_after_a_sleep(self, tmp_path, oddity):
        write_tiny_model(tmp_path, "long")
        if oddity == "stray weight files":
            other = write_tiny_model(tmp_path / "other", "long", seed=1)
            for name in ("model_old.safetensors", "model.fp16.safetensors"):
                (tmp_path / name).write_bytes((other / "model.safetensors").read_bytes())
        else:
            config = tmp_path / "config.json"
            config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
        engine = start(tmp_path)
        await engine.load(str(tmp_path))
        assert_plain(plain_model(tmp_path), ids(30), await engine.generate(ids(30), sampling()))

    async def test_separate_requests_stream_with_top_logprobs(self, tiny):
        replica, streams = Replica(start(tiny("capped")), "unused"), [[] for _ in range(10)]  # more than run at once
        asked = [replace(sampling(4, seed=seed), top_logprobs=2) for seed in range(10)]
        calls = (replica.generate(ids(6), asked[n], Weights(0, None), streams[n].append) for n in range(10))
        model = plain_model(tiny("capped"))
        for (reply, _), runs in zip(await asyncio.gather(*calls), streams, strict=True):
            assert (Reply.join(runs), len(runs)) == (reply, 4)
            assert_top(reply, plain_distributions(model, ids(6), reply.ids).detach(), 2)

    async def test_requests_wait_when_the_cache_is_full(self, tiny, model):
        from agl_ray.training.sampler.shared_batch import SharedBatch

        engine = start(tiny())
        engine.batch, widths = SharedBatch(engine._model, memory_bytes=2**16), []
        engine._model.register_forward_pre_hook(lambda *_: widths.append(len(engine.batch.requests)))
        prompts = [np.append(np.int32(10 + n), ids(29)) for n in range(10)]  # they share nothing
        replies = await asyncio.gather(*(engine.generate(prompt, sampling()) for prompt in prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_plain(model, prompt, reply)
        assert max(widths) == 3  # of 38 tokens each, in 128 slots

    async def test_memory_that_cannot_be_had_fails_only_its_request_and_a_failed_pass_allocates_none(
        self, tiny, model, monkeypatch
    ):
        from agl_ray.training.sampler.shared_batch import SharedBatch

        engine = start(tiny())
        engine.batch = SharedBatch(engine._model, memory_bytes=2**16)
        monkeypatch.setattr(SharedBatch, "_allocate", mock.Mock(side_effect=torch.OutOfMemoryError("no room")))
        requests = (engine.generate(ids(length), sampling()) for length in (200, 20))
        too_long, fitting = await asyncio.gather(*requests, return_exceptions=True)
        assert isinstance(too_long, torch.OutOfMemoryError)
        assert_plain(model, ids(20), fitting)
        with engine._model.register_forward_hook(mock.Mock(side_effect=ValueError)), pytest.raises(ValueError):
            await engine.generate(ids(30), sampling())
        assert_plain(model, ids(30), await engine.generate(ids(30), sampling()))

    async def test_diverged_weights_are_an_error_that_says_so(self, tiny, tmp_path):
        broken = plain_model(tiny())
        broken.model.norm.weight.data.fill_(torch.nan)
        broken.save_pretrained(tmp_path)
        engine = start(tiny())
        await engine.load(str(tmp_path))
        with pytest.raises(FloatingPointError, match=r"Lower train\.lr"):
            await engine.generate(ids(5), sampling(stop_ids=(END,)))

    async def test_bf16_stays_close(self, tiny, model):
        engine = start(tiny(), precision="bf16")
        reply = await engine.generate(ids(30), sampling(30))
        assert not engine.notices
        assert 1e-4 < np.abs(reply.logprobs - plain_logprobs(model, ids(30), reply.ids)).mean() < 0.05
