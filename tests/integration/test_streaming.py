"""Tokens reach the vendors' SDKs while they are sampled."""

import asyncio

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from agl_ray.types.calls import Reply
from tests.integration.test_formats import FUNCTION, THINK_AND_CALL, chat, message, respond
from tests.support.episodes import HELLO, saying, scripted
from tests.support.models import END

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny())


class Paused:
    """An engine that says "ab", and then waits before its last token."""

    def __init__(self, tokenizer, error=None):
        self.ids, self.error = tokenizer.convert_tokens_to_ids(["a", "b"]), error
        self.go_on, self.cancelled = asyncio.Event(), asyncio.Event()

    async def __call__(self, prompt, sampling, weights, group, on_tokens):
        on_tokens(Reply(self.ids, [-1.0] * 2, "length"))
        try:
            await self.go_on.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        if self.error:
            raise self.error
        return Reply([*self.ids, END], [-1.0] * 3, "stop"), 0


# For each format: how to open a stream, the text of an event, and whether an event ends the reply.
FORMATS = {
    "chat": (
        lambda one: one.chat(stream=True),
        lambda chunk: chunk.choices[0].delta.content,
        lambda chunk: chunk.choices[0].finish_reason,
    ),
    "completions": (
        lambda one: one.client.completions.create(model="any", prompt="hi", stream=True),
        lambda chunk: chunk.choices[0].text,
        lambda chunk: chunk.choices[0].finish_reason,
    ),
    "responses": (
        lambda one: one.client.responses.create(model="any", input="hi", stream=True),
        lambda event: event.type == "response.output_text.delta" and event.delta,
        lambda event: event.type == "response.completed",
    ),
    "messages": (
        lambda one: one.anthropic.messages.create(model="any", messages=HELLO, max_tokens=9, stream=True),
        lambda event: event.type == "content_block_delta" and event.delta.text,
        lambda event: event.type == "message_stop",
    ),
}


async def first(stream, read):
    async with asyncio.timeout(30):
        while not (found := read(await anext(stream))):
            pass
    return found


@pytest.mark.parametrize("name", FORMATS)
async def test_text_arrives_during_sampling_and_the_end_after_recording(episode, tokenizer, name):
    (start, text_of, is_end), engine = FORMATS[name], Paused(tokenizer)
    async with episode(engine) as one, await start(one) as stream:
        assert (await first(stream, text_of), await one.calls()) == ("ab", [])
        engine.go_on.set()
        await first(stream, is_end)
        assert [record.text for record in await one.calls()] == ["ab"]


@pytest.mark.parametrize("name", FORMATS)
async def test_leaving_a_stream_stops_the_engine(episode, tokenizer, name):
    (start, text_of, _), engine = FORMATS[name], Paused(tokenizer)
    async with episode(engine) as one:
        async with await start(one) as stream:
            await first(stream, text_of)
        await asyncio.wait_for(engine.cancelled.wait(), 30)
        assert await one.calls() == []


@pytest.mark.parametrize("name", FORMATS)
async def test_an_error_after_text_is_raised_by_the_sdk(episode, tokenizer, name):
    (start, text_of, is_end), engine = FORMATS[name], Paused(tokenizer, MemoryError("no memory"))
    async with episode(engine) as one, await start(one) as stream:
        await first(stream, text_of)
        engine.go_on.set()
        with pytest.raises((openai.APIError, anthropic.APIError), match="no memory"):
            await first(stream, is_end)
        assert await one.calls() == []


def comparable(value):
    """Without what differs between two calls, and what the SDKs' accumulators add."""
    if isinstance(value, list):
        return list(map(comparable, value))
    if not isinstance(value, dict):
        return value
    left_out = {"id", "call_id", "created", "created_at", "index", "parsed_arguments", "stop_reason"}
    return {name: comparable(each) for name, each in value.items() if name not in left_out and each is not None}


