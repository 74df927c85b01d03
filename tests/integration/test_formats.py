"""Every wire format, through the vendors' own SDKs."""

import asyncio
import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.llm_proxy import routes
from agl_ray.types.calls import Reply
from tests.support.episodes import HELLO, saying, whole
from tests.support.models import END

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
THINK_AND_CALL = f"<think>\nTwo cities.\n</think>\n\nLooking.\n{CALL.format('Oslo')}\n{CALL.format('Köln')}"
ANSWER = "<think>\nDone.\n</think>\n\nBoth are cold."
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]


@pytest.fixture
def qwen(episode, shaped):
    def start(*texts, **settings):
        engine = saying(AutoTokenizer.from_pretrained(shaped("qwen3")), *texts) if texts else None
        return episode(engine, shaped("qwen3"), max_tokens=400, **settings)

    return start


async def chat(one, stream, **request):
    if not stream:
        return await one.client.chat.completions.create(model="any", **request)
    async with one.client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **request) as s:
        return await s.get_final_completion()


async def respond(one, stream, **request):
    if not stream:
        return await one.client.responses.create(model="any", **request)
    async with one.client.responses.stream(model="any", **request) as events:
        deltas = "".join([event.delta async for event in events if event.type == "response.output_text.delta"])
        response = await events.get_final_response()
    assert deltas == response.output_text
    return response


async def message(one, stream, **request):
    request = {"model": "any", "max_tokens": 400} | request
    if not stream:
        return await one.anthropic.messages.create(**request)
    async with one.anthropic.messages.stream(**request) as events:
        return await events.get_final_message()


async def tools_by_chat(one, stream):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    (choice,) = (await chat(one, stream, messages=messages, tools=tools)).choices
    reply = choice.message
    assert (reply.reasoning_content, reply.content, choice.finish_reason) == ("Two cities.", "Looking.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == CITIES
    messages += [reply, *({"role": "tool", "tool_call_id": call.id, "content": "cold"} for call in reply.tool_calls)]
    last = await chat(one, stream, messages=messages, tools=tools)
    return last.choices[0].message.content, last.usage.total_tokens


async def tools_by_responses(one, stream, by_id=False):
    request = {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    first = await respond(one, stream, input="hello there", **request)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Two cities.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "cold"} for call in calls]
    rest = {"input": results, "previous_response_id": first.id} if by_id else {"input": HELLO + first.output + results}
    last = await respond(one, stream, **request, **rest)
    assert last.usage.output_tokens_details.reasoning_tokens > 0
    return last.output_text, last.usage.total_tokens


async def tools_by_response_id(one, stream):
    return await tools_by_responses(one, stream, by_id=True)


async def tools_by_messages(one, stream):
    tool = {"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = await message(one, stream, system=system, messages=HELLO, tools=[tool])
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert [call.input for call in calls] == CITIES
    counted = await one.anthropic.messages.count_tokens(model="any", system=system, messages=HELLO, tools=[tool])
    assert counted.input_tokens == first.usage.input_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "cold"} for call in calls]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = await message(one, stream, system=system, messages=history, tools=[tool])
    return last.content[-1].text, last.usage.input_tokens + last.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("converse", [tools_by_chat, tools_by_responses, tools_by_response_id, tools_by_messages])
async def test_thinking_and_two_tool_calls_are_recorded_alike_in_every_format(qwen, shaped, converse, stream):
    async with qwen(THINK_AND_CALL, ANSWER) as one:
        text, tokens = await converse(one, stream)
        first, second = await one.calls()
    tokenizer = AutoTokenizer.from_pretrained(shaped("qwen3"))
    calls = [{"function": {"name": "weather", "arguments": city}} for city in CITIES]
    history = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning_content": "Two cities.", "content": "Looking.", "tool_calls": calls},
        *[{"role": "tool", "content": "cold"}] * 2,
    ]
    deployed = tokenizer.apply_chat_template(
        history, tools=[{"type": "function", "function": FUNCTION}], tokenize=False, add_generation_prompt=True
    )
    assert tokenizer.decode(second.call.prompt_ids) == deployed
    assert first.call.output_ids.tolist() == [*tokenizer.encode(THINK_AND_CALL), END]
    assert whole(second)[: len(whole(first))] == whole(first)
    assert (text, tokens, second.forked) == ("Both are cold.", len(whole(second)), False)


async def complete(one, stream, **request):
    reply = await one.client.completions.create(model="any", stream=stream, **request)
    if not stream:
        return reply.choices
    choices = {}
    for choice in [choice async for chunk in reply for choice in chunk.choices]:
        before = choices[choice.index].text if choice.index in choices else ""
        choices[choice.index] = choice.model_copy(update={"text": before + choice.text})
    return [choices[index] for index in sorted(choices)]


