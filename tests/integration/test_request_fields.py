"""What the less common request fields do to the prompt and the reply, through the vendors' own SDKs."""

import base64
import json

import httpx
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from agl_ray.types.calls import Reply
from tests.integration.test_formats import CALL, FUNCTION, SCHEMA, chat, complete, message, respond
from tests.support.episodes import HELLO, saying, whole
from tests.support.models import END

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
OSLO = CALL.format("Oslo")
WEATHER = {"type": "function", "function": FUNCTION}
PATCH = 'print("ä")\n'


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@pytest.fixture(scope="module")
def tokenizer(shaped):
    return AutoTokenizer.from_pretrained(shaped("qwen2_5"))


@pytest.fixture
def says(episode, shaped, tokenizer):
    return lambda *texts: episode(saying(tokenizer, *texts), shaped("qwen2_5"), max_tokens=400)


@pytest.fixture
def prompts(tokenizer):
    async def read(one):
        return [tokenizer.decode(record.call.prompt_ids) for record in await one.calls()]

    return read


async def assert_extends(one):
    first, second = await one.calls()
    assert whole(second)[: len(whole(first))] == whole(first)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_older_functions_make_one_call_and_get_its_result(says, prompts, stream):
    async with says(OSLO, "Cold.") as one:
        (choice,) = (await chat(one, stream, messages=HELLO, functions=[FUNCTION])).choices
        call = choice.message.function_call
        assert (call.name, call.arguments, choice.finish_reason) == ("weather", '{"city": "Oslo"}', "function_call")
        result = {"role": "function", "name": "weather", "content": "minus four"}
        await one.chat([*HELLO, choice.message, result], functions=[FUNCTION], function_call={"name": "weather"})
        assert "minus four" in (await prompts(one))[1]
        assert [bool(record.call.grammar) for record in await one.calls()] == [False, True]
        await assert_extends(one)


@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_only_the_allowed_tools_are_shown_and_forced(says, prompts, mode):
    async with says(OSLO, OSLO) as one:
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "weather"}}]}
        tools = [WEATHER, {"type": "function", "function": {"name": "launch"}}]
        await one.chat(tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
        choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "weather"}]}
        flat = [{"type": "function", **tool["function"]} for tool in tools]
        await respond(one, False, input=HELLO, tools=flat, tool_choice=choice)
        first, second = await prompts(one)
        assert first == second and "weather" in first and "launch" not in first
        assert {bool(record.call.grammar) for record in await one.calls()} == {mode == "required"}


async def test_a_custom_tool_gets_free_text_in_chat_completions(says, prompts):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "print.*"}}
    tools = [{"type": "custom", "custom": {"name": "python", "format": grammar}}]
    async with says(calling("python", input=PATCH), "Done.") as one:
        reply = (await one.chat(tools=tools)).choices[0].message
        (call,) = reply.tool_calls
        assert (call.type, call.custom.name, call.custom.input) == ("custom", "python", PATCH)
        await one.chat([*HELLO, reply, {"role": "tool", "tool_call_id": call.id, "content": "ä"}], tools=tools)
        assert "print.*" in (await prompts(one))[0]
        assert await one.notices() == {"custom_grammar": 2}
        await assert_extends(one)


EXITED = {"stdout": "the result", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
DELETE = {"path": "a.py", "type": "delete_file"}
# A tool, the model's call, the fields of the item that the agent gets, and those of the agent's answer.
RESPONSES_TOOLS = {
    "custom_tool_call": (
        {"type": "custom", "name": "python"},
        calling("python", input=PATCH),
        {"name": "python", "input": PATCH},
        {"output": "the result"},
    ),
    "function_call": (
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [{"type": "function", **FUNCTION}]},
        calling("sky.weather", city="Oslo"),
        {"name": "weather", "namespace": "sky"},
        {"output": "the result"},
    ),
    "shell_call": (
        {"type": "shell"},
        calling("shell", commands=["ls"]),
        {"action": {"commands": ["ls"]}},
        {"output": [EXITED]},
    ),
    "local_shell_call": (
        {"type": "local_shell"},
        calling("local_shell", command=["ls"]),
        {"action": {"type": "exec", "env": {}, "command": ["ls"]}},
        {"output": "the result"},
    ),
    "apply_patch_call": (
        {"type": "apply_patch"},
        calling("apply_patch", **DELETE),
        {"operation": DELETE},
        {"status": "failed", "output": "the result"},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", RESPONSES_TOOLS)
async def test_each_tool_that_a_responses_agent_runs_gets_its_own_kind_of_call(says, prompts, kind, stream):
    tool, said, fields, answer = RESPONSES_TOOLS[kind]
    async with says(said, "Done.") as one:
        (item,) = (await respond(one, stream, input=HELLO, tools=[tool])).output
        assert item.to_dict().items() >= (fields | {"type": kind}).items()
        result = {"type": f"{kind}_output", "call_id": item.call_id, **answer}
        await respond(one, stream, input=[*HELLO, item, result], tools=[tool])
        assert "the result" in (await prompts(one))[1]
        await assert_extends(one)


async def test_a_tool_that_the_agents_search_finds_can_be_called(says, prompts):
    tools = [{"type": "tool_search", "execution": "client"}]
    async with says(calling("tool_search", query="sky"), OSLO) as one:
        (search,) = (await respond(one, False, input=HELLO, tools=tools)).output
        assert (search.type, search.arguments) == ("tool_search_call", {"query": "sky"})
        found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "function", **FUNCTION}]}
        (call,) = (await respond(one, False, input=[*HELLO, search, found], tools=tools)).output
        assert call.name == "weather"
        assert [FUNCTION["description"] in prompt for prompt in await prompts(one)] == [False, True]


