"""Real chat templates, and agents that do as they please with their history."""

import asyncio
import json

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from transformers import AutoTokenizer

from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.tool_parsers import TOOL_PARSERS
from agl_ray.training.learner.sharding import Rank
from agl_ray.types.calls import Tool
from agl_ray.types.training import Credit
from tests.support.batches import backward, learner_config
from tests.support.configs import learner_of
from tests.support.episodes import HELLO, saying, whole
from tests.support.models import END, plain_distributions, plain_logprobs, plain_model

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "unit": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds one.", "parameters": PARAMETERS}}]
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "unit": "7"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n"
    "<parameter=unit>\n7\n</parameter>\n</function>\n</tool_call>"
)
# By template: a tool call as its model writes it, and whether the template drops tools.
SHAPES = {
    "qwen3": (f"<think>\nHm.\n</think>\n\n{HERMES}", False),
    "qwen3_thinking_2507": (f"Hm.\n</think>\n\n{HERMES}", False),
    "qwen2_5": (HERMES, False),
    "qwen3_coder": (XML, False),
    "llama3_1": ('{"name": "add", "parameters": {"a": 1, "unit": "7"}}', False),
    "llama3": (HERMES, True),
    "smollm2": (HERMES, True),
}


def results(message):
    return [{"role": "tool", "tool_call_id": call.id, "content": "the sum is 2"} for call in message.tool_calls]


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_model_sees_tools_and_results_and_its_turns_extend_one_another(episode, shaped, shape):
    text, drops_tools = SHAPES[shape]
    tokenizer = AutoTokenizer.from_pretrained(shaped(shape))
    last = "Hm.\n</think>\n\nTwo." if "thinking" in shape else "Two."  # that template begins a thought
    async with episode(saying(tokenizer, text, last), shaped(shape), max_tokens=200) as one:
        message = (await one.chat(tools=TOOLS)).choices[0].message
        await one.chat([*HELLO, message, *results(message)], tools=TOOLS)
        first, second = await one.calls()
        assert await one.notices() == ({"tools_described": 2} if drops_tools else {})
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1, "unit": "7"}]
    assert (message.content, getattr(message, "reasoning_content", None)) == (None, "Hm." if "Hm." in text else None)
    assert "Adds one." in tokenizer.decode(first.call.prompt_ids)
    assert "the sum is 2" in tokenizer.decode(second.call.prompt_ids)
    assert first.call.output_ids.tolist() == [*tokenizer.encode(text), END]
    assert whole(second)[: len(whole(first))] == whole(first)


@pytest.mark.parametrize("shape", ["qwen3", "qwen3_coder", "llama3_1", "smollm2"])
async def test_a_random_model_can_be_forced_to_call_a_tool(episode, shaped, shape):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [*TOOLS, {"type": "function", "function": {"name": "lamp", "parameters": parameters}}]
    choice = {"type": "function", "function": {"name": "lamp"}}
    async with episode(folder=shaped(shape), max_tokens=90) as one:
        reply = await one.chat(tools=tools, tool_choice=choice, n=8, reasoning_effort="none")
    ended = [each.message for each in reply.choices if each.finish_reason != "length"]
    assert len(ended) == 8 or (ended and shape == "qwen3_coder")  # XML arguments are free text
    assert {call.function.name for message in ended for call in message.tool_calls} == {"lamp"}
    if shape != "qwen3_coder":
        assert {message.tool_calls[0].function.arguments for message in ended} <= {'{"on": true}', '{"on": false}'}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_grammar_of_a_forced_call_admits_the_models_own_way_to_write_it(shaped, shape):
    codec, tools = ChatCodec(shaped(shape)), [Tool(**TOOLS[0]["function"])]
    grammar = codec.template.grammar(codec.template.render(HELLO, tools), tools, True, None, codec.grammars.marker)
    assert codec.grammars.matcher(grammar).consume_tokens([*codec.encode(SHAPES[shape][0]).tolist(), END])
    assert not codec.grammars.matcher(grammar).consume_tokens([*codec.encode("No.").tolist(), END])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "add", "arguments": {"a": }}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": {"a": NaN}}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": {"a": "\\ud800"}}\n</tool_call>',
        f'{HERMES}\n<tool_call>\n{{"name": "add"',
    ],
)
async def test_a_broken_tool_call_goes_back_as_content_and_is_trained_on(episode, shaped, text):
    tokenizer = AutoTokenizer.from_pretrained(shaped("qwen3"))
    async with episode(saying(tokenizer, text), shaped("qwen3"), max_tokens=200) as one:
        (choice,) = (await one.chat(tools=TOOLS)).choices
        (record,) = await one.calls()
        assert await one.notices() == {"broken_tool_call": 1}
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert record.call.output_ids.tolist() == [*tokenizer.encode(text), END]


