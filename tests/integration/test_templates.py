"""What must hold for the chat template of every model family. The table in docs/models.md comes from here.

To rewrite that table: `python -m tests.integration.test_templates`.
"""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import functools
import itertools
import json
import re
import tempfile
from pathlib import Path
from random import Random

import pytest
from jinja2 import TemplateError

from agl_ray.llm_proxy.chat import ChatRequest
from agl_ray.llm_proxy.prompts import grammar_for, prompt_text, read_reply, reply_stream
from agl_ray.model.chat import ChatCodec, Prompt
from agl_ray.model.chat.conversations import as_calls
from agl_ray.model.chat.template import after, unescaped
from agl_ray.types.calls import Reply
from tests.support.templates import (
    EOS,
    NAMES,
    TOOLS,
    added_up,
    as_added_up,
    random_reply,
    results,
    tool_call,
    write_template_model,
)

PAGE = Path(__file__).parents[2] / "docs/models.md"
QUICK = ("qwen3_6", "gptoss")
USER = {"role": "user", "content": "What now?"}
# What each family is published to write, by the start of its templates' names: its tool format, and the tokens that
# end an answer and a call. The longest match counts, and None stands for the format that we add.
CHATML = ("<|im_end|>", "<|im_end|>")
EXPECTED = {
    "cohere": (None, *["<|END_OF_TURN_TOKEN|>"] * 2),
    "deepseek_r1": (None, *["<｜end▁of▁sentence｜>"] * 2),
    "deepseekv3": ("DeepSeek V3", *["<｜end▁of▁sentence｜>"] * 2),
    "deepseekv3_v3": (None, *["<｜end▁of▁sentence｜>"] * 2),
    "deepseekv3_v5": ("DeepSeek V3.1", *["<｜end▁of▁sentence｜>"] * 2),
    "deepseekv3_v6": ("DeepSeek V3.1", *["<｜end▁of▁sentence｜>"] * 2),
    "deepseekv4": ("DeepSeek DSML", *["<｜end▁of▁sentence｜>"] * 2),
    "gemma": (None, "<end_of_turn>", "<end_of_turn>"),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], ("Gemma", "<turn|>", "<|tool_response>")),
    **dict.fromkeys(["gemma4_v2", "gemma4_v6"], ("Gemma", "<turn|>", "<turn|>")),
    "glm": ("GLM XML", "<|user|>", "<|observation|>"),
    "gptoss": ("Harmony", "<|return|>", "<|call|>"),
    **dict.fromkeys(["idefics", "smolvlm"], (None, "<end_of_utterance>", "<end_of_utterance>")),
    "inkling": (None, *["<|content_model_end_sampling|>"] * 2),
    "laguna": ("GLM XML", "</assistant>", "</assistant>"),
    **dict.fromkeys(["lfm2", "phi4", "qwen2", "smollm2"], (None, *CHATML)),
    **dict.fromkeys(["llama3", "llama3_1_v2"], (None, "<|eot_id|>", "<|eot_id|>")),
    "muse": (None, "<|eot|>", "<|eot|>"),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("Llama JSON", "<|eot_id|>", "<|eot_id|>")),
    **dict.fromkeys(["mistral", "olmo3"], (None, EOS, EOS)),
    "llava": (None, "</s>", "</s>"),
    **dict.fromkeys(["mistral_large", "mistral_medium"], ("Mistral", EOS, EOS)),
    **dict.fromkeys(["nemotron", "qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder"], ("Qwen XML", *CHATML)),
    **dict.fromkeys(["phi3", "phi4_mini"], (None, "<|end|>", "<|end|>")),
    **dict.fromkeys(["qwen2_5", "qwen3"], ("Hermes JSON", *CHATML)),
    "qwen2_5_vl": (None, *CHATML),
}
ROLE_ORDERS = [
    *itertools.product("suact", repeat=1),
    *itertools.product("suact", repeat=2),
    *("sdu", "dsu", "uasu", "uuaau", "ucu", "uCu", "uCsu", "uxu", "uxa", "ubu", "uaCau", "utau", "uccu"),
]


