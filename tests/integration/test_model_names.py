"""Which calls are trained on, and with which settings each is sampled."""

import asyncio
import contextlib
import json

import anthropic
import httpx
import numpy as np
import openai
import pytest

import agl_ray as agl
from agl_ray.cli.evaluate import Evaluation, evaluate
from agl_ray.llm_proxy.policy_endpoint import ProxySettings
from agl_ray.types.calls import Reply
from tests.support import agents
from tests.support.configs import load_config
from tests.support.episodes import HELLO
from tests.support.models import END, plain_logprobs, plain_model
from tests.support.runs import write_project
from tests.support.upstream import upstream

pytestmark = pytest.mark.anyio


def recording(seen):
    async def generate(prompt, sampling, weights, group):
        seen.append(sampling)
        return Reply([70 + len(seen), END], [-1.0, -1.0], "stop"), 0

    return generate


def ask(llm, name, text="hello", **options):
    with openai.OpenAI(base_url=llm.endpoint, api_key="any") as client:
        reply = client.chat.completions.create(model=name, messages=[{"role": "user", "content": text}], **options)
    return reply.choices[0].message.content


async def test_an_attempt_has_one_name_for_the_policy_and_a_second_must_be_declared(episode):
    async with episode(recording([]), roles={"writer": "policy"}) as running:
        for name in ("hard-coded", "writer", "hard-coded"):
            await running.client.chat.completions.create(model=name, messages=HELLO)
        with pytest.raises(openai.BadRequestError, match=r"""'hard-coded' and 'gpt-4o'.*models: \{"gpt-4o": WHAT"""):
            await running.client.chat.completions.create(model="gpt-4o", messages=HELLO)
        with pytest.raises(anthropic.BadRequestError, match="frozen"):
            await running.anthropic.messages.create(model="haiku", max_tokens=4, messages=HELLO)
        assert len(await running.calls()) == 3


@pytest.mark.slow
async def test_an_undeclared_judge_stops_the_run_and_is_never_trained_on(fit):
    with pytest.raises(agl.RunError, match=r"(?s)step 1.*Declare the other in the config"):
        await fit(lambda task, llm: len(ask(llm, "gpt-4o", ask(llm, llm.model))), "train.steps=9")


@pytest.mark.slow
async def test_so_it_does_if_the_agent_hides_the_refusal(fit, exported):
    def agent(task, llm):
        ask(llm, llm.model)
        with contextlib.suppress(openai.BadRequestError):
            ask(llm, "gpt-4o")
        return len(ask(llm, llm.model))

    with pytest.raises(agl.RunError, match="Declare the other in the config"):
        await fit(agent)
    assert {each["attempts"] for each in exported()} == {1}


@pytest.mark.slow
async def test_each_kind_of_declared_model_answers_as_itself(fit, exported, monkeypatch):
    def agent(task, llm):
        reward = agents.share_of_letters(ask(llm, llm.model, temperature=0.3))
        ask(llm, "twin", temperature=0.3)
        ask(llm, "title", temperature=0.3, max_tokens=9)
        ask(llm, "base", temperature=0.5)
        assert ask(llm, "gpt-4.1", temperature=0) == "re: hello"
        return reward

    monkeypatch.setenv("JUDGE_KEY", "a-secret")
    with upstream() as server:
        hosted = {"hosted": "hosted_vllm/real", "api_base": server.url, "api_key_env": "JUDGE_KEY"}
        models = {"twin": "policy", "title": "untrained", "base": "frozen", "gpt-4.1": hosted}
        steps = await fit(agent, f"models={json.dumps(models)}", "train.steps=2", "train.lr=1e-2")
    assert [steps[1][f"calls/{kind}"] for kind in ("total", "excluded", "foreign")] == [16, 16, 8]
    assert {request["temperature"] for request in server.requests} == {0}
    twin, title, base = (calls := exported()[-1]["calls"])[1:]
    assert [(call["temperature"], call["excluded"]) for call in calls] == [(1, False)] * 2 + [(0.3, True), (0.5, True)]
    assert len(title["output_ids"]) == 9 or title["finish_reason"] == "stop"
    for call, is_the_starting_model in ((twin, False), (title, False), (base, True)):
        expected = plain_logprobs(plain_model(fit.model), call["prompt_ids"], call["output_ids"], call["temperature"])
        assert np.allclose(call["logprobs"], expected, atol=1e-3) == is_the_starting_model


