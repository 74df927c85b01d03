"""Records the chat calls of the `openai` client, and so of the frameworks that are built on it.

The SDK has no public hook for this. All our use of its private names is in this file, under the version cap in
pyproject.toml. tests/compat/test_private_openai.py fails when one of them changes.
"""

import functools
import warnings
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from openai import APIResponse, AsyncAPIResponse, AsyncStream, BaseModel, Stream
from openai._base_client import AsyncAPIClient, SyncAPIClient
from openai._legacy_response import LegacyAPIResponse
from opentelemetry.trace import StatusCode

from agl_ray.tracer.active import Trace, current_trace, is_ambiguous_thread
from agl_ray.tracer.sdk import start_span
from agl_ray.traces import chat_spans

_NOT_RECORDED = (
    "A model call is not recorded: its thread could belong to more than one rollout. "
    "Use asyncio.to_thread, or run it in contextvars.copy_context()."
)


@functools.cache
def instrument_openai() -> None:
    """Wraps the one method that `create`, `parse`, `stream` and `with_raw_response` all go through."""
    original, original_async = SyncAPIClient.request, AsyncAPIClient.request

    @functools.wraps(original)
    def request(client: Any, cast_to: Any, options: Any, **more: Any) -> Any:
        if not (trace := _trace_for(client, options)):
            return original(client, cast_to, options, **more)
        with _Call(trace, client, options) as call:
            return call.watch(original(client, cast_to, options, **more))

    @functools.wraps(original_async)
    async def request_async(client: Any, cast_to: Any, options: Any, **more: Any) -> Any:
        if not (trace := _trace_for(client, options)):
            return await original_async(client, cast_to, options, **more)
        with _Call(trace, client, options) as call:
            return call.watch(await original_async(client, cast_to, options, **more))

    SyncAPIClient.request, AsyncAPIClient.request = request, request_async  # type: ignore[method-assign,assignment]


def _trace_for(client: Any, options: Any) -> Trace | None:
    if not (options.url.endswith("/chat/completions") and isinstance(options.json_data, Mapping)):
        return None
    trace = current_trace()
    if not trace and "/attempt/" not in str(client.base_url) and is_ambiguous_thread():
        warnings.warn(_NOT_RECORDED, stacklevel=1)
    return trace if trace and trace.tracer.keeps_client_calls else None


class _Call:
    def __init__(self, trace: Trace, client: Any, options: Any) -> None:
        self._trace = trace
        self._response: dict[str, Any] = {}
        try:
            attributes = chat_spans.request_attributes({**options.json_data, **(options.extra_json or {})})
        except (TypeError, AttributeError) as error:  # the server will report what is malformed
            attributes = {"agl.unreadable_request": repr(error)}
        self._span = span = start_span(chat_spans.CLIENT_CALL, attributes)
        self._through_proxy = f"/attempt/{trace.attempt_id}/" in str(client.base_url)
        if self._through_proxy:
            parent = f"{span.parent.span_id:016x}" if span.parent else ""
            identity = f"{span.context.trace_id:032x}-{span.context.span_id:016x}-{parent}"
            options.headers = {**(options.headers or {}), chat_spans.SPAN_HEADER: identity}

    def __enter__(self) -> "_Call":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error and not isinstance(error, GeneratorExit) and self._span.is_recording():
            self._span.update_name("openai.chat.error")  # no reply, so no adapter takes it for a call
            self._span.set_status(StatusCode.ERROR, repr(error))
            self._span.end()
            self._trace.record(self._span)

    def watch(self, result: Any) -> Any:
        if isinstance(result, APIResponse | AsyncAPIResponse):  # its body is read only when the agent parses it
            parse: Any = result.parse

            async def parse_async(**options: Any) -> Any:
                return self.watch(await parse(**options))

            is_async = isinstance(result, AsyncAPIResponse)
            vars(result)["parse"] = parse_async if is_async else lambda **options: self.watch(parse(**options))
            return result
        parsed = result.parse() if isinstance(result, LegacyAPIResponse) else result  # it caches the parsed body
        if isinstance(parsed, Stream):
            parsed._iterator = self._follow(parsed._iterator)
        elif isinstance(parsed, AsyncStream):
            parsed._iterator = self._follow_async(parsed._iterator)
        else:
            self._response = parsed.model_dump(warnings=False) if isinstance(parsed, BaseModel) else {}
            self._finish()
        return result

    def _follow(self, chunks: Iterator[Any]) -> Iterator[Any]:
        try:
            with self:
                for chunk in chunks:
                    _accumulate(self._response, chunk.model_dump(warnings=False))
                    yield chunk
        finally:
            self._finish()

    async def _follow_async(self, chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            with self:
                async for chunk in chunks:
                    _accumulate(self._response, chunk.model_dump(warnings=False))
                    yield chunk
        finally:
            self._finish()

    def _finish(self) -> None:
        if not self._span.is_recording():
            return
        self._span.set_attributes(chat_spans.response_attributes(self._response))
        self._span.set_status(StatusCode.OK)
        self._span.end()
        stored_by_proxy = self._through_proxy and self._response.get(chat_spans.RECORDED)
        self._trace.record(self._span, store=not stored_by_proxy)


def _accumulate(response: dict[str, Any], chunk: dict[str, Any]) -> None:
    """Adds a streamed chunk to what the unstreamed response would be."""
    whole_fields = ("id", "model", "usage", "prompt_token_ids", chat_spans.RECORDED)
    response |= {name: chunk[name] for name in whole_fields if chunk.get(name)}
    for part in chunk.get("choices") or ():
        choice = _item(response.setdefault("choices", []), part)
        message, delta = choice.setdefault("message", {"role": "assistant"}), part.get("delta") or {}
        choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
        _extend(message, delta, "content")
        _extend(choice, part, "token_ids")
        _extend(choice.setdefault("logprobs", {}), part.get("logprobs") or {}, "content")
        for piece in delta.get("tool_calls") or ():
            call = _item(message.setdefault("tool_calls", []), piece)
            call["id"] = piece.get("id") or call.get("id")
            for name in ("name", "arguments"):
                _extend(call.setdefault("function", {}), piece.get("function") or {}, name)


def _item(items: list[dict[str, Any]], piece: dict[str, Any]) -> dict[str, Any]:
    index = piece.get("index") or 0
    items += [{} for _ in range(len(items), index + 1)]
    return items[index]


def _extend(whole: dict[str, Any], piece: dict[str, Any], name: str) -> None:
    if piece.get(name) is not None:
        whole[name] = whole[name] + piece[name] if name in whole else piece[name]