@pytest.mark.parametrize(
    ("ask", "fields"),
    [
        (chat, {"messages": HELLO, "tools": TOOLS, "n": 2, "logprobs": True}),
        (chat, {"messages": HELLO, "tools": TOOLS, "logprobs": True, "stop": "</tool_call>"}),
        (chat, {"messages": HELLO, "tools": TOOLS, "logprobs": True, "parallel_tool_calls": False}),
        (chat, {"messages": HELLO, "logprobs": True, "stop": "king."}),
        (chat, {"messages": HELLO, "logprobs": True, "stop": ["öl!", "ln"]}),
        (message, {"messages": [*HELLO, {"role": "assistant", "content": "<think>\nSo"}], "stop_sequences": ["ö"]}),
        (respond, {"input": "hi", "tools": [{"type": "function", **FUNCTION}], "top_logprobs": 1}),
        (message, {"messages": HELLO, "tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}]}),
    ],
)
async def test_a_stream_adds_up_to_the_unstreamed_response(episode, shaped, ask, fields):
    engine = saying(AutoTokenizer.from_pretrained(shaped("qwen3")), *[THINK_AND_CALL] * 4)
    async with episode(engine, shaped("qwen3"), max_tokens=400) as one:
        whole, streamed = [(await ask(one, stream, **fields)).model_dump(warnings=False) for stream in (False, True)]
    assert comparable(streamed) == comparable(whole)


async def test_the_chunks_of_a_completion_have_one_id_and_all_logprobs(episode):
    async with episode(temperature=0.01) as one:
        request = {"model": "any", "prompt": "hi", "logprobs": 2}
        (whole,) = (await one.client.completions.create(**request)).choices
        chunks = [chunk async for chunk in await one.client.completions.create(**request, stream=True)]
        with pytest.raises(openai.BadRequestError, match="top_logprobs"):
            await one.chat(stream=True, top_logprobs=21)
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    for name in ("tokens", "text_offset"):
        streamed = [each for chunk in chunks for each in getattr(chunk.choices[0].logprobs, name)]
        assert streamed == getattr(whole.logprobs, name)


def spelt(tokenizer, text):
    """The text in ordinary tokens, even where it spells a special one."""
    return [token for character in text for token in tokenizer.encode(character, add_special_tokens=False)]


@pytest.mark.parametrize("stream", [False, True])
async def test_skip_special_tokens_removes_sampled_tokens_and_keeps_a_spelt_end_token(episode, tokenizer, stream):
    start = tokenizer.convert_tokens_to_ids("<|im_start|>")
    ids = [*spelt(tokenizer, "Köln"), start, *spelt(tokenizer, " ends in <|im_end|> <"), END]
    async with episode(scripted(ids), max_tokens=99) as one:
        reply = await chat(one, stream, messages=HELLO, extra_body={"skip_special_tokens": True})
    assert reply.choices[0].message.content == "Köln ends in <|im_end|> <"


async def test_a_reply_that_contradicts_its_stream_is_not_trained_on(episode, tokenizer):
    (start, text_of, is_end), engine = FORMATS["chat"], Paused(tokenizer)
    async with episode(engine) as one, await start(one) as stream:
        await first(stream, text_of)
        engine.ids = engine.ids[::-1]
        engine.go_on.set()
        with pytest.raises(openai.APIError, match="not the start"):
            await first(stream, is_end)
        assert await one.calls() == []


def sections(*channels_and_texts):
    """A reply in the format of gpt-oss, which may go back to reasoning after text."""
    parts = [f"<|channel|>{channel}<|message|>{text}" for channel, text in channels_and_texts]
    return "<|end|><|start|>assistant".join(parts)


async def history_by_responses(one, stream):
    reply = await respond(one, stream, input=HELLO)
    await respond(one, stream, input=[*HELLO, *reply.output, *HELLO])


async def history_by_messages(one, stream):
    reply = await message(one, stream, messages=HELLO)
    await message(one, stream, messages=[*HELLO, {"role": "assistant", "content": reply.content}, *HELLO])


@pytest.mark.parametrize("converse", [history_by_responses, history_by_messages])
@pytest.mark.parametrize("begins_with_thought", [False, True])
async def test_reasoning_after_text_comes_back_as_the_unstreamed_reply(episode, shaped, converse, begins_with_thought):
    opening = [("analysis", "One. ")] if begins_with_thought else []
    text = sections(*opening, ("commentary", "Wait. "), ("analysis", "Two."), ("final", "Done."))
    engine = saying(AutoTokenizer.from_pretrained(shaped("gptoss")), *[text] * 4)
    async with episode(engine, shaped("gptoss"), max_tokens=400) as one:
        for stream in (False, True):
            await converse(one, stream)
        _, unstreamed, _, streamed = await one.calls()
    assert unstreamed.messages[1]["content"] == "Wait. Done."
    assert streamed.messages == unstreamed.messages


async def test_the_items_of_two_responses_stay_two_messages(episode, tokenizer):
    async with episode(saying(tokenizer, "a", "b", "c")) as one:
        replies = [await respond(one, True, input=HELLO) for _ in range(2)]
        await respond(one, True, input=[*HELLO, *replies[0].output, *replies[1].output, *HELLO])
        assert [each["content"] for each in (await one.calls())[-1].messages[1:-1]] == ["a", "b"]
