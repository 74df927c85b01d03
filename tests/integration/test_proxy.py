"""The proxy, through the stock OpenAI client."""

import asyncio
import json
import shutil
import urllib.error
import urllib.request

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from agl_ray.llm_proxy.routes import MAX_BODY_BYTES
from agl_ray.model.chat import ChatCodec
from agl_ray.types.calls import Reply
from tests.support.episodes import HELLO, scripted, whole
from tests.support.models import CHATML, END, plain_logprobs, plain_model

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny())


@pytest.mark.parametrize("model", ["tiny", pytest.param("smol", marks=pytest.mark.slow)])
async def test_a_three_turn_chat_is_recorded_with_the_plain_logprobs(episode, request, tiny, model):
    folder = tiny() if model == "tiny" else request.getfixturevalue("smol")
    async with episode(folder=folder, temperature=0.7, max_tokens=16) as one:
        sent = await one.converse("Name a colour.", "Noch eine, bitte. 色を一つ", "  Why?\n")
        records = await one.calls()
    plain, tokenizer = plain_model(folder), AutoTokenizer.from_pretrained(folder)
    assert [record.messages for record in records] == sent
    for earlier, record in zip([None, *records], records, strict=False):
        call = record.call
        expected = plain_logprobs(plain, call.prompt_ids, call.output_ids, 0.7)
        np.testing.assert_allclose(call.logprobs, expected, atol=2e-4)
        text = tokenizer.apply_chat_template(record.messages, tokenize=False, add_generation_prompt=True)
        assert tokenizer.decode(call.prompt_ids, clean_up_tokenization_spaces=False) == text
        assert not record.forked
        if earlier:
            assert call.prompt_ids.tolist()[: len(whole(earlier))] == whole(earlier)


async def test_an_unusual_split_of_a_word_is_kept_in_later_turns(episode, tokenizer):
    by_letter = [*tokenizer.convert_tokens_to_ids(list("hello")), END]
    assert len(tokenizer.encode("hello")) == 1
    async with episode(scripted(by_letter, [END])) as one:
        await one.converse("first", "second")
        first, second = await one.calls()
    assert (first.text, first.call.output_ids.tolist()) == ("hello", by_letter)
    assert second.call.prompt_ids.tolist()[: len(whole(first))] == whole(first)


