"""Input that is too large, or that YAML would misread."""

import json
import subprocess
import sys
import threading
from contextlib import closing, suppress
from dataclasses import replace

import httpx
import numpy as np
import pytest
from hypothesis import given, strategies as st

import agl_ray as agl
from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.tool_parsers import TOOL_PARSERS
from agl_ray.runs.folder import RunFolder
from agl_ray.store import queries
from agl_ray.store.base import OPERATIONS
from agl_ray.store.routes import store_app
from agl_ray.types.calls import Tool
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import HttpServer
from tests.support import agents
from tests.support.configs import load_config
from tests.support.episodes import HELLO
from tests.support.runs import AGL
from tests.support.scripted import earning, play_step, record

MODEL = "model: {name: m}\n"
BOMBS = {
    "references": "variables:\n  v0: lol\n" + "".join(f"  v{n + 1}: {f'${{variables.v{n}}}' * 10}\n" for n in range(9)),
    "relative references": "variables:\n  v0: [1]\n"
    + "".join(f"  v{n + 1}: {[f'${{..v{n}}}'] * 10}\n" for n in range(9)),
    "aliases": "variables:\n  v0: &v0 [1]\n" + "".join(f"  v{n + 1}: &v{n + 1} [{f'*v{n},' * 10}]\n" for n in range(9)),
}


def config_of(tmp_path, text, *overrides):
    (tmp_path / "c.yaml").write_text(MODEL + text)
    return load_config(tmp_path / "c.yaml", overrides)


@pytest.mark.slow
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_config_that_would_explode_is_refused_under_a_cap_on_memory_and_time(tmp_path, bomb):
    (tmp_path / "c.yaml").write_text(MODEL + BOMBS[bomb])
    load = "import sys; from tests.support.configs import load_config; load_config(sys.argv[1])"
    command = ["prlimit", f"--data={2**29}", "--cpu=20", sys.executable, "-c", load, tmp_path / "c.yaml"]
    assert "InputError: With its" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_config_reads_as_it_was_meant(tmp_path):
    text = "train.steps: 3\ntrain: {lr: 0.10}\nagent: [echo, no, 3.10]\ncommand: {env: {A: NO}}\n"
    config = config_of(tmp_path, text + "agent_config: {a: 'NO', b: 1.0, c: true, d: 0.50, e: '\\${price}'}")
    assert (config.train.steps, config.train.lr) == (3, 0.1)
    assert (config.agent, config.command.env) == (["echo", "no", "3.10"], {"A": "NO"})
    assert config.agent_config == {"a": "NO", "b": 1.0, "c": True, "d": 0.5, "e": "${price}"}