class Model:
    """One template, and the replies that every property is tried on."""

    def __init__(self, folder, name):
        self.name, self.random = name, Random(name)
        self.tokenizer = write_template_model(folder, name)
        self.codec = ChatCodec(folder)
        self.template, self.traits = self.codec.template, self.codec.template.traits
        self.format, self.turn_end, self.call_end = EXPECTED[max(filter(name.startswith, EXPECTED), key=len)]
        self.options = {"enable_thinking": True} if self.traits.thinking_switch else {}
        thinks, most = self.template.thinks, 2 if self.traits.calls.are_parallel else 1
        self.replies = [
            random_reply(self.random, thinks, True, 0),
            random_reply(self.random, False, True, 0),
            random_reply(self.random, thinks, False, 1, delimiters=False),
            # Llama's call is the whole reply, so no text can stand beside it.
            random_reply(self.random, thinks, self.format != "Llama JSON", most),
        ]
        self.request = self.ask([USER])
        self.prompt = self.prompt_of(self.request)
        self.written = [self.write([USER, reply]).output_ids.tolist() for reply in self.replies]

    def ask(self, messages, **fields):
        return ChatRequest(messages, tools=TOOLS, template_options=self.options, **fields)

    def prompt_of(self, request):
        text = prompt_text(self.codec, request, {}, {})
        return Prompt(unescaped(text), self.codec.encode(text), request.messages)

    def write(self, messages):
        tools = [tool.as_openai() for tool in TOOLS]
        return as_calls(self.codec, {"messages": messages, "tools": tools, "chat_template_kwargs": self.options})[
            -1
        ].call

    def read(self, ids, request=None, prompt=None):
        notices = {}
        reply = Reply(ids, [0.0] * len(ids), "stop")
        return read_reply(self.codec, request or self.request, prompt or self.prompt, reply, notices).message, notices

    def by_transformers(self, messages, add_generation_prompt):
        """The template's own text, with none of our fitting of messages."""

        def plain(message):
            if "reasoning_content" in message:
                message = message | {self.traits.reasoning_key or "reasoning_content": message["reasoning_content"]}
            if "tool_calls" in message and not self.traits.calls.takes_json_text:
                message = json.loads(json.dumps(message))
                for call in message["tool_calls"]:
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            return message

        switch = self.traits.thinking_switch
        text = self.tokenizer.apply_chat_template(
            [plain(message) for message in messages],
            tools=[tool.as_openai() for tool in TOOLS],
            chat_template=self.template.source,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self.options | ({switch[0]: switch[1]} if switch else {}),
        )
        return text.partition(USER["content"])[2]


def meaning(message):
    calls = [call["function"] for call in message.get("tool_calls", [])]
    arguments = [(call["name"], json.dumps(json.loads(call["arguments"]), sort_keys=True)) for call in calls]
    return message.get("reasoning_content", ""), message["content"], arguments


def round_trip(model):
    assert (model.traits.calls.parser.name if model.traits.writes_calls else None) == model.format
    for reply, ids in zip(model.replies, model.written, strict=True):
        message, notices = model.read(ids)
        assert (meaning(message), notices) == (meaning(reply), {})


def nothing_is_lost(model):
    random = model.random
    for order in [*ROLE_ORDERS, *(random.choices("sduactCxb", k=7) for _ in range(4))]:
        texts = []

        def text(texts=texts):
            texts.append(f"piece{len(texts)}z")
            return texts[-1]

        messages = []
        for kind in order:
            if kind in "sdu":
                role = {"s": "system", "d": "developer", "u": "user"}[kind]
                messages.append({"role": role, "content": text()} | ({"name": text()} if random.random() < 0.3 else {}))
            elif kind == "a":
                messages.append({"role": "assistant", "content": text()})
            elif kind == "t":  # a result whose call is no longer in the history
                messages.append({"role": "tool", "tool_call_id": "call_gone", "content": text()})
            else:  # a call; two calls beside text; a call with no result; a call that is cut short
                arguments = [
                    f'{{"text": "{text()}' if kind == "b" else {"text": text()} for _ in range(1 + (kind == "C"))
                ]
                calls = [tool_call("run-job", each, f"call_{len(texts)}_{n}") for n, each in enumerate(arguments)]
                messages.append({"role": "assistant", "content": text() if kind == "C" else "", "tool_calls": calls})
                if kind != "x":
                    messages += [{"role": "tool", "tool_call_id": call["id"], "content": text()} for call in calls]
        prompt = model.template.render(messages, TOOLS)
        wanted = [*texts, "Runs a job.", "Waits a while.", "Any words.", "3.11"]
        assert [each for each in wanted if each not in prompt] == [], ("".join(order), prompt[-300:])


