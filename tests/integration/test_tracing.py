"""Tracers, adapters, and the proxy in front of hosted models."""

import asyncio
import json
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from langchain_core.runnables import RunnableLambda
from opentelemetry import trace

import agl_ray as agl
from tests.support.runs import free_port
from tests.support.upstream import TOOL, upstream

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def backend():
    with upstream() as server:
        yield server


@pytest.fixture
def spans_of(store, backend):
    async def spans_of(function, tracer=None, llm=None):
        runner = agl.LitAgentRunner(tracer or agl.AgentOpsTracer())
        with runner.run_context(agent=agl.rollout(function), store=store):
            rollout = await runner.step("task", resources={"llm": llm or agl.LLM(endpoint=backend.url, model="m")})
        return await store.query_spans(rollout.rollout_id)

    return spans_of


@pytest.fixture
def proxied(store, backend):
    @asynccontextmanager
    async def proxied(*more, **options):
        proxy = agl.LLMProxy(model_list=[backend.entry, *more], store=store, **options)
        await proxy.start()
        try:
            yield proxy
        finally:
            await proxy.stop()

    return proxied


def chat(llm, text="hi", **options):
    client = openai.OpenAI(base_url=llm.endpoint, api_key="dummy", max_retries=0)
    return client.chat.completions.create(
        **{"model": llm.model, "messages": [{"role": "user", "content": text}]} | options
    )


def said(triplets):
    return [(each.prompt["raw_content"][0]["content"], each.reward) for each in triplets]


async def test_concurrent_rollouts_keep_their_own_spans_and_calls(store, backend):
    barrier = threading.Barrier(8, timeout=30)

    @agl.rollout
    def agent(task, llm):
        with trace.get_tracer("mine").start_as_current_span(f"work {task}"):
            barrier.wait()
            chat(llm, task)

    await store.add_resources({"llm": agl.LLM(endpoint=backend.url, model="m")})
    rollouts = [await store.enqueue_rollout(str(n)) for n in range(8)]
    with agl.LitAgentRunner(agl.AgentOpsTracer(), 8, concurrency=8).run_context(agent=agent, store=store) as runner:
        await runner.iter()
    for rollout in rollouts:
        call, work = await store.query_spans(rollout.rollout_id)
        assert (work.name, call.parent_id) == (f"work {rollout.input}", work.span_id)
        assert call.attributes["gen_ai.prompt.0.content"] == rollout.input


@pytest.mark.parametrize(
    ("tracer", "names"),
    [
        (agl.DummyTracer, ["agentlightning.annotation"]),
        (agl.OtelTracer, ["agentlightning.message", "mine", "agentlightning.annotation"]),
        (agl.AgentOpsTracer, ["openai.chat.completion", "agentlightning.message", "mine", "agentlightning.annotation"]),
    ],
)
async def test_what_each_tracer_keeps(spans_of, tracer, names):
    def agent(task, llm):
        with trace.get_tracer("mine").start_as_current_span("mine"):
            agl.emit_message(chat(llm).choices[0].message.content)
        return 1

    assert [span.name for span in await spans_of(agent, tracer())] == names


