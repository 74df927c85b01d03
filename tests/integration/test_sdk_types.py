"""Every field of the installed SDKs' request types has a stated treatment, and gets it."""

import functools
import re
from collections import defaultdict

import httpx
import pytest
import yaml
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import (
    message_count_tokens_params as beta_count_tokens_params,
    message_create_params as beta_create_params,
)
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from agl_ray.types.calls import Reply
from tests.support.models import END
from tests.support.runs import ROOT
from tests.support.sdk_types import Walker

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
STATED = yaml.safe_load((ROOT / "tests/data/request-fields.yaml").read_text())
TREATMENTS = ("honoured", "accepted", "noticed", "refused")
REQUEST_TYPES = {
    "chat/completions": [chat_create_params.CompletionCreateParamsStreaming],
    "completions": [completion_create_params.CompletionCreateParamsStreaming],
    "responses": [response_create_params.ResponseCreateParamsStreaming],
    "messages": [
        message_create_params.MessageCreateParamsStreaming,
        beta_create_params.MessageCreateParamsStreaming,
        message_count_tokens_params.MessageCountTokensParams,
        beta_count_tokens_params.MessageCountTokensParams,
    ],
}
# What `tool_choice` and references to tools name.
TOOLS = {
    "chat/completions": [{"type": "function", "function": {"name": "word"}}],
    "responses": [{"type": "function", "name": "word"}, {"type": "shell"}, {"type": "apply_patch"}],
    "messages": [{"name": "word", "input_schema": {"type": "object"}}],
}


@functools.cache
def treatment(route, name):
    for each in TREATMENTS:
        pattern = "|".join(re.escape(word).replace(r"\*", r"\w*") for word in STATED[route][each].split())
        if re.fullmatch(pattern, name):
            return each
    return None


@functools.cache
def requests_by_name(route):
    walker, found = (
        Walker(STATED[route]["values"], lambda name: treatment(route, name) == "honoured"),
        defaultdict(list),
    )
    for request_type in REQUEST_TYPES[route]:
        for name, request in walker.requests(request_type):
            if request not in found[name]:
                found[name].append(request)
    return found


def completed(route, request):
    """Adds what another field of the request depends on."""
    if route in TOOLS and "functions" not in request:
        request = {"tools": TOOLS[route]} | request
    hello = {"role": "user", "content": "Hi"}
    if route == "messages":
        request = request | {"messages": [hello, *request["messages"], hello]}
    if isinstance(request.get("input"), list):
        request = request | {"input": [hello, *request["input"]]}
    return request


@pytest.mark.parametrize("route", REQUEST_TYPES)
def test_every_field_has_a_stated_treatment(route):
    names = requests_by_name(route)
    assert [name for name in names if treatment(route, name) is None] == [], "state these in request-fields.yaml"
    stated = [word for each in TREATMENTS for word in STATED[route][each].split() if "*" not in word]
    assert [word for word in stated if word not in names or stated.count(word) > 1] == []


@pytest.mark.parametrize("route", REQUEST_TYPES)
async def test_every_field_is_answered_noticed_or_refused_as_stated(episode, shaped, route):
    """A name counts as refused only if it is in every place. For example, only the assistant has thinking blocks."""

    async def generate(prompt, sampling, *_):
        return Reply([END], [-1.0], "stop", top_logprobs=[[(END, -1.0)]]), 0

    async def noticed():
        return sum(count for code, count in (await one.notices()).items() if code not in ("template_option", "strict"))

    wrong = {}
    async with episode(generate, shaped("qwen3")) as one, httpx.AsyncClient(base_url=one.url) as client:
        for name, requests in requests_by_name(route).items():
            stated, before = treatment(route, name), await noticed()
            for request in requests:
                response = await client.post(route, json=completed(route, request))
                assert response.status_code in (200, 400, 404), (request, response.text)
                if response.is_success:
                    break
            got = "refused" if response.is_error else "noticed" if await noticed() > before else "answered"
            if got != {"honoured": "answered", "accepted": "answered"}.get(stated, stated):
                wrong[name] = f"{got}: {response.text[:200]}"
    assert not wrong, "\n".join(f"{name} is {got}" for name, got in wrong.items())