async def test_a_template_that_strips_old_reasoning_forks_and_is_counted(episode, tiny, tokenizer, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    stripping = CHATML.replace("message.content", "message.content.split('</think>')[-1]")
    (folder / "chat_template.jinja").write_text(stripping)
    reply = [*tokenizer.encode("<think>secret</think>answer"), END]
    async with episode(scripted(reply, reply, reply), folder) as one:
        sent = await one.converse("one", "two", "three")
        records = await one.calls()
    for messages, record in zip(sent, records, strict=True):
        text = tokenizer.apply_chat_template(messages, chat_template=stripping, tokenize=False, add_generation_prompt=1)
        assert tokenizer.decode(record.call.prompt_ids) == text
        assert record.call.output_ids.tolist() == reply
    assert [record.forked for record in records] == [False, True, True]


async def test_the_end_token_after_a_cut_reply_is_prompt_and_not_output(episode, tokenizer):
    cut = tokenizer.encode("hello there")
    async with episode(scripted(cut, [END])) as one:
        await one.converse("first", "second")
        first, second = await one.calls()
    assert (first.call.output_ids.tolist(), first.call.finish_reason) == (cut, "length")
    assert second.call.prompt_ids.tolist()[: len(whole(first)) + 1] == [*whole(first), END]


async def test_a_reply_that_the_agent_edited_is_tokenised_afresh(episode, tokenizer):
    async with episode(scripted([*tokenizer.encode("hello"), END], [END])) as one:
        await one.converse("first", "second", edit=str.upper)
        _, second = await one.calls()
    assert second.forked
    assert "HELLO" in tokenizer.decode(second.call.prompt_ids)


async def test_streamed_and_unstreamed_calls_are_recorded_alike(episode):
    async with episode(temperature=0.01) as one:
        plain = await one.chat(logprobs=True)
        chunks = [chunk async for chunk in await one.chat(stream=True, stream_options={"include_usage": True})]
        first, second = await one.calls()
    assert whole(first) == whole(second)
    np.testing.assert_allclose(first.call.logprobs, second.call.logprobs, atol=1e-3)
    streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert streamed == plain.choices[0].message.content == first.text
    assert chunks[-1].usage == plain.usage
    assert plain.usage.total_tokens == len(whole(first))
    assert [token.logprob for token in plain.choices[0].logprobs.content] == pytest.approx(first.call.logprobs)


async def test_a_stop_string_cuts_the_tokens_as_well_as_the_text(episode, tokenizer):
    ids = tokenizer.convert_tokens_to_ids(list("ab#!cdef"))
    async with episode(scripted(ids)) as one:
        (choice,) = (await one.chat(stop=["zz", "#!"])).choices
        (record,) = await one.calls()
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
    assert record.call.output_ids.tolist() == ids[:4]


async def test_settings_that_would_bias_training_are_overridden_with_a_notice(episode, tiny):
    async with episode() as one:
        await one.chat(temperature=0.5, top_p=0.7, max_tokens=999, seed=1, extra_body={"top_k": 2})
        await one.chat(temperature=1, top_p=1, max_completion_tokens=3, user="someone")
        first, second = await one.calls()
        assert await one.notices() == dict.fromkeys(["temperature", "top_p", "top_k", "seed", "max_tokens"], 1)
    expected = plain_logprobs(plain_model(tiny()), first.call.prompt_ids, first.call.output_ids)
    np.testing.assert_allclose(first.call.logprobs, expected, atol=1e-4)
    assert (len(first.call.output_ids), len(second.call.output_ids)) == (10, 3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"n": 65}, "n: "),
        ({"stop": list("abcdefghijklmnopq")}, "at most 16"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "No file"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(episode, options, named):
    async with episode(scripted()) as one:
        with pytest.raises(openai.BadRequestError, match=named):
            await one.chat(**options)
        assert await one.calls() == []


@pytest.mark.parametrize("words", [100, 1_000_000])
async def test_a_prompt_that_is_too_long_gets_openais_error(episode, words):
    async with episode(max_context=64) as one:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as raised:
            await one.chat([{"role": "user", "content": "hello " * words}])
        assert raised.value.code == "context_length_exceeded"
        assert await one.notices() == {"context_length_exceeded": 1}


async def test_a_reply_is_cut_where_the_context_ends(episode):
    async with episode(max_context=24, max_tokens=100) as one:
        reply = await one.chat()
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (24, "length")


async def test_only_the_reply_that_the_agent_received_is_kept_when_its_client_retries(episode):
    cancelled = []

    async def slow_at_first(prompt, sampling, weights, group):
        if not cancelled:
            cancelled.append(asyncio.current_task())
            await asyncio.sleep(60)
        return Reply([70, END], [-1.0, -1.0], "stop"), 0

    async with episode(slow_at_first) as one:
        one.client = one.client.with_options(timeout=1, max_retries=1)
        await one.chat()
        assert [record.sequence_id for record in await one.calls()] == [2]
        assert await one.notices() == {"agent_hung_up": 1}
    assert cancelled[0].cancelled()


async def test_a_sampler_that_stops_answering_is_named_at_the_deadline(episode):
    async with episode(lambda *_: asyncio.sleep(3600), timeout=1) as one:
        with pytest.raises(openai.InternalServerError, match="The sampler had not answered"):
            await one.chat()


async def test_a_sampler_error_reaches_the_agent_as_one_to_retry(episode):
    async def failing(*_):
        raise MemoryError("out of memory")

    async with episode(failing) as one:
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            await one.chat()
        assert await one.notices() == {"sampler_error": 1}


async def test_only_a_current_attempt_is_recorded(episode, store):
    async with episode() as one:
        for base_url, error in [(one.root + "/v1", None), (one.url.replace("at-", "no-"), openai.NotFoundError)]:
            call = one.client.with_options(base_url=base_url).chat.completions.create(model="any", messages=HELLO)
            (result,) = await asyncio.gather(call, return_exceptions=True)
            assert isinstance(result, error or openai.types.chat.ChatCompletion)
        await store.start_attempt(one.ids[0])
        with pytest.raises(openai.APIStatusError, match="Its attempt has ended"):
            await one.chat()
    assert (await store.statistics())["total_calls"] == 0


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{not json", 400),
        (b"[" * 100_000, 400),
        (rb'{"messages": [{"role": "user", "content": "\ud800"}], "n": NaN}', 400),
        (b" " * (MAX_BODY_BYTES + 1), 413),
    ],
    ids=["syntax", "nesting", "surrogate and NaN", "size"],
)
async def test_a_malformed_body_gets_an_error_in_openais_shape(episode, body, status):
    async with episode(scripted()) as one:
        with pytest.raises(urllib.error.HTTPError) as raised:
            await asyncio.to_thread(urllib.request.urlopen, f"{one.url}/chat/completions", body)
        with raised.value as response:
            assert (response.code, json.load(response)["error"]["type"]) == (status, "invalid_request_error")


def test_a_longrope_model_is_held_to_the_length_at_which_its_positions_are_fixed(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": rope}))
    assert ChatCodec(folder).max_context == 64