def test_a_reward_survives_a_user_who_has_turned_opentelemetry_off(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "1")
    code = """
import asyncio, agl_ray as agl
async def main(tracer):
    with tracer.lifespan():
        async with tracer.trace_context():
            agl.emit_reward(3, attributes={"more": 1})
        print(len(tracer.get_last_trace()[0].attributes))
asyncio.run(main(agl.OtelTracer()))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


async def test_streamed_raw_and_failed_calls(spans_of, backend):
    async def agent(task, llm):
        assert "".join(chunk.choices[0].delta.content for chunk in chat(llm, "sync", stream=True)) == "re: sync"
        completions = openai.AsyncOpenAI(base_url=llm.endpoint, api_key="dummy").chat.completions
        assert len([chunk async for chunk in await completions.create(model="m", messages=HI, stream=True)]) == 6
        assert (await completions.with_raw_response.create(model="m", messages=HI)).parse().choices
        backend.failures.append(400)
        with pytest.raises(openai.BadRequestError):
            chat(llm)

    spans = await spans_of(agent)
    assert [each["messages"][-1]["content"] for each in agl.TraceToMessages()(spans)] == [
        "re: sync",
        "re: hi",
        "re: hi",
    ]
    assert (len(agl.TracerTraceToTriplet()(spans)), spans[-1].status.status_code) == (3, "ERROR")


async def test_tools_and_images_come_back_in_openais_format(spans_of):
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    sent = []

    def agent(task, llm):
        reply = chat(llm, messages=asked, tools=[TOOL]).choices[0].message
        sent.extend([*asked, {"content": None} | reply.model_dump(exclude_none=True)])
        sent.append({"role": "tool", "content": "2", "tool_call_id": reply.tool_calls[0].id})
        chat(llm, messages=sent, tools=[TOOL])

    spans = await spans_of(agent)
    first, second = agl.TraceToMessages()(spans)
    assert first == {"messages": sent[:2], "tools": [TOOL]}
    assert second["messages"] == [*sent, {"role": "assistant", "content": "re: 2"}]
    assert agl.TracerTraceToTriplet()(spans)[0].prompt["image_urls"] == ["data:,"]


async def test_a_second_reward_replaces_the_first_and_a_judge_is_no_call(spans_of):
    def agent(task, llm):
        chat(llm, "first")
        chat(llm, "second")
        agl.emit_reward(0.1)
        agl.reward(lambda: len(chat(llm, "judge").choices))()
        return 0.9

    spans = await spans_of(agent)
    assert said(agl.TracerTraceToTriplet()(spans)) == [("first", None), ("second", 0.9)]
    assert len(agl.TracerTraceToTriplet(exclude_llm_call_in_reward=False)(spans)) == 3


async def test_first_sibling_keeps_a_reward_among_its_parents_children(spans_of):
    def agent(task, llm):
        with agl.operation(name="outer"):
            chat(llm, "own")
            with agl.operation(name="inner"):
                chat(llm, "nested")
            agl.emit_reward(1)

    spans = await spans_of(agent)
    assert said(agl.TracerTraceToTriplet()(spans)) == [("own", None), ("nested", 1)]
    assert said(agl.TracerTraceToTriplet(reward_match="first_sibling")(spans)) == [("own", 1), ("nested", None)]


async def test_the_langchain_handler_names_the_agent_of_each_call(spans_of):
    tracer = agl.AgentOpsTracer()

    def agent(task, llm):
        write, check = (RunnableLambda(lambda _, name=name: chat(llm, name), name=name) for name in ("write", "check"))
        (write | check).invoke("", {"callbacks": [tracer.get_langchain_handler()]})

    assert said(agl.TracerTraceToTriplet(agent_match="^check")(await spans_of(agent, tracer))) == [("check", None)]


@pytest.mark.parametrize("tracer", [agl.OtelTracer, agl.AgentOpsTracer])
async def test_a_call_through_the_proxy_counts_once_and_knows_its_agent(spans_of, proxied, tracer):
    def agent(task, llm):
        for name in ("writer", "critic"):
            with agl.operation(**{"agent.name": name}):
                reply = chat(llm, name, stream=name == "critic")
                list(reply)
        return 1

    async with proxied() as proxy:
        spans = await spans_of(agent, tracer(), proxy.as_resource())
    assert sum("gen_ai.prompt.0.content" in span.attributes for span in spans) == 2
    assert said(agl.TracerTraceToTriplet(agent_match="writer")(spans)) == [("writer", 1)]
    assert [(bytes(each.response["token_ids"]), each.reward) for each in agl.LlmProxyTraceToTriplet()(spans)] == [
        (b"re: writer", None), (b"re: critic", 1)
    ]  # fmt: skip


async def test_tools_and_anthropics_client_pass_through_streamed_or_not(spans_of, proxied):
    def agent(task, llm):
        with openai.OpenAI(base_url=llm.endpoint, api_key="x").chat.completions.stream(
            model="m", messages=HI, tools=[TOOL]
        ) as stream:
            assert stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == '{"a": 1}'
        messages = anthropic.Anthropic(base_url=llm.endpoint, api_key="dummy").messages
        request = {"model": "m", "messages": HI, "max_tokens": 9}
        assert messages.create(**request).content[0].text == "re: hi"
        with messages.stream(**request, tools=[{"name": "add", "input_schema": {"type": "object"}}]) as stream:
            assert stream.get_final_message().content[-1].input == {"a": 1}
        with pytest.raises(anthropic.BadRequestError, match="there is no 'other'"):
            messages.create(**request | {"model": "other"})

    async with proxied() as proxy:
        assert len(agl.LlmProxyTraceToTriplet()(await spans_of(agent, llm=proxy.as_resource()))) == 3


async def test_retries_replicas_and_a_restart_with_other_models(proxied, backend, store):
    with upstream() as second:
        async with proxied(second.entry, num_retries=2) as proxy:
            llm = proxy.as_resource()
            for _ in range(24):
                await asyncio.to_thread(chat, llm)
            assert backend.requests and second.requests
            proxy.update_model_list([second.entry | {"model_name": "new"}])
            await proxy.restart()
            second.failures += [500]
            assert chat(llm, model="new").choices[0].message.content == "re: hi"
            second.failures += [400]
            with pytest.raises(openai.BadRequestError, match="injected"):
                chat(llm, model="new")
    assert (await store.statistics())["total_spans"] == 0  # the URL named no attempt


async def test_a_request_cannot_steer_the_proxy_or_name_an_unknown_attempt(proxied, backend):
    with upstream() as elsewhere:
        async with proxied() as proxy:
            chat(proxy.as_resource(), extra_body={"api_base": elsewhere.url, "top_k": 3})
            with pytest.raises(openai.NotFoundError):
                chat(proxy.as_resource("ro-none", "at-none"))
            with urllib.request.urlopen(f"{proxy.as_resource().endpoint}/v1/models") as response:
                assert json.load(response)["data"][0]["id"] == "m"
    assert (elsewhere.requests, [body["top_k"] for body in backend.requests]) == ([], [3])


def test_training_on_a_back_end_without_token_ids_fails_on_the_first_call():
    attempts = []

    @agl.algo
    async def trains(store, llm_proxy):
        await llm_proxy.start()
        await store.add_resources({"main_llm": llm_proxy.as_resource()})
        (rollout,) = await store.wait_for_rollouts(rollout_ids=[(await store.enqueue_rollout("hi")).rollout_id])
        attempts.append(rollout.attempt)
        await llm_proxy.stop()

    with upstream(token_ids=False) as backend:
        proxy = agl.LLMProxy(free_port(), [backend.entry])
        trainer = agl.Trainer(algorithm=trains, adapter=agl.LlmProxyTraceToTriplet, llm_proxy=proxy, strategy="shm")
        trainer.fit(lambda task, llm: chat(llm) and 1)
    assert (attempts[0].status, len(backend.requests)) == ("failed", 1)
    assert "returned no token ids" in attempts[0].metadata["error"]


async def test_calls_from_a_pool_that_outlives_rollouts_and_unread_responses_are_recorded(spans_of):
    def agent(task, llm):
        pool.submit(chat, llm).result()
        completions = openai.OpenAI(base_url=llm.endpoint, api_key="dummy").chat.completions
        with completions.with_streaming_response.create(model="m", messages=HI) as response:
            assert response.parse().choices

    with ThreadPoolExecutor(1) as pool:
        assert [len(agl.TraceToMessages()(await spans_of(agent))) for _ in range(2)] == [2, 2]


@pytest.mark.anyio
async def test_rollouts_share_one_tracer_since_the_sdk_never_lets_one_go():
    tracer = agl.OtelTracer()
    with tracer.lifespan():
        async with tracer.trace_context("ro-1") as first, tracer.trace_context("ro-2") as second:
            assert first is second