async def test_an_invented_tool_and_broken_arguments_in_the_history_do_not_end_the_episode(episode, shaped):
    tokenizer = AutoTokenizer.from_pretrained(shaped("qwen3"))
    async with episode(saying(tokenizer, HERMES.replace("add", "fly"), "Sorry."), shaped("qwen3")) as one:
        message = (await one.chat(tools=TOOLS)).choices[0].message
        assert message.tool_calls[0].function.name == "fly"
        message.tool_calls[0].function.arguments = "{oops"
        await one.chat([*HELLO, message, *results(message)], tools=TOOLS)
        _, second = await one.calls()
    assert second.forked
    assert "{oops" in tokenizer.decode(second.call.prompt_ids)


async def test_tool_choice_none_and_one_call_at_a_time(episode, shaped):
    tokenizer, two = AutoTokenizer.from_pretrained(shaped("qwen3")), f"{HERMES}\n{HERMES}"
    async with episode(saying(tokenizer, two, two), shaped("qwen3")) as one:
        assert (await one.chat(tools=TOOLS, tool_choice="none")).choices[0].message.content == two
        assert len((await one.chat(tools=TOOLS, parallel_tool_calls=False)).choices[0].message.tool_calls) == 1
        _, second = await one.calls()
    assert second.call.output_ids.tolist() == tokenizer.encode(HERMES)


def test_several_calls_in_one_message_reach_a_template_that_takes_one(shaped):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in ("aa", "bb")]
    answers = [{"role": "tool", "tool_call_id": name, "content": f"from {name}"} for name in ("bb", "aa")]
    history = [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *answers]
    text = ChatCodec(shaped("llama3_1")).template.render(history)
    places = [text.index(part) for part in ('"name": "bb"', "from bb", '"name": "aa"', "from aa")]
    assert places == sorted(places)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("</tool_call>"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
PIECES = ["<tool_call>", "</tool_call>", "<function=add>", "</function>", "<parameter=a>", "</parameter>", "\n", "1"]


@given(st.lists(st.dictionaries(st.text(), JSON, max_size=3), min_size=1, max_size=3))
def test_any_json_arguments_are_read_back(arguments):
    text = "\n".join(f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in arguments)
    content, calls = TOOL_PARSERS[0].read(text, [])
    assert (content, [json.loads(call.arguments) for call in calls]) == ("", arguments)


@given(st.lists(st.sampled_from([*PIECES, '{"name": "add"', ', "parameters": {}', "}", "[", ";"])).map("".join))
def test_any_text_is_read_or_called_broken(text):
    for parser in TOOL_PARSERS:
        try:
            content, calls = parser.read(text, [Tool(**TOOLS[0]["function"])])
        except ValueError:
            continue
        assert all(isinstance(json.loads(call.arguments), dict) for call in calls) if calls else content == text


@pytest.mark.parametrize("shape", ["qwen3", "llama3_1", "smollm2"])
async def test_a_tree_of_calls_trains_each_on_the_ids_that_it_was_sampled_from(episode, store, shaped, shape):
    """Turns, parallel sub-agents, a forced call and a compacted history, against a gradient taken call by call."""
    folder = shaped(shape)
    async with episode(folder=folder, max_tokens=12) as one:
        (*_, history) = await one.converse("one", "two", "three")
        await asyncio.gather(*(one.converse(f"sub-task {name}", "go on") for name in "ab"))
        await one.chat(history, tools=TOOLS, tool_choice="required")
        await one.chat([*HELLO, {"role": "assistant", "content": "A summary."}, history[-1]])
        records = await one.calls()
    assert len(records) == 9
    assert records[-1].forked

    learner = learner_of(learner_config(folder), Rank())
    metrics = backward(learner, await store.get_trajectories(one.ids[:1]), {one.ids[0]: Credit(1.0, 1.0)})
    assert metrics["policy/logprob_gap"] < 1e-4
    assert metrics["tokens/computed"] < metrics["tokens/flat"]

    plain, grammars = plain_model(folder), ChatCodec(folder).grammars
    for call in (record.call for record in records):
        logprobs = plain_distributions(plain, call.prompt_ids, call.output_ids)
        if call.grammar:
            allowed = np.unpackbits(grammars.masks(call.grammar, call.output_ids), axis=1, bitorder="little")
            logprobs = logprobs.masked_fill(torch.tensor(allowed[:, : logprobs.shape[1]] == 0), -np.inf).log_softmax(-1)
        else:
            np.testing.assert_allclose(
                call.logprobs, plain_logprobs(plain, call.prompt_ids, call.output_ids), atol=1e-3
            )
        (-logprobs[np.arange(len(logprobs)), call.output_ids.tolist()].sum()).backward()
    ours = learner.policy.model.get_input_embeddings().weight.grad
    expected = plain.get_input_embeddings().weight.grad
    assert (ours - expected).norm() < 1e-3 * expected.norm()
