"""What the end of an agent's run means for its attempt."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from agl_ray.emitter import emit_reward, get_reward_value
from agl_ray.runner.jobs import Ending, agent_frames
from agl_ray.types import AttemptStatus, Span, SpanCoreFields

_MAX_ERROR_CHARACTERS = 8000
# By name, so that a worker imports no HTTP client that its agent does not use.
_NETWORK_FAULTS = {"ConnectionError", "APIConnectionError", "InternalServerError", "TransportError"}


@dataclass(frozen=True)
class Report:
    status: AttemptStatus
    spans: list[SpanCoreFields] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    may_retry: bool = True
    error: BaseException | None = None


def report_on(ending: Ending) -> Report:
    if ending.error:
        return report_on_error(ending.error)
    try:
        return Report("succeeded", _returned_spans(ending.result))
    except (TypeError, ValueError, OverflowError) as error:
        return Report("failed", metadata={"error": f"The agent's return value cannot be used. {error}"}, error=error)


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


def report_on_error(error: BaseException) -> Report:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = agent_frames(summary.stack)
    text = "".join(summary.format()).rstrip()
    if len(text) > _MAX_ERROR_CHARACTERS:
        half = _MAX_ERROR_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    causes = list(_causes(error))
    network_fault = any(kind.__name__ in _NETWORK_FAULTS for cause in causes for kind in type(cause).__mro__)
    too_long = any(getattr(cause, "code", None) == "context_length_exceeded" for cause in causes)
    return Report(
        "failed", metadata={"error": text, "network_fault": network_fault}, may_retry=not too_long, error=error
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
