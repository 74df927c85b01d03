"""Who may use the store and the proxy."""

import httpx
import openai
import pytest

import agl_ray as agl
from agl_ray.utils import access
from agl_ray.utils.http import listen
from tests.support.agents import letters
from tests.support.episodes import HELLO

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_listening_beyond_loopback_needs_a_token(host, monkeypatch):
    monkeypatch.delenv("AGL_TOKEN", raising=False)
    with pytest.raises(agl.InputError, match=r"needs a token.*AGL_TOKEN"):
        listen(host, 0, "store")


async def test_the_store_wants_its_token_on_every_route_but_health(store, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    server = agl.LightningStoreServer(store, port=0)
    await server.start()
    try:
        await agl.LightningStoreClient(server.endpoint).enqueue_rollout("task")
        async with httpx.AsyncClient(base_url=server.endpoint) as web:
            assert (await web.get("/v1/agl/health")).status_code == 200
            assert (await web.get("/v1/agl/rollouts")).status_code == (await web.post("/v1/traces")).status_code == 401
        monkeypatch.setenv("AGL_TOKEN", "wrong")
        with pytest.raises(agl.InputError, match="AGL_TOKEN"):
            await agl.LightningStoreClient(server.endpoint).query_rollouts()
    finally:
        await server.stop()


async def test_an_agent_with_a_dummy_key_works_and_its_key_opens_no_other_attempt(episode, store, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    runner = agl.LitAgentRunner(agl.DummyTracer())
    runner.init(letters)
    runner.init_worker(0, store)
    async with episode() as one:
        rollout = await runner.step("hi", resources={"llm": agl.ProxyLLM(endpoint=f"{one.root}/v1", model="m")})
        assert len(await store.get_calls(rollout.rollout_id, rollout.attempt.attempt_id)) == 1
        foreign = access.attempt_key("s3cret", rollout.rollout_id, rollout.attempt.attempt_id)
        for url, key in [(one.url, "dummy"), (one.url, foreign), (f"{one.root}/key/{foreign}/v1", foreign)]:
            with pytest.raises(openai.AuthenticationError):
                await one.client.with_options(base_url=url, api_key=key).chat.completions.create(
                    model="", messages=HELLO
                )
        one.client = one.client.with_options(api_key="s3cret")
        await one.chat()


async def test_without_a_token_web_pages_are_refused_under_any_name(episode):
    async with episode() as one, httpx.AsyncClient(base_url=one.url) as web:
        for headers in ({"Origin": "http://page.example"}, {"Host": "page.example:80"}):
            assert (await web.get("models", headers=headers)).status_code == 403
        assert (await web.get("models", headers={"Host": "localhost:1"})).status_code == 200