def turns_extend(model):
    """Returns the kinds of turn after which the template itself writes the history differently."""
    forks = set()
    for reply, ids in zip(model.replies, model.written, strict=True):
        message, _ = model.read(ids)
        later = [USER, message, *(results(message) or [{"role": "user", "content": "Go on."}])]
        text = prompt_text(model.codec, model.ask(later), {}, {})
        transcript = model.codec.transcript(model.prompt, Reply(ids, [], "stop"))
        if model.codec.find_continued(unescaped(text), {1: transcript}):
            sampled = [*model.prompt.ids, *ids]
            extended = model.codec.extend(
                model.codec.encode(model.codec.decode(sampled)), after(text, transcript.length)
            )
            assert model.codec.decode(extended) == unescaped(text)
            continue
        forks.add("calls" if "tool_calls" in reply else "reasoning" if "reasoning_content" in reply else "answers")
        own = model.by_transformers([USER], True) + model.codec.decode(ids)
        try:
            assert not model.by_transformers(later, True).startswith(own), "the fork is our doing"
        except TemplateError as error:  # gpt-oss refuses text beside a call
            assert "Cannot pass both content and thinking" in str(error), error
    return forks


def a_turn_ends(model):
    ends = {model.turn_end, model.call_end, EOS}
    if model.name.startswith("olmo3"):  # it ends every turn but the last with this
        ends.add("<|im_end|>")
    assert {model.codec.decode([token]) for token in model.codec.stop_ids} == ends
    for reply, ids in zip(model.replies, model.written, strict=True):
        assert model.codec.decode(ids[-1:]) == (model.call_end if "tool_calls" in reply else model.turn_end)
        assert not set(ids[:-1]) & set(model.codec.stop_ids)


def sft_targets(model):
    """Returns whether a target had to differ from the template's text, which lacks part of the reply or its prompt."""
    differs, asked = False, model.by_transformers([USER], True)
    assert model.write([USER, model.replies[0]]).prompt_ids.tolist() == model.prompt.ids.tolist()
    for reply, ids in zip(model.replies, model.written, strict=True):
        try:
            own = model.by_transformers([USER, reply], False)
        except TemplateError as error:  # gpt-oss refuses text beside a call
            assert "Cannot pass both content and thinking" in str(error)
            own = ""
        end = model.codec.decode(ids[-1:])
        body = own.removeprefix(asked).partition(end)[0]
        is_whole = reply.get("reasoning_content", "") in body and reply["content"] in body
        is_open = model.template.markup.is_in_thought(asked) and model.template.markup.thought_end not in body
        is_late = "tool_calls" in reply and reply["content"] and not model.traits.takes_text_beside_calls
        if own.startswith(asked) and is_whole and not is_open and not is_late:
            assert model.codec.decode(ids) == body + end
        else:
            differs = True
    # Later replies of a longer trace must mean the same as well.
    trace = [USER, model.replies[2], *results(model.replies[2]), model.replies[2], *results(model.replies[2])]
    replies = [*model.replies[:2], model.replies[3], random_reply(model.random, False, False, 1)]
    for history, reply in itertools.product((trace, [*trace, model.replies[1], USER]), replies):
        call = model.write([*(each | {"weight": 0} for each in history), reply])
        prompt = model.prompt_of(model.ask(history))
        assert call.prompt_ids.tolist() == prompt.ids.tolist()
        message, notices = model.read(call.output_ids.tolist(), prompt=prompt)
        assert (meaning(message), notices) == (meaning(reply), {})
    return differs