async def test_anthropics_client_tools_and_input_examples_are_described(says, prompts):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 777},
        {"type": "memory_20250818", "name": "memory"},
        {"name": "weather", "input_schema": SCHEMA, "input_examples": [{"city": "Tromsø"}]},
    ]
    async with says(calling("bash", command="ls")) as one:
        (call,) = (await message(one, True, messages=HELLO, tools=tools)).content
        (prompt,) = await prompts(one)
    assert (call.name, call.input) == ("bash", {"command": "ls"})
    assert all(word in prompt for word in ("restart", "old_str", "777", "/memories", "Tromsø"))


async def test_anthropics_messages_load_add_and_remove_tools_and_clear_instructions(says, prompts):
    def tool(name, **more):
        return {"name": name, "description": f"About {name}.", "input_schema": SCHEMA, **more}

    tools = [tool("search"), tool("later", defer_loading=True)]
    loaded = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("new")}},
    ]
    first = [*HELLO, {"role": "system", "content": "About now.", "clear_at": "next_user_message"}]
    second = [
        *first,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [loaded]},
        {"role": "system", "content": changes},
    ]
    async with says("One.", "Two.") as one:
        for messages in (first, second):
            await message(one, False, messages=messages, tools=tools)
        texts = await prompts(one)
    shown = [[name for name in ("search", "later", "new", "now") if f"About {name}." in text] for text in texts]
    assert shown == [["search", "now"], ["later", "new"]]


async def test_a_text_document_is_read_alike_in_every_format(says, prompts):
    file = {"filename": "notes", "file_data": f"data:text/plain;base64,{base64.b64encode('Köln'.encode()).decode()}"}
    plain = {"type": "text", "media_type": "text/plain", "data": "Köln"}
    blocks = {"type": "content", "content": [{"type": "text", "text": "Köln"}]}
    async with says(*["Read."] * 4) as one:
        await one.chat([{"role": "user", "content": [{"type": "file", "file": file}]}])
        await respond(one, False, input=[{"role": "user", "content": [{"type": "input_file", **file}]}])
        for source in (plain, blocks):
            content = [{"type": "document", "title": "notes", "source": source}]
            await message(one, False, messages=[{"role": "user", "content": content}])
        pdf = {"type": "file", "file": {"file_data": "data:application/pdf;base64,SGk="}}
        with pytest.raises(openai.BadRequestError, match="only text parts, images and inline text files"):
            await one.chat([{"role": "user", "content": [pdf]}])
        (prompt,) = set(await prompts(one))
    assert "<document>\n<title>notes</title>\nKöln\n</document>" in prompt


async def test_claude_codes_billing_header_stays_out_of_the_prompt(says, prompts):
    def system(checksum):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={checksum};", "Be brief."]
        return [{"type": "text", "text": text} for text in texts]

    async with says("Hi.", "Bye.") as one:
        first = await message(one, False, system=system("a1"), messages=HELLO)
        history = [*HELLO, {"role": "assistant", "content": first.content}, *HELLO]
        await message(one, False, system=system("b2"), messages=history)
        assert (await prompts(one))[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")
        assert await one.notices() == {"billing_header": 2}
        await assert_extends(one)


@pytest.mark.parametrize(
    ("said", "stop", "calls"), [(OSLO, "</tool_call>", 1), (OSLO, "Oslo", 0), ("Hm. END", "END", 0)]
)
async def test_a_stop_string_that_ends_a_tool_call_keeps_the_call(says, tokenizer, said, stop, calls):
    async with says(f"{said}\nIt is cold.", "Done.") as one:
        reply = (await one.chat(tools=[WEATHER], stop=[stop])).choices[0].message
        (record,) = await one.calls()
        assert len(reply.tool_calls or ()) == calls
        assert "cold" not in tokenizer.decode(record.call.output_ids)
        if calls:
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "warm"}
            await one.chat([*HELLO, reply, result], tools=[WEATHER], stop=[stop])
            assert await one.notices() == {}
            await assert_extends(one)
        else:
            assert reply.content == said.partition(stop)[0]


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(description="Count the tail too.")


