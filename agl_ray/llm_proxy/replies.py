"""Reads a sampled reply, and applies the request's options for what the agent gets back."""

from dataclasses import replace

from agl_ray.llm_proxy.chat import ChatRequest, ChatResponse
from agl_ray.llm_proxy.prompts import Notices, read_reply
from agl_ray.model.chat import ChatCodec, Prompt
from agl_ray.types.calls import Reply


def response_to(
    codec: ChatCodec, request: ChatRequest, prompt: Prompt, sampled: Reply, notices: Notices
) -> ChatResponse:
    found: Notices = {}
    response = read_reply(codec, request, prompt, sampled, found)
    if response.stop_string and request.callable_tools:
        # A stop string such as `</tool_call>` may be the end of a call, which cannot be read without it.
        found_with_stop: Notices = {}
        with_stop = read_reply(codec, replace(request, stops=[]), prompt, response.reply, found_with_stop)
        if len(with_stop.message.get("tool_calls", ())) > len(response.message.get("tool_calls", ())):
            response, found = with_stop, found_with_stop
    notices |= found
    if request.top_logprobs:
        if not sampled.top_logprobs:
            notices["top_logprobs"] = "The agent's top_logprobs is not applied: this sampler does not report them."
        likeliest = sampled.top_logprobs[: len(response.reply.ids)]
        response = replace(response, reply=replace(response.reply, top_logprobs=likeliest))
    if request.skips_special_tokens:
        content = _without_special_tokens(codec, response.message["content"], response.reply.ids)
        response = replace(response, message=response.message | {"content": content})
    return response


def special_tokens(codec: ChatCodec, ids: list[int]) -> set[str]:
    """The control tokens among `ids`. Not the end token: it is never in the text, unless other tokens spell it."""
    tokens = (codec.decode([each]) for each in set(ids).difference(codec.stop_ids))
    return {token for token in tokens if codec.template.escaped(token) != token}  # only control tokens are escaped


def _without_special_tokens(codec: ChatCodec, text: str, ids: list[int]) -> str:
    for token in special_tokens(codec, ids):
        text = text.replace(token, "")
    return text