@pytest.mark.parametrize(
    ("text", "overrides", "said"),
    [
        ("agent_config: {countries: [SE, NO]}", [], "agent_config.countries: YAML would read NO as false"),
        ("", ["agent_config.version=1.10"], "would read 1.10 as 1.1"),
        ("agent_config: {prompt: 'It costs ${price}.'}", [], r"agent_config.prompt: .* write `\\\$\{`"),
        ("train.steps: 3\ntrain: {steps: 4}", [], "Keep one of the two"),
        ("variables: {a: '${variables.b}', b: '${variables.a}'}", [], "leads back to itself"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, overrides, said):
    with pytest.raises(agl.InputError, match=said):
        config_of(tmp_path, text, *overrides)


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


@given(
    texts_of("train", "steps", "agent", "agent_config", "model", "algorithm", "name", ".", "[", "]", "0", "+"),
    texts_of("${", "}", "{", "[", "]", ": ", ",", "'", '"', "&a ", "*a", "!!int ", "? ", "007", "no", "\n", "???", "1"),
)
def test_any_override_is_taken_or_refused_with_a_message(key, value):
    with suppress(agl.InputError):
        assert isinstance(load_config({"model": {"name": "m"}}, [f"{key}={value}"]).train.steps, int)


@given(
    st.sampled_from(TOOL_PARSERS),
    texts_of(
        *(
            "<tool_call>",
            "</tool_call>",
            "<function=f>",
            "</function>",
            "<parameter=a>",
            "</parameter>",
            "\n",
            "[" * 999,
        ),
        *("{", "}", '"name": "f"', ', "arguments": ', ', "parameters": ', '{"a": 1}', "NaN", '"\\ud800"', "1e999"),
    ),
)
def test_any_reply_is_read_as_calls_with_json_arguments_or_said_to_be_broken(parser, text):
    tools = [Tool("f", "", {"type": "object", "properties": {"a": {"type": "number"}}})]
    with suppress(ValueError):
        for call in parser.read(text, tools)[1]:
            assert isinstance(json.loads(call.arguments, parse_constant=pytest.fail), dict) and call.end <= len(text)


HUGE = [{"role": "user", "content": "hello " * 700_000}]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": HUGE}),
        ("chat/completions", {"messages": HELLO, "train_messages": HUGE}),
        ("messages", {"messages": HUGE, "max_tokens": 1}),
        ("messages/count_tokens", {"messages": HUGE}),
        ("responses", {"input": HUGE}),
        ("completions", {"prompt": HUGE[0]["content"]}),
    ],
)
async def test_a_huge_request_is_refused_off_the_loop_and_mostly_unread(episode, monkeypatch, route, body):
    encode, read = ChatCodec.encode, []

    def watched(codec, text, *images):
        read.append((len(text), threading.current_thread().name))
        return encode(codec, text, *images)

    monkeypatch.setattr(ChatCodec, "encode", watched)
    async with episode() as running, httpx.AsyncClient(trust_env=False, timeout=60) as client:
        response = await client.post(f"{running.client.base_url}{route}", json={"model": "any"} | body)
    assert response.status_code == 400 and "more than 512" in response.text
    assert sum(length for length, _ in read) < 100_000 and all(name.startswith("asyncio_") for _, name in read)


@pytest.mark.slow
def test_a_long_text_is_counted_only_until_it_cannot_fit(tiny):
    codec = ChatCodec(tiny())
    codec.longest_token = 10**6  # as good as a real vocabulary's, whose longest tokens rule nothing out
    assert codec.is_far_too_long("hello " * 700_000) and not codec.is_far_too_long("hello " * 100)


@pytest.mark.slow
@pytest.mark.anyio
async def test_an_export_holds_a_bounded_number_of_tokens_and_misses_no_rollout(fit, exported, monkeypatch):
    await fit(agents.letters)
    everything, page, sizes = exported(), OPERATIONS["get_rollout_views"], []

    def watched(*arguments):
        sizes.append(len(rows := list(page(*arguments))))
        return rows

    monkeypatch.setattr(queries, "_TOKENS_PER_PAGE", 1)
    monkeypatch.setitem(OPERATIONS, "get_rollout_views", watched)
    assert exported() == everything and max(sizes) == 1


@pytest.mark.slow
@pytest.mark.anyio
async def test_long_episodes_are_exported_under_a_cap_on_memory(tmp_path):
    def play(task, member):
        turns = [record(number, HELLO, "a") for number in range(1, 31)]
        prompts = (np.arange(1000, 1000 + 200 * number, dtype=np.int32) for number in range(1, 31))
        grown = [
            replace(each, call=replace(each.call, prompt_ids=ids)) for each, ids in zip(turns, prompts, strict=True)
        ]
        return grown, earning(1.0)

    with (run := RunFolder(tmp_path / "run")).claim(), closing(agl.SqliteLightningStore(run.store)) as store:
        await play_step(store, run.id, 1, list(range(100)), play)
    # All of their 18 million prompt ids at once would take 700 MiB.
    export = [*AGL, "export", run.path, "--rollouts", "/dev/null"]
    ran = subprocess.run(["prlimit", f"--data={400 * 2**20}", *export], capture_output=True, text=True)
    assert "Wrote 200 rollouts" in ran.stdout, ran.stderr


@pytest.mark.anyio
async def test_the_rest_routes_answer_in_json_even_with_nan(store):
    await store.enqueue_rollout("a", metadata={"score": float("nan")})
    server = HttpServer(store_app(store), LOOPBACK, 0, "store")
    text = httpx.get(f"{server.url}/v1/agl/rollouts", trust_env=False).text
    server.stop()
    assert json.loads(text, parse_constant=pytest.fail)["items"][0]["metadata"] == {"score": "NaN"}
