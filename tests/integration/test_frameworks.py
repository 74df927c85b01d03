"""The examples in recipes/sdks for DSPy, Pydantic AI and smolagents, with an engine that calls their tool."""

import json

import pytest
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.litagent.source import AgentName, resolve_agent
from tests.support.episodes import saying
from tests.support.runs import ROOT

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call>'
FINAL = '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "42"}}\n</tool_call>'


def dspy_call(name, **arguments):
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>\nHm.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


DSPY = [dspy_call("add", a=20, b=22), dspy_call("submit", answer="42")]


@pytest.mark.parametrize(
    ("name", "replies", "result", "forks"),
    [
        ("dspy", DSPY, "<tool_response>\n42\n</tool_response>", True),  # it rewrites each text as a call
        ("pydantic_ai", [ADD, "It is 42."], "<tool_response>\n42\n</tool_response>", False),
        ("smolagents", [ADD, FINAL], "Observation:\n42", True),  # it rewrites each call as text
    ],
    ids=["dspy", "pydantic_ai", "smolagents"],
)
async def test_an_example_runs_its_tool_and_earns_its_reward(
    episode, shaped, store, monkeypatch, tmp_path, name, replies, result, forks
):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy"))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or DSPy's LiteLLM would download its price list
    tokenizer = AutoTokenizer.from_pretrained(shaped("qwen3"))
    runner = agl.LitAgentRunner(agl.AgentOpsTracer())
    runner.init(resolve_agent(AgentName(f"with_{name}.py:solve", (ROOT / "recipes/sdks",))))
    runner.init_worker(0, store)
    async with episode(saying(tokenizer, *replies), shaped("qwen3"), max_tokens=400) as one:
        llm = agl.ProxyLLM(endpoint=f"{one.root}/v1", model="tiny", api_key="unused")
        rollout = await runner.step({"question": "20 + 22?", "answer": "42"}, resources={"main_llm": llm})
    _, second = await store.get_calls(rollout.rollout_id, rollout.attempt.attempt_id)
    assert result in tokenizer.decode(second.call.prompt_ids)
    assert second.forked == forks
    triplets = agl.TracerTraceToTriplet()(await store.query_spans(rollout.rollout_id))
    assert [triplet.reward for triplet in triplets] == [None, 1]
