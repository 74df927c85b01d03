"""`agl host`, and the `vllm serve` line of a model card."""

import asyncio
import json
import os
import re
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest
import torch

from agl_ray.cli.export import export_run
from agl_ray.model.chat import ChatCodec
from tests.integration.test_dev_and_eval import run
from tests.support import agents
from tests.support.models import plain_model
from tests.support.runs import AGL, free_port, is_running, started, wait_until

HELLO = [{"role": "user", "content": "hello there"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


@contextmanager
def client_of(command, log, **options):
    def is_up():
        assert is_running(process), log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/models", trust_env=False).is_success

    url = f"http://127.0.0.1:{(port := free_port())}/v1"
    with started([*command, "--port", port], log, **options) as process:
        wait_until(is_up)
        with openai.OpenAI(base_url=url, api_key="anything", max_retries=0) as client:
            yield client


def reply(client, messages=HELLO, **options):
    return client.chat.completions.create(model="policy", messages=messages, **options)


def text(client, **options):
    return reply(client, **options).choices[0].message.content


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.full)])
def test_a_run_is_served_in_every_format_as_it_was_validated_and_nothing_is_written(fit, exported, tmp_path, rank):
    import anthropic

    settings = "train.lr=1e-2", "train.steps=2", "sampler.val_temperature=0", f"model.lora_rank={rank}"
    asyncio.run(fit(agents.letters, *settings, val=["hello there"]))
    before, validated = (each["calls"][0]["text"] for each in exported() if each["mode"] == "val")
    files = {path: path.stat().st_mtime for path in (tmp_path / "run").rglob("*")}
    with client_of([*AGL, "host", tmp_path / "run"], tmp_path / "log") as client:
        assert text(client) == validated != before
        assert client.responses.create(model="any", input="hello there").output_text == validated
        with anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="any") as other:
            assert other.messages.create(model="any", max_tokens=6, messages=HELLO).content[0].text == validated
        assert "".join(each.choices[0].delta.content or "" for each in reply(client, stream=True)) == validated

        assert reply(client, max_tokens=20, logit_bias={"9": 100}).usage.completion_tokens == 20
        seeded = [text(client, temperature=2, seed=seed) for seed in (1, 1, 2)]
        assert seeded[0] == seeded[1] != seeded[2]
        assert text(client, temperature=2, top_p=0) == text(client, temperature=2, extra_body={"top_k": 1}) == validated
        forced = reply(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=200)
        assert forced.choices[0].message.tool_calls[0].function.name == "look"
        for bad in ({"top_p": 2}, {"logit_bias": {"999999": 1}}):
            with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
                reply(client, **bad)
    assert files == {path: path.stat().st_mtime for path in (tmp_path / "run").rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["--step", "best"], "is no run"), (["train.lr=1"], "takes only"), (["--host", "0.0.0.0"], "AGL_TOKEN")],
)
def test_bad_input_is_refused_before_the_model_is_read(arguments, said):
    result = run("host", "never/fetched", *arguments)
    assert result.exit_code == 2 and said in result.stderr


def teach_a_tool_call(model, folder):
    """Writes a copy of the model that answers HELLO and TOOLS with a call, unforced."""
    from agl_ray.types.calls import Tool

    codec, net = ChatCodec(model), plain_model(model).requires_grad_()
    prompt = codec.encode(codec.template.render(HELLO, [Tool(**TOOLS[0]["function"], description="")])).tolist()
    answer = [*codec.encode('<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>').tolist(), codec.stop_ids[0]]
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(150):
        net(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    net.save_pretrained(folder)
    codec.save(folder, 1.0, None)
    return folder


def vllm_on_this_machine(tmp_path):
    """The further options and the environment that `vllm serve` needs."""
    version = pytest.importorskip("vllm").__version__.partition("+")[0] + ("" if torch.cuda.is_available() else "+cpu")
    # Its command looks up the version of the package `vllm`, and the CPU build's package has another name.
    (metadata := tmp_path / "packages/vllm.dist-info/METADATA").parent.mkdir(parents=True)
    metadata.write_text(f"Name: vllm\nVersion: {version}\n")
    on_a_cpu = (
        [] if torch.cuda.is_available() else ["--enforce-eager", "--kv-cache-memory-bytes", 2**28, "--block-size", 32]
    )
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment["PYTHONPATH"] = str(tmp_path / "packages")
    return on_a_cpu, environment


@pytest.mark.vllm
def test_the_vllm_line_of_the_model_card_behaves_like_agl_host(fit, tmp_path):
    on_a_cpu, environment = vllm_on_this_machine(tmp_path)
    taught = teach_a_tool_call(fit.model, tmp_path / "taught")
    asyncio.run(fit(agents.letters, f"model.name={taught}", "train.lr=1e-5", "sampler.val_temperature=0"))
    export_run(tmp_path / "run", folder := tmp_path / "model", None)
    (line,) = re.findall(r"^vllm serve .*", (folder / "README.md").read_text(), re.MULTILINE)

    answers = []
    for command in ([*line.split(), *on_a_cpu], [*AGL, "host", ".", "sampler.engine=torch"]):
        with client_of(command, tmp_path / "log", cwd=folder, env=environment) as client:
            called = reply(client, tools=TOOLS, max_tokens=80)
            call = called.choices[0].message.tool_calls[0]
            history = [*HELLO, called.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "blue"}]
            others = (
                reply(client),
                reply(client, history, tools=TOOLS, tool_choice="none"),
                reply(client, frequency_penalty=2),
            )
            seen = [
                (each.usage.prompt_tokens, each.usage.completion_tokens, each.choices[0].message.content)
                for each in others
            ]
            answers.append((call.function.name, json.loads(call.function.arguments), called.usage.total_tokens, seen))
    assert answers[0] == answers[1] and answers[0][:2] == ("look", {})
