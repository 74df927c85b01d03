"""Turns what an agent returned or raised into the status, spans and error of its attempt."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agl_ray.emitter import emit_reward
from agl_ray.runner.jobs import JobResult, agent_frames
from agl_ray.traces.rewards import get_reward_value
from agl_ray.types import AttemptStatus, Span, SpanCoreFields
from agl_ray.types.errors import RewardError, StoreUnavailableError, ToolUnavailableError
from agl_ray.types.statuses import Fault

_MAX_ERROR_CHARACTERS = 8000
_BROKEN_CONNECTIONS = {"NetworkError", "ProtocolError", "TimeoutException"}  # by name: there are two httpx libraries


@dataclass(frozen=True)
class Report:
    """How an attempt ended, as the runner tells it to the store."""

    status: AttemptStatus
    spans: list[SpanCoreFields] = field(default_factory=list)
    error_text: str | None = None
    fault: Fault | None = None  # set if a failure is not the model's fault
    error: BaseException | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: value for key, value in (("error", self.error_text), ("fault", self.fault)) if value}


def report_on(job: JobResult, our_url: str) -> Report:
    if job.error:
        return report_on_error(job.error, fault_of(job.error, our_url))
    try:
        return Report("succeeded", _returned_spans(job.result))
    except (TypeError, ValueError) as error:
        return Report("failed", [], f"The agent's return value cannot be used. {error}", "reward", error)


def _returned_spans(result: Any) -> list[SpanCoreFields]:
    if result is None:
        return []
    if isinstance(result, list):
        from opentelemetry.sdk.trace import ReadableSpan

        kinds = {next((k for k in (Span, SpanCoreFields, ReadableSpan) if isinstance(s, k)), None) for s in result}
        if None in kinds or len(kinds) > 1:
            raise TypeError("A list must hold spans, all of one kind.")
        spans = [Span.from_opentelemetry(span, "", "", 0) for span in result] if ReadableSpan in kinds else result
        for span in spans:
            get_reward_value(span)  # raises on an unusable one
        return list(spans)
    if isinstance(result, dict):
        raise TypeError("It is a dict: return one number, or call emit_reward(parts, primary_key=...).")
    return [emit_reward(result, propagate=False)]


def report_on_error(error: BaseException, fault: Fault | None) -> Report:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = agent_frames(summary.stack)
    text = "".join(summary.format()).rstrip()
    if len(text) > _MAX_ERROR_CHARACTERS:
        half = _MAX_ERROR_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return Report("failed", [], text, fault, error)


def fault_of(error: BaseException, our_url: str) -> Fault | None:
    """Whose fault an error is, or None if it is the agent's. Each request to our proxy has `our_url` in its URL."""
    causes = list(_causes(error, set()))
    if any(isinstance(cause, ToolUnavailableError | StoreUnavailableError) for cause in causes):
        return "infrastructure"
    if any(our_url in _url_of_broken_connection(cause) for cause in causes):
        return "infrastructure"
    return "reward" if any(isinstance(cause, RewardError) for cause in causes) else None


def _url_of_broken_connection(error: Any) -> str:
    if _BROKEN_CONNECTIONS.isdisjoint(kind.__name__ for kind in type(error).__mro__):
        return ""
    try:
        return str(error.request.url)
    except (AttributeError, RuntimeError):  # another library's error, or one that has no request
        return ""


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """The error and all that led to it, since frameworks and task groups wrap what they catch."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (error.__cause__ or error.__context__, *members):
        yield from _causes(inner, seen)
