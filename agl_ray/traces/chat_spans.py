"""A chat call as a span, in OpenTelemetry's GenAI conventions. Tracer, proxy and adapters agree on this."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from agl_ray.types import Attributes, Span, SpanCoreFields
from agl_ray.types.calls import CallRecord
from agl_ray.types.spans import as_attributes, filter_and_unflatten_attributes

CLIENT_CALL = "openai.chat.completion"
PROXY_CALL = "litellm_request"  # the name of a call that only the proxy saw
FROM_PROXY = "agl.proxy"
AS_POLICY = "agl.policy"  # marks a call to a hosted model that is evaluated in place of the policy
RECORDED = "agl_recorded"  # a field of a reply, which says that the proxy has stored the call
SPAN_HEADER = "x-agl-span"  # the ids of the tracer's span of a request, which the proxy's span takes over
_IDENTITY = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{16})?")
_SETTINGS = ("model", "temperature", "top_p", "max_tokens", "max_completion_tokens", "seed", "stop", "stream")


def is_call(span: SpanCoreFields) -> bool:
    return span.name in (CLIENT_CALL, PROXY_CALL)


def response_id(attempt_id: str, sequence_id: int) -> str:
    return f"chatcmpl-{attempt_id}-{sequence_id}"


def span_identity(header: str | None) -> tuple[str, str, str | None] | None:
    """The trace id, span id and parent id in a `SPAN_HEADER`."""
    match = _IDENTITY.fullmatch(header or "")
    return (match[1], match[2], match[3]) if match else None


def request_attributes(body: Mapping[str, Any]) -> Attributes:
    functions = [
        tool["function"] | {"parameters": json.dumps(tool["function"].get("parameters", {}))}
        for tool in body.get("tools") or ()
        if isinstance(tool.get("function"), dict)
    ]
    prompt = [_flat_message(message) for message in body.get("messages") or ()]
    request = _pick(body, *_SETTINGS) | {"functions": functions}
    return as_attributes({"gen_ai.prompt": prompt, "gen_ai.request": request})


def response_attributes(response: Mapping[str, Any]) -> Attributes:
    choices = response.get("choices") or [{}]
    first, usage = choices[0], response.get("usage") or {}
    logprobs = (first.get("logprobs") or {}).get("content")
    found = {
        "gen_ai.completion": [
            _flat_message(choice["message"]) | _pick(choice, "finish_reason")
            for choice in choices
            if choice.get("message")
        ],
        "gen_ai.response": _pick(response, "id", "model"),
        "gen_ai.usage": _pick(usage, "prompt_tokens", "completion_tokens"),
        "prompt_token_ids": response.get("prompt_token_ids"),
        # vLLM's own field, where LiteLLM moves it, and where a patched vLLM has it.
        "response_token_ids": first.get("token_ids")
        or (first.get("provider_specific_fields") or {}).get("token_ids")
        or (response.get("response_token_ids") or [None])[0],
        "logprobs.content": json.dumps(logprobs) if logprobs else logprobs,
    }
    return as_attributes(_pick(found))


def read_messages(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """The messages under `gen_ai.prompt` or `gen_ai.completion`, in OpenAI's format again."""
    messages = []
    for flat in filter_and_unflatten_attributes(attributes, prefix):
        message = {"role": flat.get("role", "assistant"), "content": flat.get("content")}
        if flat.get("has_parts"):
            message["content"] = json.loads(flat["content"])
        if calls := flat.get("tool_calls"):
            message["tool_calls"] = [
                {"id": call.get("id"), "type": "function", "function": {k: call.get(k) for k in ("name", "arguments")}}
                for call in calls
            ]
        messages.append(message | _pick(flat, "name", "tool_call_id"))
    return messages


def _flat_message(message: Mapping[str, Any]) -> dict[str, Any]:
    flat = _pick(message, "role", "content", "name", "tool_call_id")
    if not isinstance(flat.get("content", ""), str):
        flat |= {"content": json.dumps(flat["content"], default=str), "has_parts": True}
    calls = [{"id": call.get("id"), **(call.get("function") or {})} for call in message.get("tool_calls") or ()]
    return flat | {"tool_calls": [_pick(call) for call in calls]}


def _pick(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The named fields, or else all of them, without those that are missing or None."""
    return {name: fields[name] for name in names or fields if fields.get(name) is not None}


def bare_span(
    rollout_id: str, attempt_id: str, sequence_id: int, start_time: float, end_time: float, traced_as: str | None
) -> Span:
    """A call's span without its content. It takes the ids of the tracer's span of that call, if there is one."""
    digest = hashlib.sha256(f"{rollout_id}/{attempt_id}/{sequence_id}".encode()).hexdigest()
    identity = span_identity(traced_as)
    trace_id, span_id, parent_id = identity or (digest[:32], digest[32:48], None)
    return Span(
        rollout_id=rollout_id,
        attempt_id=attempt_id,
        sequence_id=sequence_id,
        name=CLIENT_CALL if identity else PROXY_CALL,
        trace_id=trace_id,
        span_id=span_id,
        parent_id=parent_id,
        start_time=start_time,
        end_time=end_time,
        attributes={FROM_PROXY: True, "gen_ai.response.id": response_id(attempt_id, sequence_id)},
    )


def as_span(rollout_id: str, attempt_id: str, record: CallRecord) -> Span:
    call = record.call
    span = bare_span(rollout_id, attempt_id, record.sequence_id, record.start_time, record.end_time, record.traced_as)
    tools = [tool.as_openai() for tool in record.tools]
    request = {"messages": record.messages, "tools": tools, "temperature": call.temperature}
    response = {"choices": [{"message": record.answer, "finish_reason": call.finish_reason}]}
    sampled = {
        "prompt_token_ids": record.as_tokens(call.prompt_ids),
        "response_token_ids": call.output_ids.tolist(),
        "logprobs.content": json.dumps([{"logprob": logprob} for logprob in call.logprobs.tolist()]),
        "agl.weights.version": call.version,
    }
    span.attributes |= request_attributes(request) | response_attributes(response) | as_attributes(sampled)
    return span