class PlainPet(pydantic.BaseModel):
    legs: int


@pytest.mark.parametrize("instructions", [None, "Be brief."])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be kind."}]])
async def test_a_response_formats_descriptions_are_shown_once_and_are_not_inherited(
    says, prompts, instructions, system
):
    async with says(*['{"legs": 5}'] * 3) as one:
        request = {"model": "any", "instructions": instructions, "input": system + HELLO}
        first = await one.client.responses.parse(**request, text_format=Pet)
        request |= {"input": HELLO, "previous_response_id": first.id}
        await one.client.responses.parse(**request, text_format=Pet)
        await one.client.responses.parse(**request, text_format=PlainPet)
        texts = await prompts(one)
    assert [text.count("Count the tail too.") for text in texts] == [1, 1, 0]
    assert texts[1].startswith(texts[0]) and texts[2].count("Be kind.") == len(system)


async def test_top_logprobs_reach_every_format_and_are_cut_with_the_reply(episode, shaped, tokenizer):
    ids = [*tokenizer.convert_tokens_to_ids(list("ab#c")), END]
    x, y = tokenizer.convert_tokens_to_ids(list("xy"))

    async def generate(prompt, sampling, *_):
        likeliest = [(x, -0.5), (y, float("-inf"))][: sampling.top_logprobs]
        return Reply(ids, [-1.0] * len(ids), "stop", top_logprobs=[likeliest] * len(ids)), 0

    def tops(entries):
        return [[(top.token, top.logprob) for top in entry.top_logprobs] for entry in entries]

    async with episode(generate, shaped("qwen2_5")) as one:
        for stream in (False, True):
            (choice,) = (await chat(one, stream, messages=HELLO, logprobs=True, top_logprobs=2, stop="#")).choices
            assert tops(choice.logprobs.content) == [[("x", -0.5), ("y", -9999)]] * 3
            (item,) = (await respond(one, stream, input="hi", top_logprobs=1)).output
            assert tops(item.content[0].logprobs) == [[("x", -0.5)]] * 5
            (choice,) = await complete(one, stream, prompt="hi", logprobs=1, stop="b")
            assert choice.logprobs.top_logprobs == [{"x": -0.5, "a": -1}, {"x": -0.5, "b": -1}]
        assert await one.notices() == {}


async def test_a_sampler_without_top_logprobs_is_noticed(says):
    async with says("Hi.") as one:
        await one.chat(logprobs=True, top_logprobs=2)
        assert await one.notices() == {"top_logprobs": 1}


@pytest.mark.parametrize(("skip", "text"), [(False, "a<|im_start|>b"), (True, "ab")])
async def test_skip_special_tokens_changes_the_text_but_not_the_record(says, tokenizer, skip, text):
    async with says(*["a<|im_start|>b"] * 2) as one:
        extra = {"skip_special_tokens": skip}
        assert (await one.chat(extra_body=extra)).choices[0].message.content == text
        assert (await complete(one, False, prompt="hi", extra_body=extra))[0].text == text
        assert {tokenizer.decode(each.call.output_ids[:-1]) for each in await one.calls()} == {"a<|im_start|>b"}


async def test_half_a_surrogate_pair_is_replaced(says, prompts):
    """Only JavaScript's SDKs can send one: Python's fail to encode it."""
    async with says("Hi.") as one, httpx.AsyncClient(base_url=one.url) as client:
        body = json.dumps({"messages": [{"role": "user", "content": "😀 \\ud83d \ud83d"}]})
        (await client.post("messages", content=body)).raise_for_status()
        assert "😀 \\ud83d \ufffd<|im_end|>" in (await prompts(one))[0]
        assert await one.notices() == {"lone_surrogate": 1}


async def test_a_name_and_a_refusal_are_kept(says):
    async with says("Hi.") as one:
        await one.chat([HELLO[0] | {"name": "Ada"}, {"role": "assistant", "refusal": "No."}, *HELLO])
        (record,) = await one.calls()
    assert record.messages[:2] == [HELLO[0] | {"name": "Ada"}, {"role": "assistant", "content": "No."}]
