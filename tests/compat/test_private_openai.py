"""The private parts of the OpenAI SDK that `tracer/openai_client.py` relies on.

If one of these tests fails with a newer SDK, adapt that file before raising the version cap in pyproject.toml.
"""

import inspect
import re
from pathlib import Path

import pytest
from openai import APIResponse, AsyncAPIResponse, AsyncOpenAI, AsyncStream, OpenAI, Stream
from openai._base_client import AsyncAPIClient, SyncAPIClient
from openai._legacy_response import LegacyAPIResponse

import agl_ray
from tests.support.upstream import upstream

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def settings():
    with upstream() as server:
        yield {"base_url": server.url, "api_key": "unused"}


def test_only_one_file_imports_private_names():
    package = Path(agl_ray.__file__).parent
    private = re.compile(r"\bopenai(\.\w+)*\._|from openai\S* import .*\b_")
    users = [str(file.relative_to(package)) for file in package.rglob("*.py") if private.search(file.read_text())]
    assert users == ["tracer/openai_client.py"]


@pytest.mark.parametrize(("client", "base"), [(OpenAI, SyncAPIClient), (AsyncOpenAI, AsyncAPIClient)])
def test_the_clients_inherit_the_method_that_we_wrap(client, base):
    assert client.request is base.request
    assert inspect.iscoroutinefunction(inspect.unwrap(base.request)) == (client is AsyncOpenAI)
    parameters = inspect.signature(base.request).parameters.values()
    assert [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY] == ["self", "cast_to", "options"]


def test_every_way_to_chat_goes_through_that_method(settings, monkeypatch):
    original, seen = SyncAPIClient.request, []

    def request(client, cast_to, options, **more):
        options.headers = {**(options.headers or {}), "x-added": "yes"}
        seen.append((options.url, options.json_data["model"], options.extra_json))
        return original(client, cast_to, options, **more)

    monkeypatch.setattr(SyncAPIClient, "request", request)
    completions, chat = OpenAI(**settings).chat.completions, CHAT | {"extra_body": {"top_k": 1}}
    completions.create(**chat)
    completions.parse(**chat)
    with completions.stream(**chat) as stream:
        stream.until_done()
    raw = completions.with_raw_response.create(**chat)
    with completions.with_streaming_response.create(**chat) as unread:
        assert isinstance(unread, APIResponse) and "parse" not in vars(unread)
    assert seen == [("/chat/completions", "m", {"top_k": 1})] * 5
    assert raw.http_request.headers["x-added"] == "yes"
    assert isinstance(raw, LegacyAPIResponse) and raw.parse() is raw.parse()


def test_a_stream_reads_its_chunks_from_an_iterator_that_we_can_replace(settings):
    with OpenAI(**settings).chat.completions.create(**CHAT, stream=True) as stream:
        assert isinstance(stream, Stream) and inspect.isgenerator(stream._iterator)
        stream._iterator = iter(["first", "second"])
        assert [next(stream), *stream] == ["first", "second"]


@pytest.mark.anyio
async def test_the_async_client_works_the_same_way(settings):
    async def chunks():
        yield "first"
        yield "second"

    async with AsyncOpenAI(**settings) as client:
        async with await client.chat.completions.create(**CHAT, stream=True) as stream:
            assert isinstance(stream, AsyncStream) and inspect.isasyncgen(stream._iterator)
            stream._iterator = chunks()
            assert [await anext(stream)] + [chunk async for chunk in stream] == ["first", "second"]
        async with client.chat.completions.with_streaming_response.create(**CHAT) as unread:
            assert isinstance(unread, AsyncAPIResponse) and "parse" not in vars(unread)
            assert (await unread.parse()).choices