@pytest.mark.slow
async def test_a_hosted_judge_that_is_down_is_not_the_models_failure(fit, exported):
    def agent(task, llm):
        reward = agents.letters(task, llm)
        openai.OpenAI(base_url=llm.endpoint, api_key="any", max_retries=0).chat.completions.create(
            model="judge", messages=HELLO
        )
        return reward

    with upstream() as server:
        server.failures += [401]
        (step,) = await fit(agent, f"models.judge={{hosted: hosted_vllm/real, api_base: '{server.url}'}}")
    assert (step["rollouts/succeeded"], step["rollouts/retried"]) == (8, 1)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("judge: frozn", "models.judge: it should be policy, untrained, frozen"),
        ("judge: {hosted: a/b, api_key: sk-secret}", "models.judge: a hosted model takes `hosted`"),
        ("judge: {hosted: a/b, api_key_env: NOT_SET}", "models.judge: the variable that api_key_env names is not set"),
        ("tiny: frozen", "tiny is the name of the policy"),
    ],
)
def test_a_bad_declaration_is_refused_without_showing_a_key(declared, message):
    with pytest.raises(agl.InputError, match=message) as refusal:
        ProxySettings().with_models_of(load_config({"model": {"name": "tiny"}}, [f"models={{{declared}}}"]))
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["openai", "anthropic", "httpx"])
async def test_a_policy_call_beside_a_running_judge_is_trained_on_and_the_judges_is_not(fit, exported, sdk):
    async def call(llm, text):
        request = {"model": llm.model, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
        if sdk == "openai":
            async with openai.AsyncOpenAI(base_url=llm.endpoint, api_key="any") as client:
                await client.chat.completions.create(**request, temperature=0.2)
        elif sdk == "anthropic":
            async with anthropic.AsyncAnthropic(base_url=llm.endpoint, api_key="any") as client:
                await client.messages.create(**request, extra_body={"temperature": 0.2})
        else:
            async with httpx.AsyncClient(timeout=60) as client:
                await client.post(f"{llm.endpoint}/chat/completions", json=request | {"temperature": 0.2})

    async def agent(task, llm):
        judged, answered = asyncio.Event(), asyncio.Event()

        @agl.reward
        async def judge():
            await call(llm, "judge")
            judged.set()
            await answered.wait()
            await asyncio.sleep(0.05)
            return 1.0

        judging = asyncio.create_task(judge())
        await judged.wait()
        await call(llm, "policy")
        answered.set()
        await judging

    await fit(agent, "algorithm.group_size=2", tasks=["a"])
    for rollout in exported():
        assert [(call["excluded"], call["temperature"]) for call in rollout["calls"]] == [(True, 0.2), (False, 1)]


@pytest.mark.slow
async def test_another_agents_calls_keep_their_temperature(fit, exported):
    def agent(task, llm):
        for name in ("critic", "writer"):
            with agl.operation(**{"agent.name": name}):
                ask(llm, llm.model, temperature=0)
        return 1.0

    await fit(agent, "algorithm.agent_match=writer", tasks=["a"])
    assert [(call["excluded"], call["temperature"]) for call in exported()[0]["calls"]] == [(True, 0), (False, 1)]


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
async def test_a_reply_that_an_sdks_retry_shows_to_be_lost_is_not_trained_on(episode, route):
    class Breaking(openai.DefaultAsyncHttpxClient):
        """Loses the second reply, after the proxy has recorded it."""

        replies = 0

        async def send(self, request, **options):
            response = await super().send(request, **options)
            self.replies += 1
            if self.replies == 2:
                raise openai._base_client.httpx2.ReadError("injected", request=request)
            return response

    async with episode(recording(sampled := [])) as running:
        settings = {"base_url": running.url, "api_key": "any", "http_client": Breaking()}
        request = {"model": "any", "messages": HELLO, "max_tokens": 4}
        for _ in range(2):  # the same request, whose first reply is seen
            if route == "messages":
                await anthropic.AsyncAnthropic(**settings).messages.create(**request)
            else:
                await openai.AsyncOpenAI(**settings).chat.completions.create(**request)
        assert len(sampled) == 3
        assert [record.call.output_ids[0] for record in await running.calls()] == [71, 73]


@pytest.mark.parametrize(
    ("setting", "asked", "used"), [(None, 2000, 2000), (None, None, 4096), (32, 2000, 32), (32, 8, 8)]
)
async def test_the_agents_max_tokens_holds_unless_the_config_sets_one(episode, shaped, setting, asked, used):
    async with episode(recording(sampled := []), shaped("qwen2_5"), max_tokens=setting) as running:
        await running.chat(max_tokens=asked)
    assert sampled[0].max_tokens == used


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "used"), [("null", 0), ("0.7", 0.7)])
async def test_validation_has_the_agents_temperature_unless_the_config_sets_one(fit, exported, setting, used):
    def agent(task, llm):
        return agents.share_of_letters(ask(llm, llm.model, temperature=0))

    start, _ = await fit(agent, f"sampler.val_temperature={setting}", val=["v"])
    assert {(each["mode"], each["calls"][0]["temperature"]) for each in exported()} == {("val", used), ("train", 1)}
    assert start["val/temperature"] == used


@agl.rollout
def cold(task, llm):
    ask(llm, llm.model, temperature=0, max_tokens=900)
    if task == "w":
        raise ValueError("no JSON")
    return 1.0


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "sent"), [(["null", "null"], (0, 900)), (["0.7", "6"], (0.7, 6))])
def test_a_hosted_model_is_scored_by_the_same_rules(tmp_path, tiny, settings, sent):
    overrides = [f"agent={__name__}:cold", "sampler.val_temperature={} sampler.max_tokens={}".format(*settings).split()]
    with upstream() as server:
        evaluation = Evaluation(hosted="hosted_vllm/real", api_base=server.url)
        report = evaluate(write_project(tmp_path, tiny()), [overrides[0], *overrides[1]], evaluation)
    assert [(each["temperature"], each["max_tokens"]) for each in server.requests] == [sent] * 2
    assert (report["mean"], report["failed"], report["missing"]) == (0.5, 1, 0)
