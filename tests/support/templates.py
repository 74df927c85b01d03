"""The chat templates that TRL ships, each with a tiny tokenizer, and seeded conversations to try on them."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import functools
import importlib.util
import json
import re
from pathlib import Path

from transformers import AutoConfig

from agl_ray.types.calls import Tool
from tests.support.models import tiny_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# A `_training` file is TRL's own edit of the template beside it, which no model is published with.
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
EOS = "<|tiny_eos|>"  # no template spells it, so the end of a turn must be found from the template
_CONTROL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜(?!DSML)[^｜<>]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>|</s>"
)
_TAGS = re.compile(r"</?(?:think|tool_call|arg_key|arg_value)>")
_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any words."},
        "digits": {"type": "string"},
        "version": {"$ref": "#/$defs/Version"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "limit": {"oneOf": [{"type": "number"}, {"type": "null"}]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", "2"]},
        "nested": {"type": "object"},
    },
    "$defs": {"Version": {"type": "string", "enum": ["3.10", "3.11"]}},
}
TOOLS = [Tool("run-job", "Runs a job.", _SCHEMA), Tool("wait", "Waits a while.", {"type": "object", "properties": {}})]
_WORDS = ["Köln", "日本", "🙂", "a<b", "x > y", '"quoted"', "it's", "{x: 1}", "a,b", "back\\slash", "two\nlines", "7"]
_DELIMITERS = ["</tool_call>", "</parameter>", "</arg_value>", "</function>", "<tool_call>", "```", "}", "]"]
_base_tokenizer = functools.cache(tiny_tokenizer)


def write_template_model(folder, name):
    """A model without weights. As in the real ones, the template's markers are tokens of their own."""
    tokenizer = type(_base_tokenizer())(tokenizer_object=_base_tokenizer().backend_tokenizer)
    tokenizer.chat_template = source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"eos_token": EOS, "bos_token": "<|tiny_bos|>"})
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(source))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_TAGS.findall(source))))
    tokenizer.save_pretrained(folder)
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2**15, **ends).save_pretrained(
        folder
    )
    return tokenizer


def words(random, *extra):
    return " ".join([f"w{random.randrange(10**6)}", *random.sample(_WORDS, 3), *extra, "end"])


def tool_call(name, arguments, call_id="call_0123456789abcdef"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def random_reply(random, thinks, has_text, calls, delimiters=True):
    message = {"role": "assistant", "content": words(random) if has_text else ""}
    if thinks:
        message["reasoning_content"] = words(random)
    arguments = {
        "count": random.randrange(-9, 99),
        "digits": random.choice(["007", "12", "1e3", "true", "null", "[1]"]),
        "flag": random.random() < 0.5,
        "level": random.choice("12"),
        "limit": random.choice([None, 2.5]),
        "nested": {"a-b": [1, None, True, {"c": words(random)}], "d": {}},
        "note": random.choice([None, "5"]),
        "text": random.choice(["", "  ", "\n"]) + words(random, *(_DELIMITERS if delimiters else [])) + "\n",
        "version": "3.10",
    }
    made = [("run-job", arguments), ("wait", {})][:calls]
    if made:
        message["tool_calls"] = [tool_call(*call, f"call_{random.getrandbits(64):016x}") for call in made]
    return message


def results(message):
    calls = message.get("tool_calls", [])
    return [{"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"} for call in calls]


def added_up(deltas):
    def joined(kind):
        return "".join(delta.text for delta in deltas if delta.kind == kind)

    calls = [delta.text for delta in deltas if delta.kind in ("call", "arguments")]
    return joined("reasoning"), joined("content"), calls


def as_added_up(message):
    calls = [call["function"][key] for call in message.get("tool_calls", []) for key in ("name", "arguments")]
    return message.get("reasoning_content", ""), message["content"], calls
