"""Tells the proxy, with each request, where in the agent it was made: inside a judge, or inside a named agent.

The spans say that too, but only after they end, which is too late to choose the temperature. They also say it by
their times, which is wrong for concurrent calls.
"""

import functools
import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from agl_ray.tracer.active import Trace
from agl_ray.traces.tree import agent_name
from agl_ray.utils.concurrency import TRACE

ORIGIN_HEADER = "x-agl-origin"
HTTP_LIBRARIES = "httpx", "httpx2"  # under the OpenAI and Anthropic clients
_PROXY_FAILURES = (429, 500, 503)  # statuses that are not the agent's fault

_enclosing: ContextVar[tuple[Any, ...]] = ContextVar("agl_enclosing", default=())
_in_judge: ContextVar[bool] = ContextVar("agl_in_judge", default=False)


@contextmanager
def inside(span: Any, is_judge: bool) -> Iterator[None]:
    """Marks the code that runs within one of our own spans."""
    outer_spans, was_in_judge = _enclosing.get(), _in_judge.get()
    _enclosing.set((*outer_spans, span))
    _in_judge.set(was_in_judge or is_judge)
    try:
        yield
    finally:
        _enclosing.set(outer_spans)
        _in_judge.set(was_in_judge)


def read_origin(header: str | None) -> tuple[bool | None, str | None]:
    """Whether the call is a judge's, and its agent's name, which is empty outside all agents. None is unknown."""
    with suppress(ValueError, RecursionError):
        match json.loads(header or "null"):
            case [bool(in_judge), str() | None as agent]:
                return in_judge, agent
    return None, None


@functools.cache
def instrument_http() -> None:
    for name in HTTP_LIBRARIES:
        with suppress(ImportError):
            _instrument(importlib.import_module(name))


def _instrument(library: Any) -> None:
    original, original_async = library.Client.send, library.AsyncClient.send

    @contextmanager
    def watching(request: Any) -> Iterator[list[Any]]:
        """Adds the origin header. Notes whether the proxy answered, since the agent may swallow the error."""
        responses: list[Any] = []
        trace = TRACE.get(None)  # only code that has inherited a rollout's context
        if trace is None or f"/attempt/{trace.attempt_id}/" not in request.url.path:
            yield responses
            return
        request.headers[ORIGIN_HEADER] = _origin(trace)
        try:
            yield responses
        except (library.NetworkError, library.ProtocolError, library.TimeoutException) as error:
            trace.proxy_errors[_kind_of_call(request)] = repr(error)
            raise
        if (status := responses[0].status_code) in _PROXY_FAILURES:
            trace.proxy_errors[_kind_of_call(request)] = f"status {status}"
        elif trace.proxy_errors:
            trace.proxy_errors.pop(_kind_of_call(request), None)

    @functools.wraps(original)
    def send(client: Any, request: Any, **options: Any) -> Any:
        with watching(request) as responses:
            responses.append(original(client, request, **options))
        return responses[0]

    @functools.wraps(original_async)
    async def send_async(client: Any, request: Any, **options: Any) -> Any:
        with watching(request) as responses:
            responses.append(await original_async(client, request, **options))
        return responses[0]

    library.Client.send, library.AsyncClient.send = send, send_async


def _kind_of_call(request: Any) -> tuple[bool, str]:
    """Errors are kept by this key, so that a judge's successful call does not clear the policy's failed one."""
    with suppress(ValueError, LookupError, TypeError, RuntimeError):  # a body that is no chat request, or a stream
        return _in_judge.get(), str(json.loads(request.content)["model"])
    return _in_judge.get(), ""


def _origin(trace: Trace) -> str:
    names = (agent_name(span.attributes or {}) for span in reversed(_enclosing.get()))
    # Another library's span may name a nearer agent.
    agent = None if trace.open_external_spans else next(filter(None, names), "")
    return json.dumps([_in_judge.get(), agent])
