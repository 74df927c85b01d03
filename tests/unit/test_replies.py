"""Replies that models write differently from their templates, or wrongly, and replies that arrive in pieces."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from agl_ray.llm_proxy.chat import ChatRequest
from agl_ray.llm_proxy.prompts import grammar_for, prompt_text, read_reply, reply_stream
from agl_ray.model.chat import ChatCodec, Prompt, ReplyStream
from agl_ray.model.chat.arguments import typed_value
from agl_ray.model.chat.grammar import next_mask
from agl_ray.model.chat.markup import markup_of
from agl_ray.model.chat.replies import ReplyParser
from agl_ray.model.chat.template import unescaped
from agl_ray.model.chat.tool_parsers import TOOL_PARSERS
from agl_ray.types.calls import Reply, Tool
from tests.support.models import CHATML, VOCABULARY
from tests.support.templates import TOOLS, added_up, as_added_up, write_template_model

USER = {"role": "user", "content": "Go"}
CALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
WAIT = ["wait", "{}"]


@pytest.fixture(scope="module")
def codec_of(tmp_path_factory):
    @functools.cache
    def make(name):
        write_template_model(folder := tmp_path_factory.mktemp(name), name)
        return ChatCodec(folder)

    return make


def answer(codec, text, messages=(USER,), ids=None, **fields):
    """What the client gets, which must be the same when it is streamed, and the codes of the notices."""
    request, notices = ChatRequest(list(messages), tools=TOOLS, **fields), {}
    escaped = prompt_text(codec, request, {}, {})
    prompt = Prompt(unescaped(escaped), codec.encode(escaped), request.messages)
    ids = [*(ids or codec.encode(text).tolist()), codec.stop_ids[0]]
    message = read_reply(codec, request, prompt, Reply(ids, [0.0] * len(ids), "stop"), notices).message
    stream = reply_stream(codec, request, prompt)
    assert added_up([delta for token in ids for delta in stream.feed([token])] + stream.finish()) == as_added_up(
        message
    )
    return *as_added_up(message), list(notices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{}",
            ("Hm.", "", WAIT, []),
        ),
        ("gptoss", "<|channel|>odd<|message|>Hi", ("", "<|channel|>odd<|message|>Hi", [], ["stray_markup"])),
        ("gptoss", " to=functions.wait<|message|>{", ("", " to=functions.wait<|message|>{", [], ["broken_tool_call"])),
        ("gemma4", "<|channel>thought\nIs it 7?\n<channel|>8", ("Is it 7?", "8", [], [])),
        ("qwen3", f"<think>\n{CALL}\n</think>", (CALL, "", [], ["tool_call_in_reasoning"])),
        ("qwen3", f"<think>\n{CALL}", (CALL, "", [], ["tool_call_in_reasoning"])),
        ("qwen3", f"<think>\n{CALL}\n</think>\n\nNo.", (CALL, "No.", [], [])),
        ("qwen3", "<think>\nHm", ("Hm", "", [], ["unfinished_reasoning"])),
        ("qwen3", f"One\n{CALL}\ntwo", ("", "One\ntwo", WAIT, [])),
        ("qwen3_thinking_2507", "<think>\nHm\n</think>\n\nYes", ("Hm", "Yes", [], [])),
        ("llama3_1", '{"size": 7}', ("", '{"size": 7}', [], [])),
        ("llama3_1", "<|python_tag|>print(7)", ("", "<|python_tag|>print(7)", [], ["broken_tool_call"])),
    ],
)
def test_a_reply_is_read_or_counted(codec_of, name, text, expected):
    assert answer(codec_of(name), text) == expected


def test_a_stop_string_may_close_a_call(codec_of):
    for stop in ("</tool_call>", "\n</tool_call>", "</tool_call>\nmore"):
        assert answer(codec_of("qwen3"), f"So\n{CALL}\nmore", stops=[stop]) == ("", "So", WAIT, [])
    assert answer(codec_of("qwen3"), f"{CALL}\nmore", stops=["more"]) == ("", "", WAIT, [])
    assert answer(codec_of("qwen3"), CALL, stops=["arguments"])[2:] == ([], ["broken_tool_call"])


def test_a_stream_ends_with_its_first_call_if_only_one_is_allowed(codec_of):
    cut = answer(codec_of("qwen3"), f"So\n{CALL}\nand\n{CALL}", several_calls=False)
    assert cut == ("", "So", WAIT, ["parallel_tool_calls"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "begun", "rest"),
    [
        ("qwen3", {"content": "<think>\nLet"}, "\n</think>\n\n"),
        ("qwen3", {"content": "", "reasoning_content": "Let"}, "\n</think>\n\n"),
        ("qwen3_6", {"content": "<think>\nLet"}, "\n</think>\n\n"),
        ("qwen3_6", {"content": "Let"}, "\n</think>\n\n"),
        ("gemma4", {"content": "<|channel>thought\nLet"}, "\n<channel|>"),
        ("gptoss", {"content": "", "reasoning_content": "Let"}, "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_thought_that_the_client_began_goes_on_as_reasoning(codec_of, name, begun, rest):
    codec, messages = codec_of(name), [USER, {"role": "assistant"} | begun]
    assert answer(codec, f" me see{rest}7", messages, continues=True) == (" me see", "7", [], [])
    request = ChatRequest(messages, continues=True, schema={"type": "integer"})
    text = prompt_text(codec, request, {}, {})
    assert text.count(codec.template.markup.thought_start) == 1
    grammar = grammar_for(codec, request, Prompt(unescaped(text), codec.encode(text), messages))
    assert codec.grammars.matcher(grammar).consume_tokens(codec.encode(f" me see{rest}7").tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gptoss", "gemma4_v5", "glm4moe", "glm5", "deepseekv3", "deepseekv4_1_flash", "mistral_large_4"]
)
def test_whatever_the_grammar_of_a_forced_call_allows_is_read_as_a_call(codec_of, name):
    codec, random = codec_of(name), np.random.default_rng(0)
    lamp = Tool("lamp", "", {"type": "object", "properties": {"on": {"type": "boolean"}}})
    request = ChatRequest([USER], tools=[lamp], tool_choice="required")
    text = prompt_text(codec, request, {}, {})
    prompt, ended = Prompt(text, codec.encode(text), request.messages), 0
    grammar = grammar_for(codec, request, prompt)
    # Signs and markers are likely, so that free text ends soon.
    odds = np.array([1 if codec.decode([token]).strip().isalnum() else 5 for token in range(codec.vocabulary)])
    odds[VOCABULARY:] = 200
    odds[[codec.encode(sign)[0] for sign in '</"']] = 200
    for _ in range(20):
        matcher, ids, notices = codec.grammars.matcher(grammar), [], {}
        while len(ids) < 300 and not set(ids[-1:]) & set(codec.stop_ids):
            allowed = np.unpackbits(next_mask(matcher), bitorder="little")[: codec.vocabulary] * odds
            ids.append(int(random.choice(codec.vocabulary, p=allowed / allowed.sum())))
            assert matcher.consume_token(ids[-1])
        if ids[-1] in codec.stop_ids:
            message = read_reply(codec, request, prompt, Reply(ids, [0.0] * len(ids), "stop"), notices).message
            assert (notices, message["content"]) == ({}, ""), codec.decode(ids)
            assert {call["function"]["name"] for call in message["tool_calls"]} == {"lamp"}
            ended += 1
    assert ended


def test_an_assistants_name_is_left_out_with_a_notice(codec_of):
    messages, notices = [USER | {"name": "ann"}, {"role": "assistant", "content": "Hi", "name": "bob"}, USER], {}
    text = prompt_text(codec_of("qwen3"), ChatRequest(messages), {}, notices)
    assert ("ann: Go" in text, "bob" in text, list(notices)) == (True, False, ["message_name"])


def test_a_stream_keeps_the_spaces_and_characters_of_sentencepiece(tmp_path):
    write_template_model(tmp_path, "qwen2")
    vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = Tokenizer(models.BPE({each: n for n, each in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    pieces.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<|im_end|>", chat_template=CHATML).save_pretrained(
        tmp_path
    )
    codec = ChatCodec(tmp_path)
    assert answer(codec, "a  a日本🙂 a")[1] == " a  a日本🙂 a"

    prompt, ids = Prompt("a", np.array([1]), []), [1, *(3 + byte for byte in "🙂🙂".encode()[:-2])]
    stream = ReplyStream(codec, prompt, ReplyParser(markup_of(""), codec.template.traits.calls.parser, tools=()))
    deltas = [delta for token in ids for delta in stream.feed([token])] + stream.finish()
    assert "".join(delta.text for delta in deltas) == codec.read_reply(prompt, Reply(ids, [], "length"), [])[1]


MARKUPS = [markup_of(source) for source in ("", "<think>", "<|channel|>analysis<|message|>", "<|channel>thought")]
BITS = ["\n", " ", "a", "<", "{", "}", "{}", '{"name": "wait", "arguments": {}}', "</tool_call>", "wait", "[ARGS]"]


@given(st.sampled_from(MARKUPS), st.sampled_from(TOOL_PARSERS), st.sampled_from(["", "<think>\n"]), st.data())
def test_any_text_is_parsed_alike_whole_and_character_by_character(markup, calls, prompt, data):
    bits = st.sampled_from([*BITS, CALL, *markup.tags, *calls.starts, calls.example.replace("...", "")])
    text = "".join(data.draw(st.lists(bits, max_size=10)))
    whole, pieces = ReplyParser(markup, calls, TOOLS), ReplyParser(markup, calls, TOOLS)
    whole.follow(prompt), pieces.follow(prompt), whole.feed(text)
    deltas = [delta for character in text for delta in pieces.feed(character)]
    last, parsed = pieces.finish()
    assert parsed == whole.finish()[1]
    assert added_up(deltas + last)[:2] == (parsed.reasoning or "", parsed.content)
    assert all(isinstance(json.loads(call.arguments), dict) for call in parsed.calls)


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("3.10", {"additionalProperties": {"type": "string"}}, "3.10"),
        ("7", {"properties": {"b": {}}, "additionalProperties": {"type": "string"}}, "7"),
        ("7", {"properties": {"a": {"type": "integer"}}, "additionalProperties": {"type": "string"}}, 7),
        ("NaN", {"properties": {"a": {}}}, "NaN"),
        ("Infinity", {"properties": {"a": {"type": ["string", "number"]}}}, "Infinity"),
        ("12e4567", {"properties": {"a": {"type": ["string", "integer", "number"]}}}, "12e4567"),
        ("[1e999]", {}, "[1e999]"),
    ],
)
def test_bare_text_stays_text_where_the_schema_or_json_has_no_such_number(text, schema, expected):
    assert typed_value(text, "a", schema) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral_v2", "mistral_large_4"])
def test_a_conversation_goes_on_after_an_empty_reply_that_the_template_refuses(codec_of, name):
    messages = [USER, {"role": "assistant", "content": ""}, {"role": "user", "content": "Say more"}]
    assert "Go\n\nSay more" in codec_of(name).template.render(messages)
