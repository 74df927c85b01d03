"""Traces of agents as data for SFT."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import functools
import json

import pytest

from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.conversations import as_calls
from tests.support.templates import TOOLS, results, tool_call, write_template_model

USER = {"role": "user", "content": "Go"}
DONE = {"role": "assistant", "content": "Done."}
CALLS = {"role": "assistant", "content": "So.", "tool_calls": [tool_call("wait", {}, "a"), tool_call("wait", {}, "b")]}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    @functools.cache
    def codec_of(name):
        write_template_model(folder := tmp_path_factory.mktemp(name), name)
        return ChatCodec(folder)

    def decoded(name, *messages, part="output_ids", **fields):
        records = as_calls(codec_of(name), {"messages": list(messages)} | fields)
        return [codec_of(name).decode(getattr(record.call, part)) for record in records]

    return decoded


def test_a_reply_of_weight_0_is_only_context(targets):
    messages = [USER, DONE | {"content": "Wrong.", "weight": 0}, USER, DONE | {"weight": 1}]
    assert targets("qwen2_5", *messages) == ["Done.<|im_end|>"]
    assert "Wrong." in targets("qwen2_5", *messages, part="prompt_ids")[0]


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>\nHm.\n</think>\n\nDone."},
        {"content": "Hm.\n</think>\n\nDone."},
        {"content": [{"type": "text", "text": "Done."}], "thinking": "Hm.", "tool_calls": None, "name": None},
    ],
)
def test_a_thought_is_trained_on_once_however_it_is_given(targets, name, reply):
    (target,) = targets(name, USER, DONE | reply)
    assert target in ("Hm.\n</think>\n\nDone.<|im_end|>", "Hm.\n</think>Done.<｜end▁of▁sentence｜>")


@pytest.mark.parametrize(
    ("name", "reply", "target"),
    [
        ("qwen2_5", {"content": "In the end"}, "In the end"),
        ("qwen3_thinking_2507", {"content": "", "reasoning": "Let me"}, "Let me"),
        ("qwen3_thinking_2507", {"content": "It is", "reasoning": "Hm."}, "Hm.\n</think>\n\nIt is"),
    ],
)
def test_a_reply_that_was_cut_short_is_not_closed(targets, name, reply, target):
    assert targets(name, USER, DONE | reply | {"finish_reason": "length"}) == [target]


def test_text_parts_are_joined_as_the_endpoint_joins_them(targets):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    assert "One\nTwo" in targets("qwen2_5", USER | {"content": parts}, DONE, part="prompt_ids")[0]


def test_tools_and_arguments_may_be_objects_or_json_text(targets):
    tools = [tool.as_openai() for tool in TOOLS]
    bare = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "wait", "arguments": {"a": 1}}}]}
    for given in (tools, json.dumps(tools), [tool["function"] for tool in tools]):
        assert "Waits a while." in targets("qwen2_5", USER, bare, tools=given, part="prompt_ids")[0]
    expected = '<tool_call>\n{"name": "wait", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert targets("qwen2_5", USER, bare, {"role": "tool", "content": "ok"}, DONE) == [expected, "Done.<|im_end|>"]


@pytest.mark.slow
def test_calls_are_split_for_a_model_that_makes_one_at_a_time(targets):
    messages = [USER, CALLS, *results(CALLS), DONE]
    call = '{"name": "wait", "parameters": {}}<|eot_id|>'
    assert targets("llama3_1", *messages) == [call, call, "Done.<|eot_id|>"]
    call = " to=functions.wait<|channel|>commentary json<|message|>{}<|call|>"
    text = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
    assert targets("gptoss", *messages) == [text + call, call, "<|channel|>final<|message|>Done.<|return|>"]


@pytest.mark.parametrize(
    ("reply", "fields", "reason"),
    [
        ({"weight": 0}, {}, "no reply to train on"),
        ({"wieght": 0}, {}, "Name it 'weight'"),
        ({"weight": 0.5}, {}, "weight of 0 or 1"),
        ({"reasoning_content": "Hm."}, {}, "no place for that"),
        ({"tool_calls": [tool_call("wait", "{cut")]}, {}, "not a JSON object"),
        ({"tool_calls": [{}]}, {}, "without a function's name"),
        ({"content": [{"type": "image_url"}]}, {}, "must have text"),
        ({}, {"tools": "none"}, "list of functions"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(targets, reply, fields, reason):
    with pytest.raises(ValueError, match=reason):
        targets("qwen2_5", USER, DONE | reply, **fields)