def forced_calls(model):
    grammar = grammar_for(model.codec, model.ask([USER], tool_choice="required"), model.prompt)
    # Delimiters are left out, since a grammar ends a bare value at the first closing tag.
    reply = random_reply(model.random, model.template.thinks, False, 1 + model.traits.calls.are_parallel, False)
    # The grammar has the keys in the schema's order.
    order = list(TOOLS[0].parameters["properties"])
    arguments = json.loads(reply["tool_calls"][0]["function"]["arguments"])
    reply["tool_calls"][0] = tool_call("run-job", {key: arguments[key] for key in order})
    ids = model.write([USER, reply]).output_ids.tolist()
    matcher = model.codec.grammars.matcher(grammar)
    allowed = matcher.validate_tokens(ids)
    assert allowed == len(ids), model.codec.decode(ids[: allowed + 1])[-80:]
    assert matcher.validate_tokens(model.written[0]) < len(model.written[0])


def streaming(model):
    """One id at a time is the finest split. A feed of several ids is tried at random places."""
    stop = "end</never>"
    for ids, stops in [*((ids, [stop]) for ids in model.written), (model.written[0], ["nd", stop])]:
        request = model.ask([USER], stops=stops)
        for size in (1, model.random.randrange(2, 30)):
            stream = reply_stream(model.codec, request, model.prompt)
            deltas = [delta for at in range(0, len(ids), size) for delta in stream.feed(ids[at : at + size])]
            message, _ = model.read(ids, request)
            assert stream.has_ended
            assert added_up(deltas + stream.finish()) == as_added_up(message)
            if "tool_calls" not in message and stops == [stop]:
                assert added_up(deltas) == as_added_up(message), "text was held back to the end"
    for ids in model.written:
        text = model.codec.decode(ids[:-1])
        whole = model.template.parse(model.prompt.text, text, TOOLS)
        for place in range(len(text) if model.name in EVERY_SPLIT else 0):
            parser = model.template.reply_parser(model.prompt.text, TOOLS)
            parser.feed(text[:place]), parser.feed(text[place:])
            assert parser.finish()[1] == whole


# The parser depends only on the markup and the tool format, and these have each pair that a family uses.
EVERY_SPLIT = {
    *("qwen3", "qwen3_6", "qwen3_coder", "qwen2_5", "gptoss", "glm4moe", "glm5", "deepseekv3", "deepseekv3_v6"),
    *("deepseekv4_1_flash", "gemma4_v5", "llama3_1", "mistral_large_4", "muse_spark", "inkling", "cohere2"),
}


PROPERTIES = (round_trip, nothing_is_lost, turns_extend, a_turn_ends, sft_targets, forced_calls, streaming)


@functools.cache
def table_cells(name):
    """Checks every property, and returns what the table says of the template."""
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), name)
        found = {check: check(model) for check in PROPERTIES}
    traits = model.traits
    fitted = {
        "tools described": traits.preamble,
        "schemas repeated": not traits.shows_whole_schemas,
        "system merged": not traits.takes_any_system,
        "turns merged": traits.must_alternate,
        "one call a turn": not traits.calls.are_parallel,
        "text moved": not traits.takes_text_beside_calls,
        "targets completed": found[sft_targets],
    }
    forks = ", ".join(sorted(found[turns_extend])) or "never"
    changes = ", ".join(note for note, applies in fitted.items() if applies) or "none"
    return model.format or "ours", traits.markup.name, forks, changes


def table():
    rows = {}
    for name in NAMES:
        rows.setdefault((re.match("[a-z]+", name)[0], *table_cells(name)), []).append(f"`{name}`")
    lines = [f"| {', '.join(names)} | {' | '.join(cells[1:])} |" for cells, names in rows.items()]
    return "\n".join(
        ["| Templates | Tool calls | Reasoning | Forks after | Adjustments |", "|---|---|---|---|---|", *lines]
    )


def page_with_table():
    return re.sub(r"(?m)^\| Templates .*(\n\|.*)*", lambda _: table(), PAGE.read_text())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_the_template_has_every_property(name):
    table_cells(name)


@pytest.mark.slow
def test_the_table_of_families_is_current():
    assert PAGE.read_text() == page_with_table(), "Run `python -m tests.integration.test_templates`."


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