async def test_a_greedy_call_records_the_same_ids_in_every_format_streamed_or_not(episode, store, tiny):
    prompt = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        HELLO, tokenize=False, add_generation_prompt=True
    )
    async with episode(val_temperature=0.0) as one:
        await store.update_rollout(one.ids[0], mode="val")
        texts = []
        for stream in (False, True):
            texts.append((await complete(one, stream, prompt=prompt))[0].text)
            texts.append((await respond(one, stream, input="hello there")).output_text)
            texts.append((await message(one, stream, messages=HELLO)).content[0].text)
        texts.append((await one.chat()).choices[0].message.content)
        texts.append("".join([chunk.choices[0].delta.content or "" async for chunk in await one.chat(stream=True)]))
        records = await one.calls()
    assert len(records) == 8
    assert {(tuple(whole(record)), record.call.temperature) for record in records} == {(tuple(whole(records[0])), 0)}
    assert set(texts) == {records[0].text}


async def test_each_of_n_choices_is_a_call_of_its_own(episode):
    async with episode() as one:
        reply = await one.chat(n=3, logprobs=True)
        records = await one.calls()
    assert [choice.message.content for choice in reply.choices] == [record.text for record in records]
    assert len({tuple(record.call.output_ids) for record in records}) == 3
    assert reply.usage.completion_tokens == sum(len(record.call.output_ids) for record in records)
    assert reply.usage.prompt_tokens == len(records[0].call.prompt_ids)


async def test_completions_take_token_ids_and_several_prompts(episode):
    async with episode() as one:
        (given,) = await complete(one, False, prompt=[70, 71, 72], logprobs=0)
        echoed = await complete(one, True, prompt=["one", "two"], n=2, echo=True)
        with pytest.raises(openai.BadRequestError, match="token ids must be below"):
            await complete(one, False, prompt=[10**12])
        first, *others = await one.calls()
    assert first.call.prompt_ids.tolist() == [70, 71, 72]
    assert given.logprobs.token_logprobs == pytest.approx(first.call.logprobs)
    starts = ["one", "one", "two", "two"]
    assert [choice.text for choice in echoed] == [start + each.text for start, each in zip(starts, others, strict=True)]


async def test_anthropics_prefill_and_stop_sequence(qwen, shaped):
    async with qwen("ue. END more") as one:
        begun = [*HELLO, {"role": "assistant", "content": "It is bl"}]
        reply = await message(one, True, messages=begun, stop_sequences=["END"], thinking={"type": "disabled"})
        (record,) = await one.calls()
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("ue. ", "stop_sequence", "END")
    prompt = AutoTokenizer.from_pretrained(shaped("qwen3")).decode(record.call.prompt_ids)
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\nIt is bl")


class Pet(pydantic.BaseModel):
    hungry: bool
    legs: pydantic.conint(ge=0, le=8)


async def test_a_random_model_is_held_to_a_json_schema_in_every_format(episode):
    async with episode(max_tokens=60) as one:
        pets = [
            (await one.client.chat.completions.parse(model="", messages=HELLO, response_format=Pet))
            .choices[0]
            .message.parsed,
            (await one.client.responses.parse(model="", input="hi", text_format=Pet)).output_parsed,
        ]
        output = {
            "format": {"type": "json_schema", "schema": Pet.model_json_schema() | {"additionalProperties": False}}
        }
        reply = await message(one, False, messages=HELLO, output_config=output)
        records = await one.calls()
    pets.append(Pet.model_validate_json(reply.content[0].text))
    assert pets == [Pet.model_validate_json(record.text) for record in records]
    assert all(record.call.grammar for record in records)


async def test_both_sdks_list_the_model(episode):
    async with episode(saying(None)) as one:
        assert [model.id async for model in one.client.models.list()] == ["tiny"]
        assert [model.display_name async for model in one.anthropic.models.list()] == ["tiny"]
        assert (await one.client.models.retrieve("a/b")).id == "a/b"


async def test_a_tool_call_is_shown_as_a_span_that_adapters_read(qwen, store):
    async with qwen(THINK_AND_CALL, ANSWER) as one:
        await tools_by_chat(one, False)
    first, second = agl.TraceToMessages()(await store.query_spans(*one.ids))
    assert [json.loads(call["function"]["arguments"]) for call in first["messages"][-1]["tool_calls"]] == CITIES
    assert first["tools"] == second["tools"] == [{"type": "function", "function": FUNCTION}]


def slowly(seconds, error=None):
    async def generate(*_):
        await asyncio.sleep(seconds)
        if error:
            raise error
        return Reply([70, END], [-1.0, -1.0], "stop"), 0

    return generate


async def test_keep_alives_outlast_a_read_timeout_in_every_format(episode, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.05)
    async with episode(slowly(2)) as one:
        one.client, one.anthropic = (client.with_options(timeout=1.5) for client in (one.client, one.anthropic))
        await asyncio.gather(
            chat(one, True, messages=HELLO),
            complete(one, True, prompt="hi"),
            respond(one, True, input="hi"),
            message(one, True, messages=HELLO),
        )
        assert len(await one.calls()) == 4


async def test_an_error_in_a_stream_that_has_begun_is_raised_by_both_sdks(episode, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    async with episode(slowly(0.1, MemoryError("no memory"))) as one:
        for call in (chat(one, True, messages=HELLO), respond(one, True, input="hi")):
            with pytest.raises(openai.APIError, match="no memory"):
                await call
        with pytest.raises(anthropic.APIStatusError, match="no memory"):
            await message(one, True, messages=HELLO)


async def test_a_stream_that_the_agent_left_is_not_trained_on(episode, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    async with episode(slowly(60)) as one:
        await (await one.chat(stream=True, n=2)).close()
        while not await one.notices():
            await asyncio.sleep(0.01)
        assert (await one.notices(), await one.calls()) == ({"agent_hung_up": 1}, [])


async def test_overload_gets_429_and_the_sdks_retry_gets_through(episode):
    async with episode(slowly(0.5), max_calls=1) as one:
        running = asyncio.create_task(one.chat())
        await asyncio.sleep(0.2)
        with pytest.raises(anthropic.RateLimitError) as raised:
            await message(one, True, messages=HELLO)
        assert (raised.value.body["error"]["type"], raised.value.response.headers["retry-after"]) == (
            "rate_limit_error",
            "2",
        )
        one.client = one.client.with_options(max_retries=1)
        await asyncio.gather(running, one.chat())
        assert len(await one.calls()) == 2


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}


def said(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


BAD_REQUESTS = [
    ("chat/completions", function(parameters={"type": "objekt"}), "tools.0.function.parameters"),
    ("chat/completions", function(parameters={"properties": []}), "no JSON schema"),
    ("chat/completions", function(name='a"b'), "tools.0.function.name"),
    ("chat/completions", {"tools": function()["tools"] * 2}, "two are called f"),
    ("chat/completions", function() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "g is not"),
    ("chat/completions", {"tool_choice": "required"}, "no tools"),
    ("chat/completions", function(parameters={"$ref": "#/none"}) | {"tool_choice": "required"}, "cannot be enforced"),
    ("chat/completions", {"response_format": {"type": "yaml"}}, "response_format"),
    ("chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls.0.function"),
    ("chat/completions", function(paramaters=SCHEMA), "tools.0.function.paramaters`. Did you mean `parameters`?"),
    ("chat/completions", {"max_token": 3}, "Did you mean `max_tokens`?"),
    ("responses", function(), "beside type"),
    ("chat/completions", {"thinking": {"type": "disbled"}}, "thinking.type"),
    ("completions", {"prompt": []}, "no tokens"),
    ("completions", {"suffix": "end"}, "suffix"),
    ("responses", {"input": [{"role": "robot", "content": "hi"}]}, "input.0"),
    ("responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "No file"),
    ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"previous_response_id": "resp_x-1"}, "previous_response_id"),
    ("responses", {"background": True}, "background"),
    ("responses", {"reasoning": {"efort": "low"}}, "reasoning.efort"),
    ("responses", {"include": ["everything"]}, "include=everything"),
    ("messages", {"tools": [{"name": "f", "input_schema": SCHEMA, "defer_loding": True}]}, "tools.0.defer_loding"),
    ("messages", {"messages": [{"role": "robot", "content": "hi"}]}, "messages.0.role"),
    ("messages", said({"type": "image", "source": {"type": "url", "url": "x"}}), "No file"),
    ("messages", said({"type": "text"}), "messages.0.content"),
    ("messages", said({"type": "text", "text": "hello " * 9999}), "prompt is too long"),
    ("messages", {"tools": [{"name": "f"}]}, "tools.0.input_schema"),
    ("messages/count_tokens", {"tools": [{"name": "f", "input_schema": {"type": 5}}]}, "no JSON schema"),
]
SOUND = {"completions": {"prompt": "hi"}, "responses": {"input": "hi"}}


async def test_bad_requests_get_their_vendors_error_also_when_streamed(episode):
    async with episode(slowly(0)) as one, httpx.AsyncClient(base_url=one.url) as client:
        for route, fields, named in BAD_REQUESTS:
            response = await client.post(route, json=SOUND.get(route, {"messages": HELLO}) | fields | {"stream": True})
            body = response.json()
            assert (response.status_code, body["error"]["type"]) == (400, "invalid_request_error"), fields
            assert named in body["error"]["message"]
            assert set(body) == ({"type", "error"} if route.startswith("messages") else {"error"})
        await one.chat()
        assert len(await one.calls()) == 1


def spoiled(value):
    """`value` with one part at a time replaced by something of another kind."""
    yield from (None, 7, "x", [[]], {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:n], other, *value[n + 1 :]] for n in range(len(value)) for other in spoiled(value[n]))


@pytest.mark.parametrize("converse", [tools_by_chat, tools_by_responses, tools_by_messages])
async def test_no_misplaced_value_is_a_server_error(qwen, converse):
    async with qwen(THINK_AND_CALL, *[ANSWER] * 999) as one, httpx.AsyncClient() as client:
        sent = []

        async def keep(request):
            sent.append(request)

        for sdk in (one.client, one.anthropic):
            sdk._client.event_hooks["request"].append(keep)
        await converse(one, False)
        for body in spoiled(json.loads(sent[-1].content) | {"tool_choice": {"type": "auto"}}):
            assert (await client.post(str(sent[-1].url), json=body)).status_code in (200, 400), body
        for body in spoiled(json.loads(sent[-1].content)):
            assert (await client.post(str(sent[-1].url), json=body)).status_code in (200, 400), body
